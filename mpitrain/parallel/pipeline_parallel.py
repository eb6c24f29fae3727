"""Moves carries, and their gradients, between pipeline stages."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.kernels import Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, PackedBatch, Unit
from mpitrain.model.embedding import Embedding


def activation_rows(unit: Unit, rows: PackedBatch) -> tuple[int | None, int | None]:
    """The rows of the `x` and the `memory` that enter a unit; None for one that is absent."""
    has_memory = unit.stack == "decoder" and unit.config.encoder_layers > 0
    x = None if isinstance(unit, Embedding) else rows.sequences(unit.stack).own_rows
    return x, len(rows.encoder) if has_memory else None


class PipelineChannel:
    """Sending never blocks: a activations waits in a parcel of its own until its receiver fetches it."""

    def __init__(self, pipeline: Communicator, kernels: Kernels, width: int) -> None:
        self.pipeline, self.kernels, self.width = pipeline, kernels, width
        self.parcels: list[tuple[Arena, Any]] = []

    def send(self, key: Hashable, activations: Activations, chunk: int) -> None:
        free = next((index for index, (_, pending) in enumerate(self.parcels) if pending.done()), None)
        if free is None:
            arena = Arena(self.kernels)
        else:
            arena, pending = self.parcels.pop(free)
            pending.wait()
            arena.clear()
        parts = [part for part in activations if part is not None]
        parcel = rest = arena.take(sum(map(len, parts)), self.width)
        for part in parts:
            self.kernels.copy(rest[: len(part)], part)
            rest = rest[len(part) :]
        self.parcels.append((arena, self.pipeline.post(key, parcel, to=chunk % self.pipeline.size)))

    def receive(self, key: Hashable, chunk: int, entering: Unit, rows: PackedBatch, arena: Arena) -> Activations:
        x, memory = activation_rows(entering, rows)
        parcel = arena.take((x or 0) + (memory or 0), self.width)
        self.pipeline.fetch(key, parcel, source=chunk % self.pipeline.size).wait()
        return Activations(None if x is None else parcel[:x], None if memory is None else parcel[x or 0 :])

    def flush(self) -> None:
        for _, pending in self.parcels:
            pending.wait()
