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
"""A rank's count of rounds has a cache line to itself."""
NOTE_BYTES = 384


def _slot_bytes(ranks: int) -> int:
    """Small enough to stay in cache, and large enough to hold a worthwhile block for each rank."""
    return min(max(1 << 20, ranks * (64 << 10)), 2 << 20)


def open_window(handle: Any, neighbours: list[int], local_rank: int) -> SharedWindow | None:
    """Collective over `handle`. Gives a window on every node, or None on all."""
    nbytes = COUNTER_BYTES + 2 * NOTE_BYTES + 2 * _slot_bytes(len(neighbours))
    mapping = map_shared(handle, neighbours, local_rank, nbytes, reserve=False)
    return None if mapping is None else SharedWindow(mapping, local_rank, len(neighbours))


class SharedWindow:
    def __init__(self, mapping: Mapping, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.slot_bytes = _slot_bytes(size)
        parts = mapping.memory.reshape(size, mapping.stride)
        notes = parts[:, COUNTER_BYTES:]
        slots = notes[:, 2 * NOTE_BYTES :]
        self._rounds = mapping.memory.data.cast("q")[:: mapping.stride // 8]
        self._notes = [[row[half * NOTE_BYTES :][:NOTE_BYTES].data for row in notes] for half in range(2)]
        self._slots = [[row[half * self.slot_bytes :][: self.slot_bytes] for row in slots] for half in range(2)]
        self._round = 0
        self._held = threading.Lock()
        self._held.acquire()

    def notes(self) -> list[memoryview]:
        """Each rank's space for a signature in the coming round."""
        return self._notes[self._round % 2]

    def slots(self, dtype: np.dtype) -> list[np.ndarray]:
        """Each rank's space for data in the coming round."""
        return [slot.view(dtype) for slot in self._slots[self._round % 2]]

    def barrier(self) -> Ready:
        """Holds once all ranks have come, and what they wrote before can be read."""
        self._round += 1
        self._fence()
        self._rounds[self.rank] = self._round
        return self._all_here

    def _all_here(self) -> bool:
        if min(self._rounds) < self._round:
            return False
        self._fence()
        return True

    def _fence(self) -> None:
        """Arm and Power reorder loads and stores, but not across a release that is followed by an acquire."""
        self._held.release()
        self._held.acquire()
