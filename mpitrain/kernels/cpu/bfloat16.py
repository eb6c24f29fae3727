"""Matmuls in bfloat16 through oneMKL, which uses AMX where a processor has it."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata

from mpitrain.kernels.cpu.backend import CpuKernels
from mpitrain.kernels.cpu.target import BFLOAT16_BLOCK, Target
from mpitrain.kernels.interface import Array

INSTALL = "pip install 'mpitrain[bfloat16]'"
SEQUENTIAL = 1
"""The threading layer without threads: the kernels' own share a matmul out."""


@functools.cache
def mkl_path() -> str | None:
    """The wheel keeps its libraries where the loader does not look."""
    for wheel in importlib.metadata.distributions(name="mkl"):
        for file in wheel.files or ():
            if file.name.startswith("libmkl_rt.so"):
                return str(file.locate())
    return None


def has_amx() -> bool:
    """With AVX-512's own bfloat16 instructions, oneMKL is slower than float32."""
    return "+amx-bf16" in Target.host().features.split(",")


class Bfloat16Kernels(CpuKernels):
    """Only a matmul's operands are rounded. Its sums, all arrays and the other kernels stay in float32."""

    precision = "bfloat16"

    def __init__(self, threads: int = 1) -> None:
        super().__init__(threads)
        self.description = self.description.replace("float32", "bfloat16 products")
        self.mkl = ctypes.CDLL(mkl_path())
        self.mkl.MKL_Set_Threading_Layer(SEQUENTIAL)
        self.gemm = ctypes.cast(self.mkl.cblas_gemm_bf16bf16f32_64, ctypes.c_void_p).value
        self.pool.reserve(BFLOAT16_BLOCK**2)

    def multiply(self, parts: int, out: Array, a: Array, b: Array, bias: Array | None, add: bool) -> None:
        if len(b):
            self.run("bfloat16_matmul", parts, out, a, b, bias, add, self.gemm)
        else:
            super().multiply(parts, out, a, b, bias, add)
