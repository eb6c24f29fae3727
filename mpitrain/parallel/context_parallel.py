"""Context parallelism: ranks split each sequence, and all-gather its keys and values for attention.

For a recurrent layer they trade rows for heads instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from mpitrain.batch import offsets_of, ranges
from mpitrain.kernels import Accum, Float, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Hooks, Sequences
from mpitrain.model.parameters import Shard
from mpitrain.parallel.rows import Group, all_gather_rows, reduce_scatter_rows


class ContextSplit(NamedTuple):
    """How the encoder's or the decoder's rows lie over the context ranks."""

    offsets: np.ndarray
    """Where each whole sequence starts."""
    own_rows: np.ndarray
    """The rows of those sequences that this rank holds."""
    positions: np.ndarray
    """The position of each own row in its sequence, then zeros for the filler."""
    capacities: list[int]
    """Each rank's rows, with the filler that a device adds."""
    key_rows: np.ndarray | None
    """Where each row lies once all ranks' rows are gathered."""
    has_twins: bool

    @property
    def keys(self) -> int:
        """With the filler."""
        return sum(self.capacities) if self.key_rows is None else len(self.key_rows)

    def own(self, values: np.ndarray, filler: int = 0) -> np.ndarray:
        """This rank's part of an array with a value for each row."""
        padding = np.full(len(self.positions) - len(self.own_rows), filler)
        return np.concatenate([values[self.own_rows], padding])


def split_sequences(
    offsets: np.ndarray, context: Shard, kernels: Kernels, least_rows: int = 0, twins: np.ndarray | None = None
) -> ContextSplit:
    """A sequence has 2 n chunks. Rank i takes the i-th from each end, so that causal attention costs all alike.

    No rank takes a row that has another for its twin (`twins.py`).
    """
    rank, ranks = context
    lengths = np.diff(offsets)
    positions = ranges(np.zeros_like(lengths), lengths)
    chunk = positions * 2 * ranks // np.repeat(lengths, lengths)
    owner = np.minimum(chunk, 2 * ranks - 1 - chunk)
    if twins is not None:
        owner[twins != np.arange(len(twins))] = ranks
    counts = np.bincount(owner, minlength=ranks)[:ranks]
    capacities = [kernels.capacity(max(int(count), least_rows // ranks)) for count in counts]
    key_rows = None
    if ranks > 1 or twins is not None:
        starts = offsets_of(capacities)[:-1]
        real = np.empty_like(owner)
        real[np.argsort(owner, kind="stable")[: counts.sum()]] = ranges(starts, counts)
        if twins is None:
            key_rows = np.concatenate([real, ranges(starts + counts, capacities - counts)])
        else:
            key_rows = np.pad(real[twins], (0, kernels.capacity(len(twins)) - len(twins)))
    own_rows = np.flatnonzero(owner == rank)
    own_positions = np.pad(positions[own_rows], (0, capacities[rank] - len(own_rows)))
    return ContextSplit(offsets, own_rows, own_positions, capacities, key_rows, twins is not None)


def blocks_by_rank(
    x: Annotated[Float, "rows width"], by_rank: Annotated[Float, "ranks rows width/ranks"], widths: Sequence[int]
) -> Iterator[tuple[Float, Float]]:
    """Each block of columns as it lies in the two, both times as [ranks, rows, its width / ranks]."""
    ranks = len(by_rank)
    for start, stop in itertools.pairwise(itertools.accumulate(widths, initial=0)):
        block = x[:, start:stop].reshape(len(x), ranks, (stop - start) // ranks)
        yield block.transpose(1, 0, 2), by_rank[:, :, start // ranks : stop // ranks]


class ContextParallelHooks(Hooks):
    context: Group

    def context_shard(self, sequences: Sequences) -> Shard:
        return Shard(self.context.rank, self.context.size) if sequences.context_rows else Shard()

    def all_gather_over_context_ranks(self, x: Accum, sequences: Sequences, arena: Arena) -> Accum:
        if not sequences.context_rows:
            return x
        return all_gather_rows(self.context, x, sequences.context_rows, arena, arena.kernels.sum_dtype)

    def all_gather_keys_values(
        self, keys_values: Annotated[Float, "rows/cp 2*keys/tp"], sequences: Sequences, arena: Arena
    ) -> Annotated[Float, "rows 2*keys/tp"]:
        if not sequences.context_rows:
            return keys_values
        return all_gather_rows(self.context, keys_values, sequences.context_rows, arena)

    def reduce_scatter_keys_values(
        self, gradient: Annotated[Float, "rows 2*keys/tp"], sequences: Sequences, arena: Arena
    ) -> Annotated[Float, "rows/cp 2*keys/tp"]:
        if not sequences.context_rows:
            return gradient
        return reduce_scatter_rows(self.context, gradient, sequences.context_rows, arena)

    def rows_to_heads(
        self, x: Float, widths: Sequence[int], sequences: Sequences, arena: Arena, scratch: Arena
    ) -> Float:
        if not sequences.context_rows:
            return x
        ranks = self.context.size
        width = sum(widths) // ranks
        sent = scratch.take(ranks, len(x), width)
        for block, parts in blocks_by_rank(x, sent, widths):
            arena.kernels.copy(parts, block)
        out = arena.take(sum(sequences.context_rows), width)
        self.context.all_to_all(out, sent, [len(x) * width] * ranks, [rows * width for rows in sequences.context_rows])
        return out

    def heads_to_rows(
        self, x: Float, widths: Sequence[int], sequences: Sequences, arena: Arena, scratch: Arena
    ) -> Float:
        if not sequences.context_rows:
            return x
        ranks, own, width = self.context.size, len(sequences), x.shape[1]
        received = scratch.take(ranks, own, width)
        self.context.all_to_all(received, x, [rows * width for rows in sequences.context_rows], [own * width] * ranks)
        out = arena.take(own, sum(widths))
        for block, parts in blocks_by_rank(out, received, widths):
            arena.kernels.copy(block, parts)
        return out
