"""What a rank has written: enough to checksum the file, and to show that every element was written exactly once."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mpitrain.errors import InputError
from mpitrain.storage import blocks
from mpitrain.storage.boxes import Rectangle
from mpitrain.storage.skeleton import Header
from mpitrain.system.hashing import splitmix64

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

NO_ENTRIES = np.empty((0, 3), np.uint64)
MOST_PIECES = 256
"""More are joined, since many small pieces of one block would each cost an array."""


class UnfitError(InputError):
    """What was given does not fill the datasets as they were declared."""


def _telescope(firsts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Runs that tile a range give what the range itself gives, and others almost surely do not."""
    return (splitmix64(0, stops) - splitmix64(0, firsts)).sum()


class Ledger:
    def __init__(self, header: Header) -> None:
        self._blocks = blocks.cut(header.datasets, header.block_bytes)
        self._totals = np.zeros((len(self._blocks), 3), np.uint64)
        """For each dataset by name: its checksum, its count of elements, and the telescope of its runs."""
        self._rows = dict(zip(self._blocks, self._totals, strict=True))
        self._entries = [NO_ENTRIES]
        """Rows of a block's place in the table, a part of its checksum, and the number of elements in that part."""
        self._partial = [NO_ENTRIES]

    def note(self, name: str, part: Rectangle, firsts: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> None:
        sums = part.row_sums(data)
        self._rows[name] += np.array([sums.sum(), part.size, _telescope(firsts, firsts + lengths)], np.uint64)
        cut = self._blocks[name]
        numbers = part.rows // (cut.length // part.pitch)
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        entries = np.empty((len(starts), 3), np.uint64)
        entries[:, 0] = cut.first + numbers[starts]
        entries[:, 1] = np.add.reduceat(sums, starts)
        entries[:, 2] = np.diff(starts, append=len(numbers)) * len(part.columns)
        self._entries.append(entries)
        if len(self._entries) > MOST_PIECES:
            self._entries = [blocks.added_up(np.concatenate(self._entries))]

    def whole_blocks(self) -> np.ndarray:
        """Gives away the entries of those that this rank has filled alone, which keeps its memory flat."""
        entries = blocks.added_up(np.concatenate(self._entries))
        firsts, lengths, _ = np.array(list(self._blocks.values()), np.uint64).reshape(-1, 3).T
        is_whole = entries[:, 2] == lengths[np.searchsorted(firsts, entries[:, 0], side="right") - 1]
        self._entries = [NO_ENTRIES]
        self._partial.append(entries[~is_whole])
        return entries[is_whole]

    def other_blocks(self, comm: Communicator) -> np.ndarray:
        """Collective, after `whole_blocks`. Each rank adds up the parts of the remaining blocks in its range."""
        entries = blocks.added_up(np.concatenate(self._partial))
        each = sum(cut.number for cut in self._blocks.values()) // comm.size + 1
        sent = 3 * np.bincount(entries[:, 0].astype(np.int64) // each, minlength=comm.size)
        coming = np.empty_like(sent)
        comm.all_to_all(coming, sent)
        arrived = np.empty((coming.sum() // 3, 3), np.uint64)
        comm.all_to_all(arrived, entries, sent.tolist(), coming.tolist())
        return blocks.added_up(arrived)

    def add_up(self, comm: Communicator) -> None:
        """Collective, and once."""
        comm.all_reduce(self._totals)

    def checksums(self) -> np.ndarray:
        """Gives those of the datasets by name, after `add_up`, or raises if one is not whole."""
        for name, cut in self._blocks.items():
            check_cover(name, cut.elements, *self._rows[name][1:].tolist())
        return self._totals[:, 0].copy()


def check_cover(name: str, size: int, count: int, telescope: int) -> None:
    if count != size:
        cause = "some were never written" if count < size else "some were written twice"
        raise UnfitError(f"{name} got {count} of {size} values: {cause}")
    if telescope != _telescope(np.array([0]), np.array([size])):
        raise UnfitError(f"the boxes of {name} overlap: some values were written twice, and as many never")
