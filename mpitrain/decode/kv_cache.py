"""The key/value cache, which stands where context parallelism gathers keys and values."""

from __future__ import annotations

from mpitrain.kernels import Array
from mpitrain.kernels.arena import Arena
from mpitrain.model import Sequences
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.hooks import MeshHooks


class KeyValueCache(MeshHooks):
    """Appends each unit's new keys and values to its earlier ones, which are never reordered: beams point at them.

    After the first step the encoder output has no rows, so cross-attention projects nothing and sees what it cached.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.mesh.tensor, engine.mesh.context)
        self.kernels = engine.kernels
        # A host's pages cost nothing until they are written, while each move to a larger buffer touches new ones.
        self.growth = 2 if engine.kernels.on_device else 8
        self.buffers: dict[str, Array] = {}
        self.filled: dict[str, int] = {}

    def clear(self) -> None:
        self.filled.clear()

    def all_gather_keys_values(self, unit: str, keys_values: Array, sequences: Sequences, arena: Arena) -> Array:
        if unit.startswith("encoder"):
            return keys_values
        added, width = keys_values.shape
        start = self.filled.get(unit, 0)
        stop = self.filled[unit] = start + added
        old = self.buffers.get(unit)
        if old is None or stop > len(old):
            rows = stop * self.growth if start else stop  # Cross-attention never grows after its first step.
            self.buffers[unit] = self.kernels.empty(rows * width, self.kernels.dtype).reshape(rows, width)
            if old is not None:
                self.kernels.copy(self.buffers[unit][:start], old[:start])
        if added:
            self.kernels.copy(self.buffers[unit][start:stop], keys_values)
        return self.buffers[unit][:stop]
