"""cuBLASLt through ctypes. CuPy does not bind it, and its own matmuls cannot be captured in a graph."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from mpitrain.errors import MpitrainError
from mpitrain.kernels.cuda.device import Gemm, MatrixLayout

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper
PLANS = 8192


class Code(IntEnum):
    """The headers' constants, by their own names."""

    CUDA_R_32F = 0
    CUDA_R_16F = 2
    CUDA_R_16BF = 14
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_OP_N = 0
    CUBLAS_OP_T = 1
    CUBLAS_STATUS_ALLOC_FAILED = 3
    CUBLAS_STATUS_NOT_SUPPORTED = 15
    CUBLASLT_EPILOGUE_BIAS = 4
    CUBLASLT_MATMUL_DESC_TRANSA = 3
    CUBLASLT_MATMUL_DESC_TRANSB = 4
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


TYPES = {"float32": Code.CUDA_R_32F, "float16": Code.CUDA_R_16F, "bfloat16": Code.CUDA_R_16BF}
SIGNATURES: dict[str, list[Any]] = {
    "Create": [POINTER(c_void_p)],
    "MatrixLayoutCreate": [POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64],
    "MatrixLayoutDestroy": [c_void_p],
    "MatmulDescCreate": [POINTER(c_void_p), c_int, c_int],
    "MatmulDescDestroy": [c_void_p],
    "MatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulPreferenceCreate": [POINTER(c_void_p)],
    "MatmulPreferenceDestroy": [c_void_p],
    "MatmulPreferenceSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, POINTER(Heuristic), POINTER(c_int)],
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


class LtLibrary:
    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        self.functions: dict[str, Callable[..., int]] = {}
        for name, signature in SIGNATURES.items():
            self.functions[name] = ctypes.CFUNCTYPE(c_int, *signature)((f"cublasLt{name}", library))

    def call(self, name: str, *arguments: Any, allowed: int = 0) -> None:
        status = self.functions[name](*arguments)
        if status == Code.CUBLAS_STATUS_ALLOC_FAILED:
            raise MemoryError("cuBLASLt ran out of GPU memory")
        if status not in (0, allowed):
            raise MpitrainError(f"cublasLt{name} failed with status {status}; CUBLASLT_LOG_LEVEL=1 prints why")

    def create(self, owner: object, kind: str, *arguments: Any) -> c_void_p:
        """An object that is destroyed with `owner`."""
        handle = c_void_p()
        self.call(f"{kind}Create", byref(handle), *arguments)
        weakref.finalize(owner, self.functions[f"{kind}Destroy"], handle).atexit = False
        return handle

    def set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", handle, attribute, byref(value), ctypes.sizeof(value))


class Plan:
    """A matmul's descriptors and algorithm. The choice is the library's first, never timed, so runs repeat."""

    def __init__(self, library: LtLibrary, handle: c_void_p, gemm: Gemm, any_bias: int) -> None:
        def layout(x: MatrixLayout) -> c_void_p:
            return library.create(self, "MatrixLayout", TYPES[x.dtype.name], x.rows, x.columns, x.stride)

        def operation(x: MatrixLayout) -> c_int:
            return c_int(Code.CUBLAS_OP_T if x.transposed else Code.CUBLAS_OP_N)

        self.a, self.b, self.out = layout(gemm.a), layout(gemm.b), layout(gemm.out)
        self.description = library.create(self, "MatmulDesc", Code.CUBLAS_COMPUTE_32F, Code.CUDA_R_32F)
        self.describe = functools.partial(library.set, "MatmulDesc", self.description)
        self.describe(Code.CUBLASLT_MATMUL_DESC_TRANSA, operation(gemm.a))
        self.describe(Code.CUBLASLT_MATMUL_DESC_TRANSB, operation(gemm.b))
        if gemm.biased:
            self.describe(Code.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(Code.CUBLASLT_EPILOGUE_BIAS))
            self.describe(Code.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(any_bias))

        preference = library.create(self, "MatmulPreference")
        prefer = functools.partial(library.set, "MatmulPreference", preference)
        prefer(Code.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
        # A matmul that is split along k joins its parts in float32, not in 16 bits.
        prefer(Code.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, c_uint32(Code.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE))
        prefer(Code.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, c_uint32(gemm.a.alignment))
        prefer(Code.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, c_uint32(gemm.b.alignment))
        prefer(Code.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c_uint32(gemm.out.alignment))
        prefer(Code.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c_uint32(gemm.out.alignment))

        self.choice, found = Heuristic(), c_int(0)
        problem = self.description, self.a, self.b, self.out, self.out, preference
        answer = 1, byref(self.choice), byref(found)
        library.call("MatmulAlgoGetHeuristic", handle, *problem, *answer, allowed=Code.CUBLAS_STATUS_NOT_SUPPORTED)
        self.possible = found.value > 0 and self.choice.state == 0


class Multiplier:
    """Matmuls on one stream. `workspace` is the address of WORKSPACE_BYTES that outlive every graph."""

    def __init__(self, library: LtLibrary, stream: int, workspace: int) -> None:
        self.library, self.stream, self.workspace = library, stream, workspace
        # Never destroyed: that waits for the device, and would ruin a capture that the garbage collector interrupts.
        self.handle = c_void_p()
        library.call("Create", byref(self.handle))
        planner = functools.partial(Plan, library, self.handle, any_bias=workspace)
        self.plan = functools.lru_cache(PLANS)(planner)

    def __call__(self, gemm: Gemm, out: int, a: int, b: int, bias: int, add: bool) -> bool:
        plan = self.plan(gemm)
        if plan.possible:
            if gemm.biased:
                plan.describe(Code.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias))
            terms = byref(c_float(1)), a, plan.a, b, plan.b, byref(c_float(add)), out, plan.out, out, plan.out
            means = byref(plan.choice.algo), self.workspace, WORKSPACE_BYTES, self.stream
            self.library.call("Matmul", self.handle, plan.description, *terms, *means)
        return plan.possible
