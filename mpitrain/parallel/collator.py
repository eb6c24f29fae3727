"""Turns a micro-batch into the packed rows that one rank's units compute on."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mpitrain.batch import Batch
from mpitrain.kernels import NO_LABEL, Array, Segments
from mpitrain.kernels.arena import Arena
from mpitrain.model import PackedBatch, Sequences
from mpitrain.model.packed_batch import HostBatch
from mpitrain.model.parameters import Shard, cut
from mpitrain.parallel.context_parallel import ContextSplit, split_sequences
from mpitrain.parallel.cuda_graphs import LeastShape
from mpitrain.parallel.twins import twins_of

T = TypeVar("T")
NO_FILLER = LeastShape()


class HostArena(Arena):
    """Gives ordinary host arrays, so that a batch can be packed while the one before it is in use."""

    def take(self, *shape: int, dtype: Any = None) -> Array:
        return np.empty(shape, dtype)

    def put(self, values: np.ndarray, dtype: Any = np.int32) -> Array:
        return values.astype(dtype)


def uploaded(packed: T, arena: Arena) -> T:
    """A packed batch, or a part of one, with its arrays on the device."""
    changes = {}
    for name, value in vars(packed).items():
        if isinstance(value, np.ndarray):
            changes[name] = arena.put(value, value.dtype)
        elif dataclasses.is_dataclass(value):
            changes[name] = uploaded(value, arena)
    return dataclasses.replace(packed, **changes)  # type: ignore[type-var]


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def segments(
    arena: Arena, table: np.ndarray, positions: np.ndarray, key_rows: np.ndarray | None, least: LeastShape = NO_FILLER
) -> Segments:
    """Bounds and, on a device, the table's length are rounded up, which leaves few shapes to record as graphs."""
    _, most_queries, _, most_keys = table.max(axis=0, initial=0).tolist()
    if arena.kernels.on_device:
        table = np.pad(table, ((0, power_of_two(max(len(table), least.segments)) - len(table)), (0, 0)))
    return Segments(
        table=arena.put(table),
        positions=arena.put(positions),
        most_queries=power_of_two(max(most_queries, least.longest)),
        most_keys=power_of_two(max(most_keys, least.longest)),
        key_rows=None if key_rows is None else arena.put(key_rows),
    )


def filler_runs(start: int, stop: int, longest: int) -> np.ndarray:
    """(first, count) of runs that cover the filler rows without being longer than a real sequence."""
    firsts = np.arange(start, stop, max(longest, 1))
    return np.stack([firsts, np.diff(firsts, append=stop)], axis=1)


@dataclass(frozen=True)
class Collator:
    arena: Arena
    context: Shard
    sequence: Shard
    """The tensor group under sequence parallelism; else a group of one."""
    metrics: int = 1
    least: LeastShape = NO_FILLER
    finds_twins: bool = False

    def collate(self, batch: Batch) -> PackedBatch:
        kernels = self.arena.kernels
        source_twins, target_twins = twins_of(batch) if self.finds_twins else (None, None)
        source = split_sequences(batch.source_offsets, self.context, kernels, self.least.source_rows, source_twins)
        target = split_sequences(batch.target_offsets, self.context, kernels, self.least.target_rows, target_twins)
        rows = slice(len(batch.labels))
        return PackedBatch(
            encoder=self._sequences(batch.source, source, batch.source_indices()),
            decoder=self._sequences(batch.inputs, target, batch.target_indices()),
            cross=self._segments(queries=target, keys=source),
            labels=self.arena.put(target.own(batch.labels, filler=NO_LABEL)),
            metrics=self.arena.take(len(target.positions), self.metrics, dtype=kernels.sum_dtype),
            host=HostBatch(batch, target.own_rows, rows if target.key_rows is None else target.key_rows[rows], {}),
        )

    def _sequences(self, tokens: np.ndarray, split: ContextSplit, token_indices: np.ndarray) -> Sequences:
        parts = self.sequence.parts
        shards = [cut(len(split.positions), part, parts) for part in range(parts)]
        return Sequences(
            tokens=self.arena.put(split.own(tokens)),
            token_indices=self.arena.put(split.own(token_indices)),
            segments=self._segments(queries=split, keys=split),
            own=shards[self.sequence.part],
            tensor_rows=tuple(shard.stop - shard.start for shard in shards) if parts > 1 else (),
            context_rows=tuple(split.capacities) if self.context.parts > 1 else (),
            has_twins=split.has_twins,
        )

    def _segments(self, queries: ContextSplit, keys: ContextSplit) -> Segments:
        starts = np.searchsorted(queries.own_rows, queries.offsets)
        table = np.stack([starts[:-1], np.diff(starts), keys.offsets[:-1], np.diff(keys.offsets)], axis=1)
        _, most_queries, _, most_keys = table.max(axis=0, initial=0)
        idle_queries = filler_runs(len(queries.own_rows), len(queries.positions), most_queries)
        idle_keys = filler_runs(keys.offsets[-1], keys.keys, most_keys)
        table = np.vstack([table, np.pad(idle_queries, ((0, 0), (0, 2))), np.pad(idle_keys, ((0, 0), (2, 0)))])
        return segments(self.arena, table, queries.positions, keys.key_rows, self.least)
