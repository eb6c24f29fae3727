"""The processor that kernels are compiled for, and the block sizes that callers and kernels agree on."""

from __future__ import annotations

import ctypes
import sys
from typing import NamedTuple

import llvmlite.binding as llvm

TARGET_VARIABLE = "_MPITRAIN_TARGET"
"""Carries a `Target`, as JSON, to the compiler's process."""

JOB_SLOTS = 64
SCRATCH = 1 << 18
"""Floats of private memory that every thread has at least."""
NARROW_COLUMNS, NARROW_ROWS = 1, 2
"""Which of a matmul's right operand lie in memory as runs of bfloat16s; 0 for a matrix of floats."""
KEY_SPAN = 64
"""In decoding, threads divide a query's keys at multiples of this."""
ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18
AT_HWCAP2, HWCAP2_BF16 = 26, 1 << 14


def may_use_amx() -> bool:
    """Linux ends a process that uses it without having asked."""
    arguments = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


def has_arm_bfloat16() -> bool:
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(AT_HWCAP2) & HWCAP2_BF16)


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int
    """Floats in a vector register."""
    registers: int

    @staticmethod
    def host() -> Target:
        triple = llvm.get_process_triple()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot read them on every system
            features = ""
        if "+amx-bf16" in features and not may_use_amx():
            features = features.replace("+amx-bf16", "-amx-bf16")
        if triple.startswith("aarch64") and has_arm_bfloat16():
            features = f"{features},+bf16".lstrip(",")
        present = features.split(",")
        lanes = 16 if "+avx512f" in present else 8 if "+avx" in present else 4
        registers = 16 if triple.startswith("x86") and lanes < 16 else 32
        return Target(triple, llvm.get_host_cpu_name(), features, lanes, registers)

    @property
    def has_avx512_bfloat16(self) -> bool:
        return self.lanes == 16 and "+avx512bf16" in self.features.split(",")

    @property
    def matrix_unit(self) -> str:
        """The instructions that multiply whole blocks of bfloat16s, if there are any."""
        present = self.features.split(",")
        if self.lanes == 16 and "+amx-bf16" in present:
            return "AMX"
        return "BFMMLA" if self.lanes == 4 and "+bf16" in present else ""

    @property
    def attention_tile(self) -> tuple[int, int]:
        """The queries and keys whose scores attention holds at a time. AVX-512 comes with larger caches."""
        return (64, 384) if self.lanes == 16 else (48, 192)

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        relocation = {"x86": "static", "pow": "pic"}.get(self.triple[:3], "default")
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
        )
