"""A dataset's checksum is the sum of those of its blocks. They are stored too, so a reader checks what it reads."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mpitrain.storage.boxes import Shape, pitch_of

BLOCK_BYTES = 32 << 10
"""Little more than a scattered read costs anyway."""


class BlockCut(NamedTuple):
    """How one dataset is cut. A block has whole rows of its matrix, and at least one."""

    first: int
    """The place of its first block in the file's table."""
    length: int
    """Elements in each block but the last."""
    elements: int

    @property
    def number(self) -> int:
        return -(-self.elements // self.length)

    def holding(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The blocks that these runs of elements touch, with repeats."""
        firsts = starts // self.length
        counts = np.where(lengths > 0, (starts + lengths - 1) // self.length + 1 - firsts, 0)
        return np.repeat(firsts + counts - np.cumsum(counts), counts) + np.arange(counts.sum())


def cut(datasets: Mapping[str, tuple[Shape, np.dtype]], block_bytes: int) -> dict[str, BlockCut]:
    """The table has the datasets by name."""
    found = {}
    first = 0
    for name, (shape, dtype) in sorted(datasets.items()):
        pitch = max(pitch_of(shape), 1)
        found[name] = BlockCut(first, max(block_bytes // (pitch * dtype.itemsize), 1) * pitch, math.prod(shape))
        first += found[name].number
    return found


def added_up(entries: np.ndarray) -> np.ndarray:
    """Rows that begin with a block's number, as one row for each block, ascending, with the sums of the rest."""
    if not len(entries):
        return entries
    entries = entries[np.argsort(entries[:, 0], kind="stable")]
    starts = np.flatnonzero(np.concatenate([[True], entries[1:, 0] != entries[:-1, 0]]))
    totals = np.add.reduceat(entries, starts)
    totals[:, 0] = entries[starts, 0]
    return totals
