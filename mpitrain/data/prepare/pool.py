"""The ranks as a pool of workers: the root scatters a list, each rank maps its part, and the root gathers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from mpitrain.comm import Communicator
from mpitrain.console import Console

T = TypeVar("T")
U = TypeVar("U")
ROUND = 64
"""The items that a rank works through between two checks for another's failure."""


@dataclass(frozen=True)
class Sharded(Generic[T]):
    """A list whose item `i` is on rank `i % size`."""

    count: int
    own: list[T]

    def zip(self, other: "Sharded[U]") -> "Sharded[tuple[T, U]]":
        return Sharded(self.count, list(zip(self.own, other.own, strict=True)))


@dataclass(frozen=True)
class WorkerPool:
    """Every method is collective."""

    comm: Communicator
    console: Console

    def indices(self, count: int) -> Sharded[int]:
        return Sharded(count, list(range(self.comm.rank, count, self.comm.size)))

    def on_root(self, title: str, work: Callable[[], list[T]], bounded: bool = True) -> list[T]:
        """Every rank gets an error, but only the root gets the list: the others' is empty."""
        with self.comm.together():
            if self.comm.rank == 0:
                with self.comm.busy(title, bounded=bounded):
                    return work()
        return []

    def scatter(self, items: Sequence[T]) -> Sharded[T]:
        """Only the root's items count."""
        size = self.comm.size
        parts = [Sharded(len(items), list(items[rank::size])) for rank in range(size)] if self.comm.rank == 0 else None
        return self.comm.scatter_from_root(parts)

    def map(self, title: str, items: Sharded[T], work: Callable[[T], U], bounded: bool = True) -> Sharded[U]:
        """All ranks stop soon after one fails."""
        comm = self.comm
        results = []
        with self.console.progress(title, items.count) as advance:
            for first in range(0, -(-items.count // comm.size), ROUND):
                with comm.together(), comm.busy(title, bounded=bounded):
                    for item in items.own[first : first + ROUND]:
                        results.append(work(item))
                        advance(min(items.count, len(results) * comm.size))
        return Sharded(items.count, results)

    def gather(self, items: Sharded[T]) -> list[T]:
        """The whole list on the root, and an empty one on the other ranks."""
        size = self.comm.size
        parts = self.comm.gather_to_root(items.own)
        return [] if parts is None else [parts[index % size][index // size] for index in range(items.count)]
