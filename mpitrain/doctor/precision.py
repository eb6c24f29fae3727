"""Whether bfloat16 products pay on this host's processor."""

from typing import Any

from mpitrain.kernels.cpu import CpuKernels, bfloat16
from mpitrain.training.throughput import matmul_rate


def probe() -> dict[str, Any]:
    """The rates are FLOP/s on one core, and include the rounding of the operands."""
    found: dict[str, Any] = {"amx": bfloat16.has_amx(), "rates": None}
    if bfloat16.mkl_path():
        found["rates"] = {each.precision: matmul_rate(each) for each in (CpuKernels(), bfloat16.Bfloat16Kernels())}
    return found
