"""Counter-based randomness: a value is a hash of where it is used, so no layout or back end changes it.

Each back end repeats `kept` in its own language, bit for bit. A row's 64-bit key comes from SplitMix64;
a column then costs two 32-bit multiplications, which vectorise well.
"""

import numpy as np

from mpitrain.system.hashing import splitmix64

POSITION_BITS = 20
"""An attention weight's column is (global head << POSITION_BITS) + key position."""


def threshold(rate: float) -> int:
    """Values whose 32 bits lie below this are dropped."""
    return int(rate * 2**32)


def kept(rate: float, key: int, site: int, token_indices: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The dropout mask [tokens, columns]."""
    rows = splitmix64(key, token_indices.astype(np.uint64) + np.uint64(site << 32))[:, None]
    x = rows.astype(np.uint32) + columns.astype(np.uint32)
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x ^= (rows >> np.uint64(32)).astype(np.uint32)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return (x ^ (x >> 16)) >= threshold(rate)


def uniform(key: int, counters: np.ndarray) -> np.ndarray:
    """Strictly between 0 and 1."""
    return ((splitmix64(key, counters) >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def normal(key: int, counters: np.ndarray) -> np.ndarray:
    radius = np.sqrt(-2 * np.log(uniform(key, 2 * counters)))
    return radius * np.cos(2 * np.pi * uniform(key, 2 * counters + 1))
