"""The way of a micro-batch's rows to their experts and back. `parallel/expert_parallel.py` has the one across ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from mpitrain.kernels import Float
from mpitrain.kernels.arena import Arena

Assignments = Annotated[Float, "rows*k width"]
"""A row for each expert that a token chose, sorted by expert."""


@dataclass
class Dispatch:
    """One round of it. Here the experts are on this rank, so nothing moves."""

    sent: slice
    """The assignments that this round takes."""
    sizes: list[int]
    """The rows that each of this rank's experts gets."""
    capacity: int
    """A bound on their sum that the routing does not move, so that later arrays keep their addresses."""

    def take(self, arena: Arena, width: int) -> Float:
        """An array with a row for each that arrives."""
        return arena.take(self.capacity, width)[: sum(self.sizes)]

    def deliver(self, x: Assignments, arena: Arena, scratch: Arena, /) -> Float:
        """The rows for this rank's experts, sorted by expert."""
        return x

    @contextmanager
    def answering(self, out: Assignments, scratch: Arena, /) -> Iterator[Float]:
        """Yields an array for the experts to fill, whose rows then go back into `out`."""
        yield out


class Itinerary(NamedTuple):
    order: np.ndarray
    """Sorts the assignments by round, then by expert, and then by token."""
    rounds: Sequence[Dispatch]


def by_expert(chosen: np.ndarray) -> np.ndarray:
    return np.argsort(chosen.astype(np.uint16), kind="stable")  # NumPy sorts 16 bits by radix.
