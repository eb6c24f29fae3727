"""Shares numbered items of work out among the data-parallel replicas, and puts the results back in order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from mpitrain.console import Console
from mpitrain.parallel.engine import Engine

BATCHES_APART = 8
"""Replicas meet this often, so that a long input does not end in a wait that the watchdog takes for a hang."""
Pause = Callable[[float], None]
"""Called between batches, equally often on all ranks, with the share of this replica's work that is done."""


class Task(Protocol):
    """Translating, generating or scoring, with its settings."""

    engine: Engine
    title: str
    block: int
    """The items that a replica on a CPU takes from a stream at a time, and so the most work that a stop wastes."""

    def size(self, item: Any) -> int:
        """Stands for an item's cost before it is tokenized, so that each replica tokenizes only its own."""

    def work(self, numbers: Sequence[int], items: Sequence[Any], pause: Pause) -> list[Any]:
        """One replica's results. All ranks call it together, and items count from 0 over the whole input."""


def deal(task: Task, items: Sequence[Any]) -> list[np.ndarray]:
    """Each replica's items, by index."""
    order = np.argsort([-task.size(item) for item in items], kind="stable")
    replicas = task.engine.mesh.data.size
    return [order[replica::replicas] for replica in range(replicas)]


def in_order(dealt: Sequence[np.ndarray], results: Sequence[Sequence[Any]]) -> list[Any]:
    flat = list(itertools.chain.from_iterable(results))
    return [flat[index] for index in np.argsort(np.concatenate(dealt))]


def batches(engine: Engine, costs: Sequence[int], budget: int, pause: Pause) -> Iterator[list[int]]:
    """Indices, the costliest first. All replicas get equally many batches, so the last ones may be empty."""
    todo: list[list[int]] = []
    room = 0
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        if not todo or costs[index] > room:
            todo.append([])
            room = budget
        todo[-1].append(index)
        room -= costs[index]
    most = np.array([len(todo)])
    engine.mesh.data.all_reduce(most, "max")
    for number in range(most[0]):
        pause(number / most[0])
        yield todo[number] if number < len(todo) else []


def run_everywhere(task: Task, items: Sequence[Any], console: Console, piece: int = 0) -> list[Any]:
    """Every rank gives the same items, and gets all results. With `piece`, replicas take so many each, in order."""
    replicas = task.engine.mesh.data
    dealt = np.split(np.arange(len(items)), piece * np.arange(1, replicas.size)) if piece else deal(task, items)
    mine = dealt[replicas.rank].tolist()
    pauses = itertools.count(1)
    with console.progress(task.title, len(items)) as advance:

        def pause(done: float) -> None:
            advance(int(done * len(items)))
            if next(pauses) % BATCHES_APART == 0:
                replicas.barrier()

        results = task.work(mine, [items[index] for index in mine], pause)
    return in_order(dealt, replicas.gather_objects(results))


class RootDealer:
    """Rank 0 has the items and gets the results. Any other rank sees only its replica's, however large the job."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.comm = task.engine.comm
        self.replica_of = self.comm.gather_to_root(task.engine.mesh.data.rank) or []

    def run(self, first: int, items: Sequence[Any], pause: Pause) -> list[Any]:
        """`first` is the number of the first item."""
        dealt = deal(self.task, items) if self.comm.rank == 0 else []
        shards = [((first + indices).tolist(), [items[index] for index in indices]) for indices in dealt]
        numbers, mine = self.comm.scatter_from_root([shards[replica] for replica in self.replica_of])
        results = self.comm.gather_to_root(self.task.work(numbers, mine, pause))
        if results is None:
            return []
        by_replica = dict(zip(self.replica_of, results, strict=True))
        return in_order(dealt, [by_replica[replica] for replica in range(len(dealt))])
