"""Replays a unit's pass as CUDA graphs, when its shapes and addresses repeat."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from mpitrain.comm import Communicator
from mpitrain.kernels import Array, Kernels
from mpitrain.model import Workspace

T = TypeVar("T")


def fingerprint(packed: Any) -> Hashable:
    """Every shape and number of a packed batch, which is all that the kernels' launches can depend on."""
    if dataclasses.is_dataclass(packed):
        return tuple(map(fingerprint, vars(packed).values()))
    if isinstance(packed, slice):
        return packed.start, packed.stop
    return getattr(packed, "shape", None) or packed


def replay_pass(name: Hashable, work: Workspace, function: Callable[[], T]) -> T:
    """`name` must tell the pass, the shapes of its batch, and where its weights and gradients lie."""

    def run() -> tuple[T, int]:
        return function(), work.keep.used

    # A replay runs no Python, so it is told how much of the arena the pass took.
    result, work.keep.used = work.kernels.replay((name, work.keep.mark, work.scratch.mark), run)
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

    def reduce_scatter(self, out: Array, x: Array, counts: Sequence[int] | None = None) -> None:
        self.kernels.between_graphs(lambda: self.group.reduce_scatter(out, x, counts=counts))
