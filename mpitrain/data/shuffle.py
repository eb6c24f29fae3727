"""A seeded order of any length that needs no memory, and is the same under every version of NumPy."""

import math

import numpy as np

from mpitrain.system.hashing import GOLDEN

ROUNDS = 6


def shuffled(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """What stands at these places of the order of `range(count)` that the keys choose.

    A Feistel network permutes a square that just holds `count`; what lands outside goes through it again.
    """
    side = np.uint64(math.isqrt(count - 1) + 1)
    half = np.uint64(32)
    left, right = np.divmod(places.astype(np.uint64), side)
    for key in keys[:ROUNDS]:
        noise = (right + key) * GOLDEN
        noise = (noise ^ (noise >> half)) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, (left + (noise >> half)) % side
    found = (left * side + right).astype(np.int64)
    if (outside := found >= count).any():
        found[outside] = shuffled(found[outside], count, keys)
    return found
