"""Runs the real units without computing, to learn what they allocate, call and exchange.

Arrays here have shapes and slices but no memory; kernels, groups and the store only take notes. So the
models of memory and time follow the units wherever they go, and hold no formula for a layer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from mpitrain.batch import Batch
from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.kernels import Array, Attention, Kernels, Segments
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, Bucket, PackedBatch, Transformer, Unit, Workspace
from mpitrain.model.parameters import Shard, Views
from mpitrain.model.workspace import StepContext
from mpitrain.parallel import passes
from mpitrain.parallel.collator import Collator
from mpitrain.parallel.partition import Lengths
from mpitrain.parallel.schedules import last_kind
from mpitrain.parallel.tensor_parallel import MeshHooks

Kind = tuple[type[Unit], str]
"""Units of one class in one stack have the same shapes."""


def kind_of(unit: Unit) -> Kind:
    return type(unit), unit.stack


class KernelCall(NamedTuple):
    kernel: str
    flops: float
    size: float
    """Bytes of its operands."""


class Collective(NamedTuple):
    axis: str
    collective: str
    size: int
    """Bytes of the whole buffer."""


class Use(NamedTuple):
    """A unit takes a bucket from the store, or gives it back."""

    of: Literal["weights", "gradients"]
    bucket: Bucket
    begins: bool


@dataclass
class PassTrace:
    calls: list[KernelCall] = field(default_factory=list)
    exchanges: list[Collective] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    kept: int = 0
    """Bytes that last until the micro-batch leaves the chunk."""
    scratch: int = 0


class UnitTrace(NamedTuple):
    unit: Unit
    entering: int
    """Bytes of the carry that enters it."""
    forward: PassTrace
    backward: PassTrace
    weights: PassTrace
    """What the schedule defers, if anything."""


class MetaArray(np.ndarray):
    """Its elements have no bytes; the type remembers how many they stand for."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def itemsize(dtype: np.dtype) -> int:
    return (dtype[0].base if dtype.names else dtype).itemsize


def meta_array(count: int, dtype: Any) -> Array:
    return np.empty(count, [("of", f"u{itemsize(np.dtype(dtype))}", (0,))]).view(MetaArray)


def size_of(*values: Any) -> int:
    return sum(value.size * itemsize(value.dtype) for value in values if getattr(value, "ndim", 0))


def attended_pairs(segments: Segments, attention: Attention, download: Callable[[Array], np.ndarray]) -> float:
    if attention.causal:
        return float(download(segments.positions).sum(dtype=np.int64) + len(segments.positions))
    table = download(segments.table).astype(np.int64)
    return float(table[:, 1] @ table[:, 3])


def call_of(
    kernel: str, arguments: tuple[Any, ...], download: Callable[[Array], np.ndarray] = np.asarray
) -> KernelCall:
    """The work in a kernel's call, on real arrays or phantoms."""
    flops, size = 0.0, size_of(*arguments)
    if kernel == "matmul":
        flops = 2.0 * arguments[0].size * arguments[1].shape[1]
    elif kernel in ("attend", "attend_backward"):
        products = 2 if kernel == "attend" else 5
        flops = 2.0 * products * arguments[0].shape[1] * attended_pairs(arguments[-2], arguments[-1], download)
    elif kernel in ("embed", "embed_backward"):  # the table's other rows are not touched
        size = 2 * size_of(arguments[kernel == "embed_backward"])
    return KernelCall(kernel, flops, size)


class TracingKernels:
    """Stands in for the kernels, the store and the tables. Of `kernels` it takes only types and sizes."""

    empty = staticmethod(meta_array)

    def __init__(self, kernels: Kernels) -> None:
        self.dtype, self.sum_dtype, self.on_device = kernels.dtype, kernels.sum_dtype, kernels.on_device
        self.head_elements, self.capacity = kernels.head_elements, kernels.capacity
        self.current = PassTrace()
        self.lent: dict[tuple[str, Bucket], Views] = {}

    def __getattr__(self, kernel: str) -> Callable[..., None]:
        return lambda *arguments, **_: self.current.calls.append(call_of(kernel, arguments))

    def weights(self, bucket: Bucket) -> Any:
        return self._lend("weights", bucket, self.dtype)

    def gradients(self, bucket: Bucket) -> Any:
        return self._lend("gradients", bucket, self.sum_dtype)

    @contextmanager
    def _lend(self, of: Literal["weights", "gradients"], bucket: Bucket, dtype: np.dtype) -> Iterator[Views]:
        if (of, bucket) in self.lent:
            yield self.lent[of, bucket]
            return
        self.lent[of, bucket] = bucket.views(meta_array(bucket.size, dtype))
        self.current.uses.append(Use(of, bucket, True))
        yield self.lent[of, bucket]
        self.current.uses.append(Use(of, bucket, False))
        del self.lent[of, bucket]


class NoTables:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


@dataclass
class TracingGroup:
    notes: TracingKernels
    axis: str
    size: int
    rank: int = 0

    def __getattr__(self, collective: str) -> Callable[..., TracingGroup]:
        def note(*arrays: Array, **_: Any) -> TracingGroup:
            self.notes.current.exchanges.append(Collective(self.axis, collective, max(map(size_of, arrays))))
            return self

        return note

    def wait(self) -> None:
        """A collective returns the group as its handle."""


class IndexArena(Arena):
    """Keeps the values of indices, which decide the cost of attention."""

    def put(self, values: np.ndarray, dtype: Any = np.int32) -> Array:
        self.take(*values.shape, dtype=dtype)
        return values.astype(dtype)


def typical_examples(count: int, lengths: Lengths) -> Batch:
    source, target = (np.rint(np.arange(count + 1) * length).astype(np.int64) for length in lengths)
    tokens = np.zeros(max(source[-1], target[-1]), np.int32)
    return Batch(tokens[: source[-1]], source, tokens[: target[-1]], tokens[: target[-1]], target)


def typical_rows(kernels: Kernels, cp: int, sequence: int, count: int, lengths: Lengths) -> tuple[PackedBatch, int]:
    """A micro-batch of `count` examples, as the first rank of its groups packs it; and the bytes that takes."""
    arena = IndexArena(cast(Kernels, TracingKernels(kernels)))
    rows = Collator(arena, Shard(0, cp), Shard(0, sequence)).pack(typical_examples(count, lengths), 0, count)
    return rows, arena.used


def miniature(config: ModelConfig, tp: int, tiles: int) -> Transformer:
    """The model with one unit of each kind."""
    layers = {"encoder_layers": min(config.encoder_layers, 1), "decoder_layers": 1}
    return Transformer(dataclasses.replace(config, **layers), 0, tp, tiles)  # type: ignore[arg-type]


def dry_run(
    model: Transformer, rows: PackedBatch, kernels: Kernels, layout: Layout, train: TrainConfig | None
) -> dict[Kind, UnitTrace]:
    """One micro-batch through every unit. Without `train` it is scored, and there is no backward pass."""
    notes: Any = TracingKernels(kernels)
    groups: Any = TracingGroup(notes, "tensor", layout.tp), TracingGroup(notes, "context", layout.cp)
    training = StepContext(train, meta_array(1, np.uint64), meta_array(1, kernels.sum_dtype)) if train else None
    tables: Any = NoTables()
    work = Workspace(notes, notes, MeshHooks(*groups), tables, rows, Arena(notes), Arena(notes), training)

    @contextmanager
    def noting(one: PassTrace) -> Iterator[None]:
        notes.current, work.keep.used, work.scratch.used = one, 0, 0
        yield
        one.kept, one.scratch = work.keep.used, work.scratch.used

    result, saved, activations = {}, {}, Activations()
    for unit in model.units:
        result[kind_of(unit)] = rehearsed = UnitTrace(
            unit, size_of(*activations), PassTrace(), PassTrace(), PassTrace()
        )
        with noting(rehearsed.forward):
            activations, saved[unit] = passes.forward(unit, work, activations, layout.recompute)
            if unit is model.head and not train:
                model.head.score(work, activations.hidden)
    gradient = Activations()
    for unit in model.units[::-1] if train else []:
        work.deferred = [] if last_kind(layout) == "weights" else None
        with noting(result[kind_of(unit)].backward):
            gradient = passes.backward(unit, work, gradient, saved[unit], layout.recompute)
        if work.deferred and unit.bucket:
            with noting(result[kind_of(unit)].weights), notes.gradients(unit.bucket):
                for accumulate in work.deferred:
                    accumulate()
    return result
