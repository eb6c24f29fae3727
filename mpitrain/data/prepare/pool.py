"""The ranks as a pool of workers. The root deals items out a round at a time, and so never holds them all."""

import datetime
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mpitrain.comm import Communicator
from mpitrain.console import Console
from mpitrain.stopping.monitor import StopMonitor

T = TypeVar("T")
U = TypeVar("U")
ROUND = 16
"""The items that a rank works through between two checks for a stop, or for another's failure."""


@dataclass(frozen=True)
class Series(Generic[T]):
    """Every rank knows how many items it has. Only the root can list them, as often as it needs."""

    count: int
    items: Callable[[], Iterator[T]]

    def numbered(self) -> "Series[tuple[int, T]]":
        return Series(self.count, lambda: enumerate(self.items()))

    def changed(self, change: Callable[[int, T], U]) -> "Series[U]":
        """The root applies `change` to each item's number and the item."""
        return Series(self.count, lambda: itertools.starmap(change, enumerate(self.items())))


@dataclass(frozen=True)
class WorkerPool:
    """Every method is collective."""

    comm: Communicator
    console: Console
    monitor: StopMonitor | None = None
    began: datetime.datetime = field(default_factory=datetime.datetime.now)
    """When the job first started, which some chat templates write."""

    def on_root(self, title: str, work: Callable[[], list[T]], bounded: bool = True) -> list[T]:
        """Every rank gets an error, but only the root gets the list: the others' is empty."""
        with self.comm.together():
            if self.comm.rank == 0:
                with self.comm.busy(title, bounded=bounded):
                    return work()
        return []

    def series(self, items: Callable[[], Iterator[T]]) -> Series[T]:
        return Series(self.comm.ask_root(lambda: sum(1 for _ in items())), items)

    def series_of(self, items: Sequence[T]) -> Series[T]:
        """Only the root's items count."""
        return Series(self.comm.broadcast_object(len(items)), lambda: iter(items))

    def check(self, done: int) -> None:
        """Raises Stop if it is time to."""
        if self.monitor:
            self.monitor.check(done, "block")

    def rounds(
        self,
        title: str,
        series: Series[T],
        work: Callable[[T], U],
        first: int = 0,
        each: int = ROUND,
        bounded: bool = True,
    ) -> Iterator[list[U]]:
        """The results of each round, in order; empty but on the root. Item `i` goes to rank `i % size`.

        It passes over the items before `first`, and gives a rank `each` items a round.
        """
        comm = self.comm
        items = itertools.islice(series.items(), first, None) if comm.rank == 0 else iter(())
        with self.console.progress(title, series.count, first) as advance:
            for start in range(first, series.count, each * comm.size):
                self.check(start)
                some = self.on_root(title, lambda: list(itertools.islice(items, each * comm.size)))
                dealt = [some[(rank - start) % comm.size :: comm.size] for rank in range(comm.size)] if some else None
                own = comm.scatter_from_root(dealt)
                with comm.together(), comm.busy(title, bounded=bounded):
                    results = list(map(work, own))
                parts = list(map(iter, comm.gather_to_root(results) or ()))
                advance(start + len(some))
                yield [next(parts[(start + at) % comm.size]) for at in range(len(some))]

    def map(self, title: str, series: Series[T], work: Callable[[T], U], each: int = ROUND) -> Iterator[U]:
        """The root gets each result. Every rank must run it to its end."""
        return itertools.chain.from_iterable(self.rounds(title, series, work, each=each))

    def run(self, title: str, series: Series[T], work: Callable[[T], object]) -> None:
        """For work whose effect stays on the rank that does it."""
        for _ in self.rounds(title, series, work):
            pass
