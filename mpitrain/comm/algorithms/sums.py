"""Reduces the arrays of a node's ranks, always in their order.

Where the compiled kernels are in their cache, float32 sums borrow a loop that reads each term once and writes all
outputs in the same pass. It gives NumPy's bits, so ranks need not agree on having it.
"""

import functools
import struct
from collections.abc import Callable

import numpy as np

from mpitrain.comm import mpi
from mpitrain.comm.buffers import COMBINE, address

FUSED_FROM_BYTES = 64 << 10
"""Below this the loop gains less than loading it costs."""
FLOAT_BYTES = 4
BLOCK_FLOATS = 1 << 18
"""NumPy's sum of this many is still in cache when it is copied to the other outputs."""


@functools.cache
def _compiled_loop() -> Callable[[bytes, int, int, int], None] | None:
    from mpitrain.kernels.cpu.fused_sum import sum_loop

    return sum_loop()


def suits_loop(x: np.ndarray, op: str) -> bool:
    return x.nbytes >= FUSED_FROM_BYTES and op == "sum" and x.dtype == np.float32


def sum_at(outs: list[int], terms: list[int], count: int) -> None:
    """As `fold`, on the addresses of `count` float32 each."""
    if loop := _compiled_loop():
        arrays = len(outs) + len(terms)
        loop(struct.pack(f"{arrays}Q", *outs, *terms), len(outs), arrays, count)
        return
    for start in range(0, count, BLOCK_FLOATS):
        length = min(BLOCK_FLOATS, count - start)
        _fold_by_numpy(_views(outs, start, length), _views(terms, start, length), "sum")


def fold(outs: list[np.ndarray], terms: list[np.ndarray], op: str) -> None:
    """Puts the reduction of `terms` into each of `outs`, which may be among the terms."""
    if terms[0].ndim == 1 and suits_loop(terms[0], op):
        sum_at(list(map(address, outs)), list(map(address, terms)), terms[0].size)
    else:
        _fold_by_numpy(outs, terms, op)


def _views(addresses: list[int], start: int, length: int) -> list[np.ndarray]:
    buffers = (mpi.buffer.fromaddress(each + start * FLOAT_BYTES, length * FLOAT_BYTES) for each in addresses)
    return [np.frombuffer(buffer, np.float32) for buffer in buffers]


def _fold_by_numpy(outs: list[np.ndarray], terms: list[np.ndarray], op: str) -> None:
    total = terms[0]
    with np.errstate(all="ignore"):
        for index, term in enumerate(terms[1:], 2):
            scratch = None if total is terms[0] else total
            total = COMBINE[op](total, term, out=outs[0] if index == len(terms) else scratch)
    for out in outs:
        if out is not total:
            out[...] = total
