"""The bits of `kernels/random.py`, a vector at a time."""

from typing import NamedTuple

import numpy as np

from mpitrain.kernels.cpu.native.arrays import Indices
from mpitrain.kernels.cpu.native.simd import Vector, Words, inline, lane_numbers, where, words
from mpitrain.system.hashing import FIRST_MULTIPLIER, GOLDEN, SECOND_MULTIPLIER


class Mask(NamedTuple):
    threshold: int
    """0 for no dropout."""
    growth: float
    key: np.uint64
    site: int
    token_indices: Indices
    first_column: int


@inline
def row_key(mask: Mask, row: int) -> np.int64:
    if mask.threshold == 0:
        return np.int64(0)
    x = mask.key + np.uint64(mask.token_indices[row] + (mask.site << 32)) * GOLDEN
    x = (x ^ (x >> np.uint64(30))) * FIRST_MULTIPLIER
    x = (x ^ (x >> np.uint64(27))) * SECOND_MULTIPLIER
    return np.int64(x ^ (x >> np.uint64(31)))


@inline
def factors(mask: Mask, counters: Words, high: Words) -> Vector:
    """0 or the growth. `counters` are the low halves of row keys plus columns, `high` their high halves."""
    x = ((counters ^ (counters >> 16)) * 0x7FEB352D) ^ high
    x = (x ^ (x >> 15)) * 0x846CA68B
    return where((x ^ (x >> 16)) < mask.threshold, 0.0, mask.growth)


@inline
def dropped(x: Vector, mask: Mask, key: int, column: int) -> Vector:
    """`x` lies at `column` of the row with this key."""
    if mask.threshold == 0:
        return x
    return x * factors(mask, lane_numbers() + (key + mask.first_column + column), words(key >> 32))
