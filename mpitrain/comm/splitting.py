"""Makes new groups from a group, and on that occasion gives back to MPI what freed groups held."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from mpitrain.comm import mpi
from mpitrain.comm.algorithms import objects
from mpitrain.comm.group import Group
from mpitrain.comm.progress import blocking

NO_GROUP = -1


class Wish(NamedTuple):
    """What a rank tells the root."""

    color: Hashable
    key: int
    freed: dict[str, int]
    """The size of each group that it has freed, by context."""


class Division(NamedTuple):
    """What the root tells all ranks. It takes 8 bytes a rank, as MPI's own split does."""

    colors: np.ndarray
    order: np.ndarray
    """The ranks, by key and then by rank."""
    freed_by_all: list[str]


def split(parent: Group, color: Hashable, key: int, what: str = "split") -> Group | None:
    registry = parent.registry
    for group in registry.groups.copy().values():
        group.drop_memory()
    freed = {context: group.size for context, group in registry.groups.copy().items() if group.can_release()}
    wishes = objects.gather_to_root(parent, what, Wish(color, key, freed))
    division = objects.broadcast(parent, what, wishes and _divide(wishes))
    ranks = division.order[division.colors[division.order] == division.colors[parent.rank]]

    def make() -> Group | None:
        # MPI frees collectively, which `free` must not: it runs on error paths too.
        for context in division.freed_by_all:
            if context in freed:
                registry.groups.pop(context).release()
        alone = color is None or len(ranks) == 1
        handle = parent.mpi.Split(mpi.UNDEFINED if alone else int(ranks[0]), int(np.argmax(ranks == parent.rank)))
        if color is None:
            return None
        context = f"{parent.context}/{parent.calls}.{ranks[0]}"
        group = Group(registry, mpi.COMM_SELF if alone else handle, context, parent.topology.subset(ranks))
        group.piece_limit = parent.piece_limit
        if not alone:
            registry.add(group)
        return group

    return parent.result(what, lambda _: blocking(make))


def _divide(wishes: list[Wish]) -> Division:
    numbers: dict[Hashable, int] = {None: NO_GROUP}
    colors = [numbers.setdefault(wish.color, len(numbers)) for wish in wishes]
    order = sorted(range(len(wishes)), key=lambda rank: wishes[rank].key)
    votes = Counter(group for wish in wishes for group in wish.freed.items())
    freed_by_all = sorted(context for (context, size), count in votes.items() if count == size)
    return Division(np.array(colors, np.int32), np.array(order, np.int32), freed_by_all)
