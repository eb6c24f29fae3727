"""Runs the real units on meta arrays, to learn what they allocate, call and exchange.

So the models of memory, time and traffic follow the units wherever they go, and hold no formula for a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import numpy as np

from mpitrain.batch import Batch, BatchSize, Lengths
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.kernels import NO_LABEL, Array, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.kernels.work import bytes_of
from mpitrain.losses import loss_of
from mpitrain.model import Activations, PackedBatch, Transformer, Unit, Workspace
from mpitrain.model.parameters import Shard
from mpitrain.model.workspace import StepContext
from mpitrain.parallel import passes
from mpitrain.parallel.collator import Collator
from mpitrain.parallel.hooks import MeshHooks
from mpitrain.parallel.schedules import last_kind
from mpitrain.parallel.tracing import PassTrace, TracingBuffers, TracingGroup, TracingKernels, meta_array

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
    examples_before = np.arange(examples * lengths.group + 1) / lengths.group
    source_offsets, target_offsets = np.rint(np.outer(lengths[:2], examples_before)).astype(np.int64)
    inputs, labels = np.zeros((2, target_offsets[-1]), np.int32)
    labels[: round((1 - lengths.loss_share) * len(labels))] = NO_LABEL
    source = np.zeros(source_offsets[-1], np.int32)
    return Batch(source, source_offsets, inputs, labels, target_offsets, group=lengths.group)


def fullest_experts(layout: Layout) -> Shard:
    """The last rank of an expert group holds as many experts as any."""
    return Shard(layout.ep - 1, layout.ep)


def collated(model: Transformer, batch: Batch, kernels: Kernels | None, layout: Layout) -> tuple[PackedBatch, int]:
    """As the first rank of its groups packs it for the model's loss; and the bytes that it takes."""
    tracing: Any = TracingKernels(kernels)
    arena = IndexArena(tracing)
    sequence = Shard(0, layout.tp) if layout.sequence_parallel else Shard()
    loss = model.head.loss
    collator = Collator(arena, Shard(0, layout.cp), sequence, metrics=len(loss.metrics) if loss else 1)
    return collator.collate(loss.expand(batch) if loss else batch), arena.used


def dry_run(
    model: Transformer, batch: PackedBatch, kernels: Kernels | None, layout: Layout, train: TrainConfig | None
) -> list[UnitTrace]:
    """One micro-batch through one unit of each kind. Without `train` it is scored, and there is no backward pass."""
    tracing: Any = TracingKernels(kernels)
    tensor: Any = TracingGroup(tracing, "tensor", layout.tp)
    context: Any = TracingGroup(tracing, "context", layout.cp)
    expert: Any = TracingGroup(tracing, "expert", layout.ep, fullest_experts(layout).part)
    tables: Any = NoTables()
    work = Workspace(
        kernels=tracing,
        buffers=TracingBuffers(tracing, exact=bool(train and train.bitwise)),
        hooks=MeshHooks(tensor, context, expert),
        tables=tables,
        batch=batch,
        keep=Arena(tracing),
        scratch=Arena(tracing),
        training=StepContext(train, meta_array(1, np.uint64), meta_array(1, tracing.sum_dtype)) if train else None,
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
    for unit in model.kinds[0]:
        traces.append(UnitTrace(unit, bytes_of(*activations), PassTrace(), PassTrace(), PassTrace()))
        with recording(traces[-1].forward):
            activations, saved[unit] = passes.forward(unit, work, activations, layout.recompute and bool(train))
            if unit is model.head and not train:
                model.head.score(work, activations.hidden)
    gradient = Activations()
    for trace in reversed(traces) if train else ():
        work.deferred = [] if last_kind(layout) == "weights" else None
        with recording(trace.backward):
            gradient = passes.backward(trace.unit, work, gradient, saved[trace.unit], layout.recompute)
        with recording(trace.weights):
            passes.weight_gradients(trace.unit, work, work.deferred or ())
    return traces


def model_flops(config: ModelConfig, train: TrainConfig | None, lengths: Lengths) -> Annotated[np.ndarray, "units 3"]:
    """What each unit needs for a row of each kind in `BatchSize`, with nothing computed twice, as in the PaLM paper."""
    model = Transformer(config, train=train, loss=loss_of(config, train) if train else None)
    source = round(lengths.source * lengths.spread)
    target = max(round(lengths.target * lengths.spread), 1)
    batch, _ = collated(model, typical_batch(1, Lengths(source, target, group=lengths.group)), None, Layout())
    of_kinds = []
    for trace in dry_run(model, batch, None, Layout(), train):
        flops = sum(call.model_flops for call in trace.forward.calls + trace.backward.calls)
        if trace.unit is model.head:
            of_kinds.append(BatchSize(0, 0, flops / target))
        elif trace.unit.stack == "decoder":
            of_kinds.append(BatchSize(0, flops / target, 0))
        else:
            of_kinds.append(BatchSize(flops / max(source, 1), 0, 0))
    return np.array(of_kinds)[model.kinds[1]]
