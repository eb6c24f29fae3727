"""The shared window through which the ranks of one node signal and pass data.

Ranks advance in rounds. Each writes to its slot, enters the barrier, and reads the others' slots. Rounds
alternate between two sets of slots, so one barrier a round is enough: nobody can be two rounds ahead of a reader.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from mpitrain.comm.progress import Ready
from mpitrain.comm.transports.mapping import Mapping, map_shared

COUNTER_BYTES = 128
"""A rank's count of rounds and its two marks have a cache line to themselves."""
NOTE_BYTES = 384
ONCE = range(1)
BRIEFLY = range(100)
"""Polls for some tens of microseconds, in which a rank that keeps step arrives."""


def _slot_bytes(ranks: int) -> int:
    """Small enough to stay in cache, and large enough to hold a worthwhile block for each rank."""
    return min(max(1 << 20, ranks * (64 << 10)), 2 << 20)


def open_window(handle: Any, neighbours: list[int], local_rank: int) -> SharedWindow | None:
    """Collective over `handle`. Gives a window on every node, or None on all."""
    nbytes = COUNTER_BYTES + 2 * NOTE_BYTES + 2 * _slot_bytes(len(neighbours))
    mapping = map_shared(handle, neighbours, local_rank, nbytes, "window")
    return None if mapping is None else SharedWindow(mapping, local_rank, len(neighbours))


class SharedWindow:
    def __init__(self, mapping: Mapping, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.slot_bytes = _slot_bytes(size)
        parts = mapping.memory.reshape(size, mapping.stride)
        notes = parts[:, COUNTER_BYTES:]
        slots = notes[:, 2 * NOTE_BYTES :]
        words = mapping.memory.data.cast("q")
        self._rounds = words[:: mapping.stride // 8]
        self._marks = [words[1 + half :: mapping.stride // 8] for half in range(2)]
        self._notes = [[row[half * NOTE_BYTES :][:NOTE_BYTES].data for row in notes] for half in range(2)]
        self.halves = [[row[half * self.slot_bytes :][: self.slot_bytes] for row in slots] for half in range(2)]
        """The two sets of slots."""
        self.half = 0
        """The set that serves the coming round."""
        self.polls = ONCE
        """How long a look at the barrier lasts."""
        self._round = 0
        # Arm and Power reorder loads and stores, but not across a release that is followed by an acquire.
        fence = threading.Lock()
        self._release = fence.release
        self._acquire = fence.acquire
        self._acquire()

    def notes(self) -> list[memoryview]:
        """Each rank's space for a signature in the coming round."""
        return self._notes[self.half]

    def slots(self, dtype: np.dtype) -> list[np.ndarray]:
        """Each rank's space for data in the coming round."""
        return [slot.view(dtype) for slot in self.halves[self.half]]

    def sign(self, signature: tuple[bytes, int]) -> Ready:
        """Enters the barrier with a note, and a mark that stands for it."""
        note, self._marks[self.half][self.rank] = signature
        self._notes[self.half][self.rank][: len(note)] = note
        return self.barrier()

    def differing_notes(self) -> list[memoryview] | None:
        """After `sign`, all ranks' notes, unless their marks are equal."""
        marks = self._marks[1 - self.half].tolist()
        return None if marks.count(marks[0]) == self.size else self._notes[1 - self.half]

    def barrier(self) -> Ready:
        """Holds once all ranks have come, and what they wrote before can be read."""
        self._round += 1
        self.half ^= 1
        self._release()
        self._acquire()
        self._rounds[self.rank] = self._round
        return self._all_here

    def _all_here(self) -> bool:
        for _ in self.polls:
            if min(self._rounds) >= self._round:
                self._release()
                self._acquire()
                return True
        return False
