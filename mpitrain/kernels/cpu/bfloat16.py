"""Whether products in bfloat16 pay on this processor. Its flags cannot tell, so a matmul is timed."""

import time

import numpy as np

from mpitrain.kernels.cpu.backend import CpuKernels
from mpitrain.kernels.interface import Kernels

WORTHWHILE_GAIN = 1.2
SIZE = 256
ROUNDS = 5


def matmul_rates(kernels: CpuKernels) -> dict[str, float]:
    """FLOP/s on one core in each precision, with the rounding of the operands. It takes a few milliseconds."""
    out, x, weight = kernels.empty(3 * SIZE**2, np.float32).reshape(3, SIZE, SIZE)
    x[:] = weight[:] = 1
    seconds: dict[str, list[float]] = {"float32": [], "bfloat16": []}
    for _ in range(ROUNDS):
        for precision, times in seconds.items():
            began = time.perf_counter()
            kernels.run("matmul", 1, out, x, weight.T, None, False, precision == "bfloat16", False)
            times.append(time.perf_counter() - began)
    return {precision: 2 * SIZE**3 / min(times) for precision, times in seconds.items()}


def advice(precision: str, rates: dict[str, float]) -> str | None:
    """A sentence for a run that would be faster in the other precision."""
    gain = rates["bfloat16"] / rates["float32"]
    measured = f"On this processor, matmuls in bfloat16 run at {gain:.1f} times the speed of float32"
    if precision == "float32" and gain >= WORTHWHILE_GAIN:
        return f"{measured}, so --precision bfloat16 would train faster."
    if precision == "bfloat16" and gain < 1:
        return f"{measured}, so --precision float32 would train faster."
    return None


def measured_advice(kernels: Kernels) -> str | None:
    return advice(kernels.precision, matmul_rates(kernels)) if isinstance(kernels, CpuKernels) else None
