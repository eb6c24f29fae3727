"""Reduces the arrays of a node's ranks, always in their order.

Where the compiled kernels are in their cache, float32 sums borrow a loop that reads each term once and writes all
outputs in the same pass. It gives NumPy's bits, so ranks need not agree on having it.
"""

import functools
import struct
from collections.abc import Callable

import numpy as np

from mpitrain.comm.buffers import COMBINE, address

FUSED_FROM_BYTES = 64 << 10
"""Below this the loop gains less than loading it costs."""


@functools.cache
def _compiled_loop() -> Callable[[bytes, int, int, int], None] | None:
    from mpitrain.kernels.cpu.fused_sum import sum_loop

    return sum_loop()


def can_fuse(x: np.ndarray, op: str) -> bool:
    return x.nbytes >= FUSED_FROM_BYTES and op == "sum" and x.dtype == np.float32 and _compiled_loop() is not None


def fused_sum(outs: list[int], terms: list[int], count: int) -> None:
    """As `fold`, on the addresses of `count` float32 each. Only where `can_fuse`."""
    loop = _compiled_loop()
    assert loop
    arrays = len(outs) + len(terms)
    loop(struct.pack(f"{arrays}Q", *outs, *terms), len(outs), arrays, count)


def fold(outs: list[np.ndarray], terms: list[np.ndarray], op: str) -> None:
    """Puts the reduction of `terms` into each of `outs`, which may be among the terms."""
    total = terms[0]
    if total.ndim == 1 and can_fuse(total, op):
        fused_sum(list(map(address, outs)), list(map(address, terms)), total.size)
        return
    combine = COMBINE[op]
    with np.errstate(all="ignore"):
        for term in terms[1:-1]:
            total = combine(total, term, out=None if total is terms[0] else total)
        combine(total, terms[-1], out=outs[0])
    for out in outs[1:]:
        out[...] = outs[0]
