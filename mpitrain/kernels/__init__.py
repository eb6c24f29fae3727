"""One interface of fused operations, and its back ends. A back end is imported only when it is chosen."""

import numpy as np

from mpitrain.kernels.interface import (
    CHUNK,
    NO_LABEL,
    Accum,
    Adam,
    AdamRange,
    Array,
    Attention,
    DeltaRule,
    Draws,
    Dropout,
    Float,
    Index,
    Kernels,
    Segments,
    Spans,
)

__all__ = [
    "CHUNK",
    "NO_LABEL",
    "Accum",
    "Adam",
    "AdamRange",
    "Array",
    "Attention",
    "DeltaRule",
    "Draws",
    "Dropout",
    "Float",
    "Index",
    "Kernels",
    "Segments",
    "Spans",
    "host_kernels",
]


def host_kernels(precision: str, threads: int = 1) -> Kernels:
    if precision in ("float32", "bfloat16"):
        from mpitrain.kernels.cpu import CpuKernels

        return CpuKernels(threads, bfloat16=precision == "bfloat16")
    from mpitrain.kernels.reference import ReferenceKernels

    return ReferenceKernels(np.dtype(precision))
