"""The batches of a run, as an iterator of what this rank computes."""

from __future__ import annotations

import dataclasses

from mpitrain.batch import Batch
from mpitrain.config import Config
from mpitrain.data.batches import BatchShard, BatchSource, Position
from mpitrain.parallel.cuda_graphs import SAMPLED_MICRO_BATCHES, least_shape
from mpitrain.parallel.engine import Engine, StepBatch


class DataLoader:
    """Collective over the replicas, which exchange lengths so that each reads only its own tokens."""

    def __init__(self, engine: Engine, batches: BatchSource, config: Config, position: Position, step: int) -> None:
        """`position` is that after `step`."""
        self.engine = engine
        self.batches = batches
        self.config = config
        self.position = position
        self.step = step
        self.most_rows = engine.lengths.most_stored_rows(config.train.batch_tokens)
        self.prefetched: StepBatch | None = None
        self.collator = engine.collator
        if engine.kernels.on_device and not batches.needs_weights:
            self.collator = dataclasses.replace(engine.collator, least=least_shape(self._first_micro_batches()))

    def __iter__(self) -> DataLoader:
        return self

    def __next__(self) -> StepBatch:
        batch = self.prefetched or self._read()
        self.prefetched = None
        self.position = batch.position
        self.step += 1
        return batch

    def prefetch(self) -> None:
        """Reads and packs the next batch now: call it while gradients travel, or a device still computes."""
        if not self.batches.needs_weights:
            self.prefetched = self.prefetched or self._read()

    def _first_micro_batches(self) -> list[Batch]:
        sample: list[Batch] = []
        position = self.batches.first
        while len(sample) < SAMPLED_MICRO_BATCHES:
            shard = self._take(position, self.config.train.batch_tokens)
            sample += shard.micro_batches
            position = shard.position
        return sample

    def _take(self, position: Position, budget: int) -> BatchShard:
        replicas = self.engine.mesh.loaders
        micro_batches, piece_tokens = self.config.layout.micro_batches, self.engine.piece_tokens
        shard = self.batches.take_shard(position, budget, micro_batches, replicas, self.most_rows, piece_tokens)
        return shard._replace(micro_batches=list(map(self.engine.loss.expand, shard.micro_batches)))

    def _read(self) -> StepBatch:
        with self.engine.timeline.span("data"):
            shard = self._take(self.position, self.config.train.budget_at(self.step + 1))
            packed = [self.collator.collate(part) for part in shard.micro_batches]
        return StepBatch(packed, shard.rows, shard.position, shard.metrics)
