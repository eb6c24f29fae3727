"""Replays a unit's pass as CUDA graphs, when its shapes and addresses repeat."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpitrain.batch import Batch
from mpitrain.comm import Communicator
from mpitrain.kernels import Array, Kernels
from mpitrain.model import Workspace

T = TypeVar("T")

SAMPLED_MICRO_BATCHES = 32
DEVIATIONS = 5
MOST_FILLER = 0.1
"""As a share of the median micro-batch. Where sizes vary more, more graphs cost less than more filler."""
FILLER_SEGMENTS = 16


class LeastShape(NamedTuple):
    """What smaller micro-batches are filled up to, so that nearly all of a run's have one shape and share graphs."""

    source_rows: int = 0
    target_rows: int = 0
    segments: int = 0
    longest: int = 0
    """A bound on a sequence's length. A generous one costs only a longer table of positions."""


def least_shape(sample: Sequence[Batch]) -> LeastShape:
    """A shape decides the order of sums, so `sample` must be the same after a resume: the run's first micro-batches."""

    def usual_most(counts: list[int], most_filler: float) -> int:
        # Quantiles, since an epoch's last batch may be far smaller than the rest.
        median, one_deviation_up = np.quantile(counts, [0.5, 0.84])
        return int(median + min(DEVIATIONS * (one_deviation_up - median), most_filler * median))

    all_offsets = [offsets for batch in sample for offsets in (batch.source_offsets, batch.target_offsets)]
    return LeastShape(
        source_rows=usual_most([len(batch.source) for batch in sample], MOST_FILLER),
        target_rows=usual_most([len(batch.inputs) for batch in sample], MOST_FILLER),
        segments=usual_most([len(batch) * batch.group for batch in sample], most_filler=1) + FILLER_SEGMENTS,
        longest=4 * max(int(np.diff(offsets).max(initial=0)) for offsets in all_offsets),
    )


def fingerprint(packed: Any) -> Hashable:
    """Every shape and number of a packed batch, which is all that the kernels' launches can depend on."""
    if dataclasses.is_dataclass(packed):
        return tuple(fingerprint(getattr(packed, field.name)) for field in dataclasses.fields(packed) if field.compare)
    if isinstance(packed, slice):
        return packed.start, packed.stop
    return getattr(packed, "shape", None) or packed


def replay_pass(name: Hashable, work: Workspace, function: Callable[[], T]) -> T:
    """`name` must tell the pass, the shapes of its batch, and where its weights and gradients lie."""

    def run() -> tuple[T, int]:
        return function(), work.keep.used

    # A replay runs no Python, so it is told how much of the arena the pass took.
    key = name, work.keep.graph_key(), work.scratch.graph_key()
    result, work.keep.used = work.kernels.replay(key, run)
    return result


class BetweenGraphs:
    """A group for the collectives inside a unit. No graph holds one: each ends a graph, and the next starts after it.

    So tensor and context parallelism replay graphs with every transport, even one that passes through the host.
    """

    def __init__(self, group: Communicator, kernels: Kernels) -> None:
        self.group = group
        self.kernels = kernels
        self.rank = group.rank
        self.size = group.size

    def all_reduce(self, x: Array) -> None:
        self.kernels.between_graphs(lambda: self.group.all_reduce(x))

    def all_gather(self, out: Array, x: Array, counts: Sequence[int] | None = None) -> None:
        self.kernels.between_graphs(lambda: self.group.all_gather(out, x, counts=counts))

    def all_to_all(self, out: Array, x: Array, send_counts: Sequence[int], receive_counts: Sequence[int]) -> None:
        self.kernels.between_graphs(lambda: self.group.all_to_all(out, x, send_counts, receive_counts))

    def reduce_scatter(self, out: Array, x: Array, counts: Sequence[int] | None = None) -> None:
        self.kernels.between_graphs(lambda: self.group.reduce_scatter(out, x, counts=counts))
