"""Hashes that are the same in every process and release. Stored checksums and the numbers of a run depend on them."""

import hashlib

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2^64 over the golden ratio: the step of SplitMix64 (Steele, Lea and Flood, 2014)."""
FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def splitmix64(seed: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """The uint64 that SplitMix64 gives at each of these steps. The generator's first output is step 1."""
    x = np.asarray(seed, np.uint64) + counters.astype(np.uint64) * GOLDEN
    x = (x ^ (x >> np.uint64(30))) * FIRST_MULTIPLIER
    x = (x ^ (x >> np.uint64(27))) * SECOND_MULTIPLIER
    return x ^ (x >> np.uint64(31))


def stable_hash(*parts: object) -> int:
    """One seed of 64 bits, from the `repr` of the parts: give Python's own numbers, not NumPy's."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def stable_keys(*parts: object) -> np.ndarray:
    """Eight seeds, as uint64 [8], from the `str` of the parts."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode()).digest()
    return np.frombuffer(digest, "<u8")
