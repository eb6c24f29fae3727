"""The batches of a run, as an iterator of what this rank computes."""

from __future__ import annotations

from mpitrain.data.batches import Batches, Position
from mpitrain.parallel.engine import Engine, StepBatch


class DataLoader:
    """Collective over the replicas, which exchange lengths so that each reads only its own tokens."""

    def __init__(
        self, engine: Engine, batches: Batches, position: Position, batch_tokens: int, micro_batches: int
    ) -> None:
        self.engine = engine
        self.batches = batches
        self.position = position
        self.batch_tokens = batch_tokens
        self.micro_batches = micro_batches
        self.prefetched: StepBatch | None = None

    def __iter__(self) -> DataLoader:
        return self

    def __next__(self) -> StepBatch:
        batch = self.prefetched or self._read()
        self.prefetched = None
        self.position = batch.position
        return batch

    def prefetch(self) -> None:
        """Reads and packs the next batch now: call it while gradients travel, or a device still computes."""
        self.prefetched = self.prefetched or self._read()

    def _read(self) -> StepBatch:
        engine = self.engine
        with engine.timeline.span("data"):
            shard = self.batches.take_shard(self.position, self.batch_tokens, self.micro_batches, engine.mesh.loaders)
            packed = [engine.collator.collate(part) for part in shard.micro_batches]
        return StepBatch(packed, shard.tokens, shard.position)
