"""One step's work, as any layout would divide it. The models of memory and time both start here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.cost.dry_run import Kind, UnitTrace, dry_run, miniature, typical_rows
from mpitrain.kernels import Kernels
from mpitrain.model import Bucket, PackedBatch, Transformer, Unit
from mpitrain.parallel.data_parallel import holders
from mpitrain.parallel.partition import Lengths, partition
from mpitrain.parallel.schedules import last_kind

T = TypeVar("T")


class Stage(NamedTuple):
    chunks: list[list[Unit]]
    buckets: dict[Bucket, frozenset[int]]
    """Each with the stages that hold it."""


def shape_of(layout: Layout) -> Hashable:
    """All of a layout that a unit can notice."""
    return layout.tp, layout.cp, layout.sequence_parallel, layout.tiles, layout.recompute, last_kind(layout)


@dataclass
class Workload:
    """It remembers what it has worked out, as a search asks the same of many layouts."""

    config: ModelConfig
    train: TrainConfig | None
    """Without it, the batch is only scored."""
    batch_tokens: int
    lengths: Lengths
    kernels: Kernels
    """Only their types and sizes count; none is called."""
    ranks: int = 1
    ranks_per_node: int = 1

    def __post_init__(self) -> None:
        self.examples = max(1, int(self.batch_tokens / self.lengths.target + 1e-6))
        self.known: dict[Hashable, Any] = {}

    def shards(self, layout: Layout) -> int:
        """The size of the data group, over which ZeRO shards."""
        return self.ranks // (layout.tp * layout.pp)

    def zero(self, layout: Layout) -> int:
        return layout.zero if self.shards(layout) > 1 else 0

    def once(self, key: Hashable, work_out: Callable[[], T]) -> T:
        if key not in self.known:
            self.known[key] = work_out()
        return self.known[key]

    def model(self, layout: Layout) -> Transformer:
        return self.once(
            ("model", layout.tp, layout.tiles), lambda: Transformer(self.config, 0, layout.tp, layout.tiles)
        )

    def stages(self, layout: Layout) -> list[Stage]:
        def divide() -> list[Stage]:
            chunks = partition(self.model(layout), layout, self.lengths)
            stages = [Stage(chunks[stage :: layout.pp], {}) for stage in range(layout.pp)]
            for bucket, members in holders(chunks, layout.pp).items():
                for member in members:
                    stages[member].buckets[bucket] = members
            return stages

        return self.once(("stages", layout.tp, layout.tiles, layout.pp, layout.chunks, layout.cuts), divide)

    def cuts(self, layout: Layout) -> tuple[int, ...]:
        if layout.cuts:
            return layout.cuts
        stages = self.stages(layout)
        lengths = (len(stages[chunk % layout.pp].chunks[chunk // layout.pp]) for chunk in range(layout.chunks - 1))
        return tuple(itertools.accumulate(lengths))

    def share(self, layout: Layout) -> int:
        """The examples of the replica that has most."""
        return -(-self.examples // (self.shards(layout) // layout.cp))

    def largest_micro_batch(self, layout: Layout) -> int:
        return -(-self.share(layout) // layout.micro_batches)

    def rows(self, layout: Layout, examples: int) -> tuple[PackedBatch, int]:
        shape = layout.cp, layout.tp if layout.sequence_parallel else 1, examples
        return self.once(("rows", shape), lambda: typical_rows(self.kernels, *shape, self.lengths))

    def traces(self, layout: Layout, examples: int) -> dict[Kind, UnitTrace]:
        """A micro-batch of this many examples."""

        def trace() -> dict[Kind, UnitTrace]:
            shape = layout.tp, layout.tiles
            model = self.once(("miniature", shape), lambda: miniature(self.config, *shape))
            return dry_run(model, self.rows(layout, examples)[0], self.kernels, layout, self.train)

        return self.once(("rehearsed", shape_of(layout), examples), trace)
