"""Cuts a step's batch into what one rank computes: first by examples, then within each sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpitrain.batch import Batch, offsets_of, ranges
from mpitrain.kernels import NO_LABEL, Segments
from mpitrain.kernels.arena import Arena
from mpitrain.model import PackedBatch, Sequences
from mpitrain.model.parameters import Shard, cut


def shard_edges(examples: Batch, shares: int) -> np.ndarray:
    """The example at which each share starts, for near-equal numbers of rows. Shares may be empty."""
    rows = examples.source_offsets + examples.target_offsets
    middles = (rows[:-1] + rows[1:]) / 2
    return np.searchsorted(middles, np.linspace(0, rows[-1], shares + 1))


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def segments(arena: Arena, table: np.ndarray, positions: np.ndarray, key_rows: np.ndarray | None) -> Segments:
    most_queries, most_keys = (power_of_two(int(table[:, column].max(initial=0))) for column in (1, 3))
    if arena.kernels.on_device:  # fewer shapes to record
        table = np.pad(table, ((0, power_of_two(len(table)) - len(table)), (0, 0)))
    indirect = None if key_rows is None else arena.put(key_rows)
    return Segments(arena.put(table), arena.put(positions), most_queries, most_keys, indirect)


def filler_runs(start: int, stop: int, longest: int) -> np.ndarray:
    """(first, count) of runs that cover the filler rows without being longer than a real sequence."""
    firsts = np.arange(start, stop, max(longest, 1))
    return np.stack([firsts, np.diff(firsts, append=stop)], axis=1)


class ContextSplit(NamedTuple):
    """How one side's rows lie over the context ranks."""

    offsets: np.ndarray
    """Of the whole sequences."""
    mine: np.ndarray
    """Which of their rows this rank holds."""
    positions: np.ndarray
    capacities: list[int]
    key_rows: np.ndarray | None

    def padded(self, values: np.ndarray, filler: int = 0) -> np.ndarray:
        return np.concatenate([values[self.mine], np.full(len(self.positions) - len(self.mine), filler)])


@dataclass(frozen=True)
class Collator:
    arena: Arena
    context: Shard
    sequence: Shard
    """The tensor group under sequence parallelism; else a group of one."""

    def spread(self, offsets: np.ndarray) -> ContextSplit:
        """Of 2 n chunks of a sequence, rank i takes the i-th from each end: causal attention costs all alike."""
        lengths, (rank, ranks) = np.diff(offsets), self.context
        positions = ranges(np.zeros_like(lengths), lengths)
        chunk = positions * 2 * ranks // np.repeat(lengths, lengths)
        owner = np.minimum(chunk, 2 * ranks - 1 - chunk)
        counts = np.bincount(owner, minlength=ranks)
        capacities = [self.arena.kernels.capacity(int(count)) for count in counts]
        key_rows = None
        if ranks > 1:
            starts = offsets_of(capacities)[:-1]
            real = np.empty_like(owner)
            real[np.argsort(owner, kind="stable")] = ranges(starts, counts)
            key_rows = np.concatenate([real, ranges(starts + counts, capacities - counts)])
        mine = np.flatnonzero(owner == rank)
        return ContextSplit(
            offsets, mine, np.pad(positions[mine], (0, capacities[rank] - len(mine))), capacities, key_rows
        )

    def segments(self, queries: ContextSplit, keys: ContextSplit) -> Segments:
        starts = np.searchsorted(queries.mine, queries.offsets)
        table = np.stack([starts[:-1], np.diff(starts), keys.offsets[:-1], np.diff(keys.offsets)], axis=1)
        longest = table.max(axis=0, initial=0)
        idle_queries = filler_runs(len(queries.mine), len(queries.positions), longest[1])
        idle_keys = filler_runs(keys.offsets[-1], sum(keys.capacities), longest[3])
        table = np.vstack([table, np.pad(idle_queries, ((0, 0), (0, 2))), np.pad(idle_keys, ((0, 0), (2, 0)))])
        return segments(self.arena, table, queries.positions, keys.key_rows)

    def side(self, tokens: np.ndarray, spread: ContextSplit, first_place: int) -> Sequences:
        count, parts = len(spread.positions), self.sequence.parts
        shards = [cut(count, part, parts) for part in range(parts)]
        return Sequences(
            tokens=self.arena.put(spread.padded(tokens)),
            token_indices=self.arena.put(spread.padded(first_place + np.arange(len(tokens)))),
            segments=self.segments(spread, spread),
            own=shards[self.sequence.part],
            tensor_rows=tuple(shard.stop - shard.start for shard in shards) if parts > 1 else (),
            context_rows=tuple(spread.capacities) if self.context.parts > 1 else (),
        )

    def pack(self, batch: Batch, start: int, stop: int) -> PackedBatch:
        examples = batch.cut(start, stop)
        source, target = self.spread(examples.source_offsets), self.spread(examples.target_offsets)
        return PackedBatch(
            encoder=self.side(examples.source, source, batch.source_offsets[start]),
            decoder=self.side(examples.inputs, target, batch.target_offsets[start]),
            cross=self.segments(target, source),
            labels=self.arena.put(target.padded(examples.labels, NO_LABEL)),
            losses=self.arena.take(len(target.positions), 2, dtype=self.arena.kernels.sum_dtype),
        )
