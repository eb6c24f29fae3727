"""Arrays that the other ranks of a node can read and write, so that collectives on them copy nothing."""

import struct
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm.transports.mapping import map_shared

PLACE = struct.Struct("8sq")
"""A region's name, and an offset into each rank's part."""
NOWHERE = bytes(PLACE.size)


class _Region(NamedTuple):
    memory: Callable[[], np.ndarray | None]
    """A weak reference to all ranks' parts."""
    starts: dict[int, int]
    """Where each world rank's part begins."""
    own_address: int
    nbytes: int


class Regions:
    def __init__(self) -> None:
        self._regions: dict[bytes, _Region] = {}

    def allocate(self, handle: Any, neighbours: list[int], local_rank: int, nbytes: int) -> np.ndarray | None:
        """Collective over `handle`. Gives zeros on all ranks, or None on all."""
        mapping = map_shared(handle, neighbours, local_rank, nbytes, "array")
        if mapping is None:
            return None
        name, memory, stride = mapping
        starts = {rank: index * stride for index, rank in enumerate(neighbours)}
        mine = memory[local_rank * stride :][:nbytes]
        reference = weakref.ref(memory, lambda _: self._regions.pop(name))
        self._regions[name] = _Region(reference, starts, mine.ctypes.data, nbytes)
        return mine

    def place_of(self, x: np.ndarray) -> bytes:
        if self._regions:
            address = x.ctypes.data
            for name, region in self._regions.copy().items():
                if 0 <= address - region.own_address <= region.nbytes - x.nbytes:
                    return PLACE.pack(name, address - region.own_address)
        return NOWHERE

    def views(self, place: bytes, x: np.ndarray, neighbours: list[int]) -> list[np.ndarray]:
        """The array at the same place as `x` on each of these world ranks."""
        name, offset = PLACE.unpack(place)
        region = self._regions[name]
        memory = region.memory()
        return [np.ndarray(x.size, x.dtype, memory, region.starts[rank] + offset) for rank in neighbours]
