"""Pipeline parallelism: sends activations, and their gradients, between stages. `schedules.py` says when."""

from __future__ import annotations

from collections.abc import Hashable

from mpitrain.comm import Communicator, Pending
from mpitrain.kernels import Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, PackedBatch, Unit
from mpitrain.model.embedding import Embedding


def activation_rows(unit: Unit, batch: PackedBatch) -> tuple[int | None, int | None]:
    """The rows of the hidden states and of the encoder output that enter a unit; None for one that is absent."""
    hidden = None if isinstance(unit, Embedding) else batch.sequences(unit.stack).own_rows
    has_encoder_output = unit.stack == "decoder" and unit.config.is_encoder_decoder
    return hidden, len(batch.encoder) if has_encoder_output else None


class PipelineChannel:
    """Sending never blocks: activations wait in a send buffer of their own until the receiver fetches them."""

    def __init__(self, pipeline: Communicator, kernels: Kernels, width: int) -> None:
        self.pipeline = pipeline
        self.kernels = kernels
        self.width = width
        self.sending: list[tuple[Arena, Pending]] = []

    def send(self, key: Hashable, activations: Activations, to_chunk: int) -> None:
        arena = self._free_arena()
        parts = [part for part in activations if part is not None]
        message = arena.take(sum(map(len, parts)), self.width)
        start = 0
        for part in parts:
            self.kernels.copy(message[start : start + len(part)], part)
            start += len(part)
        self.sending.append((arena, self.pipeline.post(key, message, to=to_chunk % self.pipeline.size)))

    def receive(self, key: Hashable, from_chunk: int, entering: Unit, batch: PackedBatch, arena: Arena) -> Activations:
        """What enters a unit, or the gradient of that."""
        hidden_rows, encoder_rows = activation_rows(entering, batch)
        boundary = hidden_rows or 0
        message = arena.take(boundary + (encoder_rows or 0), self.width)
        self.pipeline.fetch(key, message, source=from_chunk % self.pipeline.size).wait()
        return Activations(
            hidden=None if hidden_rows is None else message[:boundary],
            encoder_output=None if encoder_rows is None else message[boundary:],
        )

    def flush(self) -> None:
        for _, pending in self.sending:
            pending.wait()

    def _free_arena(self) -> Arena:
        for index, (arena, pending) in enumerate(self.sending):
            if pending.done():
                del self.sending[index]
                pending.wait()
                arena.clear()
                return arena
        return Arena(self.kernels)
