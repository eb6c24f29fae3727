"""One step's work, as any layout would divide it. The models of memory, time and traffic all start here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from mpitrain.batch import BatchSize, Lengths, piece_count
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.kernels import Kernels
from mpitrain.losses import loss_of
from mpitrain.model import Bucket, PackedBatch, Transformer
from mpitrain.model.parameter_groups import group_spans
from mpitrain.parallel.dry_run import UnitTrace, collated, dry_run, fullest_experts, model_flops, typical_batch
from mpitrain.parallel.flat_buffers import FlatBuffer, fuse, holders
from mpitrain.parallel.mesh import expert_shards, layout_beside, obstacle, zero_shards
from mpitrain.parallel.partition import partition
from mpitrain.parallel.schedules import last_kind

T = TypeVar("T")
HOST_RUNTIME = 150 << 20
"""Python, MPI and the kernels' code."""


@dataclass(eq=False)
class Stage:
    """What the ranks of one pipeline stage hold."""

    chunks: list[range]
    """Indices of the model's units."""
    flats: list[FlatBuffer]
    trained: list[FlatBuffer]
    moments: dict[FlatBuffer, int]
    """The elements of the optimizer's state, without master weights."""


def elements(flats: Iterable[FlatBuffer], sharded: bool) -> int:
    """The elements that a rank has of these buffers."""
    return sum(flat.size // flat.shards if sharded else flat.size for flat in flats)


def seen_by_units(layout: Layout) -> Hashable:
    """All of a layout that a unit can notice."""
    return layout.tp, layout.cp, layout.ep, layout.sequence_parallel, layout.tiles, layout.recompute, last_kind(layout)


@dataclass
class Workload:
    """It remembers what it has worked out, since a search asks the same of many layouts."""

    config: ModelConfig
    train: TrainConfig | None
    """Without it, the batch is only scored."""
    batch_tokens: int
    lengths: Lengths
    kernels: Kernels
    """Only their types and sizes count; none is called."""
    ranks: int = 1
    ranks_per_node: int = 1
    vocabulary_bytes: int = 0
    """What the parsed tokenizer takes on the host."""
    teacher: ModelConfig | None = None

    def __post_init__(self) -> None:
        self.examples = self.lengths.examples(self.batch_tokens)
        self.weight_size = self.kernels.dtype.itemsize
        self.sum_size = self.kernels.sum_dtype.itemsize
        """The bytes of a gradient, a master weight or a moment."""
        piece_tokens = self.train.fixed_piece_tokens if self.train else 0
        self.pieces = piece_count(self.examples * self.lengths.target, self.examples, piece_tokens)
        self.accumulator = np.dtype(np.int64) if self.pieces else self.kernels.sum_dtype
        """The type in which gradients are summed, and travel."""
        self.host_runtime = HOST_RUNTIME + self.vocabulary_bytes
        self._known: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, work_out: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = work_out()
        return self._known[key]

    @cached_property
    def companion(self) -> Workload | None:
        """The forward pass that comes before each step's own: the teacher's, or that of a reference without scores."""
        loss = self.model(Layout()).head.loss
        if not (self.train and loss):
            return None
        scores_reference = loss.needs_reference and (self.train.lora_rank or not loss.stores_reference)
        return (
            replace(self, config=self.teacher or self.config, train=None) if self.teacher or scores_reference else None
        )

    @property
    def has_second_model(self) -> bool:
        """Under LoRA, the reference is the model without its adapters."""
        return bool(self.companion and self.train and (self.teacher or not self.train.lora_rank))

    # The mesh

    def obstacle(self, layout: Layout) -> str | None:
        """Why a layout cannot work, for the model or its teacher."""
        own = obstacle(self.config, layout, self.ranks, len(self.model(Layout()).units))
        return own or (
            self.companion.obstacle(layout_beside(layout, self.companion.config)) if self.companion else None
        )

    def data_ranks(self, layout: Layout) -> int:
        """dp x cp: the ranks that hold the same part of the model."""
        return self.ranks // (layout.tp * layout.pp)

    def replicas(self, layout: Layout) -> int:
        return self.data_ranks(layout) // layout.cp

    def shards(self, layout: Layout) -> int:
        return zero_shards(layout, self.data_ranks(layout))

    def expert_shards(self, layout: Layout) -> int:
        return expert_shards(layout, self.data_ranks(layout))

    def copies(self, layout: Layout, flat: FlatBuffer) -> int:
        """The ranks that hold a buffer, or a shard of it."""
        return self.data_ranks(layout) // (layout.ep if flat.is_spread else 1)

    def zero(self, layout: Layout) -> int:
        """The ZeRO stage that takes effect."""
        return layout.zero if self.shards(layout) > 1 else 0

    # The model

    def model(self, layout: Layout) -> Transformer:
        def build() -> Transformer:
            loss = loss_of(self.config, self.train) if self.train else None
            return Transformer(self.config, 0, layout.tp, layout.tiles, self.train, loss, fullest_experts(layout))

        return self.cached(("model", layout.tp, layout.ep, layout.tiles), build)

    def chunks(self, layout: Layout) -> list[range]:
        """The indices of each pipeline chunk's units."""

        def divide() -> list[range]:
            units = range(len(self.model(layout).units))
            spans = partition(self.config, self.train, layout, self.lengths, self.kernels.on_device)
            return [units[span] for span in spans]

        return self.cached(("chunks", layout.chunks, layout.cuts), divide)

    def cuts(self, layout: Layout) -> tuple[int, ...]:
        return layout.cuts or tuple(chunk.start for chunk in self.chunks(layout)[1:])

    def stages(self, layout: Layout) -> list[Stage]:
        shards = self.shards(layout)

        def divide() -> list[Stage]:
            spans, units = self.chunks(layout), self.model(layout).units
            chunks = [units[span.start : span.stop] for span in spans]
            stages_of = holders(chunks, layout.pp)
            stages = []
            for stage in range(layout.pp):
                # Fusing each stage as a model of its own keeps the time from growing with the square of the stages.
                flats = fuse(chunks[stage :: layout.pp], Layout(), 0, shards, self.expert_shards(layout))
                for flat in flats:
                    flat.stages = stages_of[next(iter(flat.offsets))]
                trained = [flat for flat in flats if self.train and not flat.frozen]
                stages.append(
                    Stage(spans[stage :: layout.pp], flats, trained, {flat: self._moments(flat) for flat in trained})
                )
            return stages

        key = "stages", layout.tp, layout.ep, layout.tiles, layout.pp, layout.chunks, layout.cuts, shards
        return self.cached(key, divide)

    def _moments(self, flat: FlatBuffer) -> int:
        def of_bucket(bucket: Bucket) -> int:
            assert self.train is not None
            return sum(len(group.state) * (span.stop - span.start) for group, span in group_spans(self.train, bucket))

        moments = sum(self.cached(("moments", id(bucket)), partial(of_bucket, bucket)) for bucket in flat.offsets)
        return moments * flat.size // flat.filled  # The padding lies in the last shards, so the first ones are full.

    # The batch

    def replica_examples(self, layout: Layout) -> int:
        """The most that a replica has."""
        if self.pieces:
            return -(-self.examples * self.replica_pieces(layout) // self.pieces)
        return -(-self.examples // self.replicas(layout))

    def replica_pieces(self, layout: Layout) -> int:
        """Under `--bitwise` these are the micro-batches, whatever the layout names. Otherwise there are none."""
        return -(-self.pieces // self.replicas(layout))

    def largest_micro_batch(self, layout: Layout) -> int:
        return -(-self.replica_examples(layout) // layout.micro_batches)

    def fullest_micro_batch(self, layout: Layout) -> int:
        """A bound that holds in every step, in typical examples."""
        return self.lengths.fullest(self.largest_micro_batch(layout))

    def micro_batch_sizes(self, layout: Layout) -> list[int]:
        """The examples in each."""
        examples, count = self.replica_examples(layout), layout.micro_batches
        edges = (round(index * examples / count) for index in range(count + 1))
        return [stop - start for start, stop in itertools.pairwise(edges)]

    def micro_batch(self, layout: Layout, examples: int) -> tuple[PackedBatch, int]:
        def pack() -> tuple[PackedBatch, int]:
            return collated(self.model(layout), typical_batch(examples, self.lengths), self.kernels, layout)

        return self.cached(("micro-batch", layout.cp, layout.sequence_parallel and layout.tp, examples), pack)

    def kind_traces(self, layout: Layout, examples: int) -> list[UnitTrace]:
        """A micro-batch of this many examples, through one unit of each kind."""

        def trace() -> list[UnitTrace]:
            batch, _ = self.micro_batch(layout, examples)
            return dry_run(self.model(layout), batch, self.kernels, layout, self.train)

        return self.cached(("traces", seen_by_units(layout), examples), trace)

    def traces(self, layout: Layout, examples: int) -> list[UnitTrace]:
        """The same, for every unit."""
        of_kinds = self.kind_traces(layout, examples)
        return [of_kinds[index] for index in self.model(layout).kinds[1]]

    @cached_property
    def _flops_a_row(self) -> np.ndarray:
        return model_flops(self.config, self.train, self.lengths).sum(axis=0)

    def model_flops(self, rows: BatchSize) -> float:
        """For MFU: what training on these rows needs."""
        return float(self._flops_a_row @ rows)

    def step_flops(self) -> float:
        return self.model_flops(self.lengths.rows(self.examples))
