"""The processor that kernels are compiled for, and the block sizes that callers and kernels agree on."""

from __future__ import annotations

from typing import NamedTuple

import llvmlite.binding as llvm

TARGET_VARIABLE = "_MPITRAIN_TARGET"
"""Carries a `Target`, as JSON, to the compiler's process."""

SCRATCH = 1 << 18
"""Floats of private memory that every thread has at least."""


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
        present = features.split(",")
        lanes = 16 if "+avx512f" in present else 8 if "+avx" in present else 4
        registers = 16 if triple.startswith("x86") and lanes < 16 else 32
        return Target(triple, llvm.get_host_cpu_name(), features, lanes, registers)

    @property
    def has_bfloat16(self) -> bool:
        """Whether the kernels multiply bfloat16s with an instruction that is made for it."""
        return self.lanes == 16 and "+avx512bf16" in self.features.split(",")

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
