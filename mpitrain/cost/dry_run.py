"""Runs the real units on meta arrays, to learn what they allocate, call and exchange.

So the models of memory, time and traffic follow the units wherever they go, and hold no formula for a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mpitrain.batch import Batch, Lengths
from mpitrain.config import Layout, TrainConfig
from mpitrain.cost.tracing import PassTrace, TracingBuffers, TracingGroup, TracingKernels, bytes_of, meta_array
from mpitrain.kernels import Array, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, PackedBatch, Unit, Workspace
from mpitrain.model.head import Head
from mpitrain.model.parameters import Shard
from mpitrain.model.workspace import StepContext
from mpitrain.parallel import passes
from mpitrain.parallel.collator import Collator
from mpitrain.parallel.hooks import MeshHooks
from mpitrain.parallel.schedules import last_kind

PASSES = ("forward", "backward", "weights")
"""The kinds of a schedule's actions."""


class UnitTrace(NamedTuple):
    unit: Unit
    """The one that ran. It stands for all of its kind."""
    input_bytes: int
    forward: PassTrace
    backward: PassTrace
    weights: PassTrace
    """The weight gradients that the schedule defers, if any."""

    @property
    def model_flops(self) -> float:
        """One of the five matmuls in attention's backward pass repeats the forward scores, and so does not count."""
        calls = self.forward.calls + self.backward.calls + self.weights.calls
        return sum(call.flops * 4 / 5 if call.kernel == "attend_backward" else call.flops for call in calls)


class NoTables:
    """Position tables take no part in any cost."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


class IndexArena(Arena):
    """Keeps the values of indices, which decide the cost of attention."""

    def put(self, values: np.ndarray, dtype: Any = np.int32) -> Array:
        self.take(*values.shape, dtype=dtype)
        return values.astype(dtype)


def typical_batch(examples: int, lengths: Lengths) -> Batch:
    source_offsets, target_offsets = np.rint(np.outer(lengths[:2], np.arange(examples + 1))).astype(np.int64)
    targets = np.zeros(target_offsets[-1], np.int32)
    return Batch(np.zeros(source_offsets[-1], np.int32), source_offsets, targets, targets, target_offsets)


def collated(kernels: Kernels, layout: Layout, batch: Batch) -> tuple[PackedBatch, int]:
    """As the first rank of its groups packs it; and the bytes that it takes."""
    tracing: Any = TracingKernels(kernels)
    arena = IndexArena(tracing)
    sequence = Shard(0, layout.tp) if layout.sequence_parallel else Shard()
    packed = Collator(arena, context=Shard(0, layout.cp), sequence=sequence).collate(batch)
    return packed, arena.used


def dry_run(
    units: Sequence[Unit], batch: PackedBatch, kernels: Kernels, layout: Layout, train: TrainConfig | None
) -> list[UnitTrace]:
    """One micro-batch through these units. Without `train` it is scored, and there is no backward pass."""
    tracing: Any = TracingKernels(kernels)
    tensor: Any = TracingGroup(tracing, "tensor", layout.tp)
    context: Any = TracingGroup(tracing, "context", layout.cp)
    tables: Any = NoTables()
    work = Workspace(
        kernels=tracing,
        buffers=TracingBuffers(tracing),
        hooks=MeshHooks(tensor, context),
        tables=tables,
        batch=batch,
        keep=Arena(tracing),
        scratch=Arena(tracing),
        training=StepContext(train, meta_array(1, np.uint64), meta_array(1, kernels.sum_dtype)) if train else None,
        dry_run=True,
    )

    @contextmanager
    def recording(trace: PassTrace) -> Iterator[None]:
        tracing.trace = trace
        work.keep.used = work.scratch.used = 0
        yield
        trace.kept_bytes = work.keep.used
        trace.scratch_bytes = work.scratch.used

    traces, saved = [], {}
    activations = Activations()
    for unit in units:
        traces.append(UnitTrace(unit, bytes_of(*activations), PassTrace(), PassTrace(), PassTrace()))
        with recording(traces[-1].forward):
            activations, saved[unit] = passes.forward(unit, work, activations, layout.recompute and bool(train))
            if isinstance(unit, Head) and not train:
                unit.score(work, activations.hidden)
    gradient = Activations()
    for trace in reversed(traces) if train else ():
        work.deferred = [] if last_kind(layout) == "weights" else None
        with recording(trace.backward):
            gradient = passes.backward(trace.unit, work, gradient, saved[trace.unit], layout.recompute)
        with recording(trace.weights):
            for accumulate in work.deferred or ():
                accumulate()
    return traces
