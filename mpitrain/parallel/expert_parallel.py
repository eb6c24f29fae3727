"""Expert parallelism: neighbouring data-parallel ranks share out a layer's experts, and send each other their rows.

No row is dropped, and no rank takes more at a time than it has planned for. Where more would arrive, the layer runs
in several rounds, which keep nothing for the backward pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import numpy as np

from mpitrain.batch import offsets_of, ranges
from mpitrain.comm import Communicator
from mpitrain.kernels import Float
from mpitrain.kernels.arena import Arena
from mpitrain.model import Hooks
from mpitrain.model.dispatch import Assignments, Dispatch, Itinerary, by_expert

HEADROOM = 2
"""A rank has room for so many times the rows that even routing would bring it."""
LEAST_ROOM = 1024
"""A few rows, as in decoding, are never even, and never too many."""
Counts = Annotated[np.ndarray, "ranks experts"]


class RemoteDispatch(Dispatch):
    def __init__(self, group: Communicator, sent: slice, counts: Counts, edges: np.ndarray, room: int) -> None:
        """Rank r holds the experts from `edges[r]` to `edges[r + 1]`."""
        arriving = counts[:, edges[group.rank] : edges[group.rank + 1]]
        super().__init__(sent, arriving.sum(axis=0).tolist(), max(room, int(arriving.sum())))
        self.group = group
        self.to_ranks = np.add.reduceat(counts[group.rank], edges[:-1])
        self.from_ranks = arriving.sum(axis=1)
        starts = offsets_of(arriving.ravel())[:-1].reshape(arriving.shape)
        self.arrivals = ranges(starts.T.ravel(), arriving.T.ravel())
        """Rows arrive by sender. This sorts them by expert."""

    def reordered(self, x: Float, order: np.ndarray, arena: Arena, scratch: Arena) -> Float:
        out = self.take(arena, x.shape[1])
        arena.kernels.mix_rows(out, x, scratch.put(order[:, None]), None)
        return out

    def all_to_all(self, out: Float, x: Float, sent: np.ndarray, received: np.ndarray) -> None:
        self.group.all_to_all(out, x, (sent * x.shape[1]).tolist(), (received * x.shape[1]).tolist())

    def deliver(self, x: Assignments, arena: Arena, scratch: Arena) -> Float:
        arrived = self.take(scratch, x.shape[1])
        self.all_to_all(arrived, x, self.to_ranks, self.from_ranks)
        return self.reordered(arrived, self.arrivals, arena, scratch)

    @contextmanager
    def answering(self, out: Assignments, scratch: Arena) -> Iterator[Float]:
        answers = self.take(scratch, out.shape[1])
        yield answers
        by_sender = self.reordered(answers, np.argsort(self.arrivals, kind="stable"), scratch, scratch)
        self.all_to_all(out, by_sender, self.from_ranks, self.to_ranks)


class ExpertParallelHooks(Hooks):
    expert: Communicator

    def itinerary(self, chosen: np.ndarray, counts: np.ndarray, capacity: int) -> Itinerary:
        """Every rank learns all counts, and so cuts the same rounds."""
        group, experts = self.expert, len(counts)
        if group.size == 1:
            return super().itinerary(chosen, counts, capacity)
        own = np.append(counts, capacity).astype(np.int32)
        told = np.tile(own, (group.size, 1))  # A dry run leaves it so.
        group.all_gather(told, own)
        everyone, most = told[:, :-1].astype(np.int64), int(told[:, -1].max()) * group.size
        edges = experts * np.arange(group.size + 1) // group.size
        room = min(max(HEADROOM * most * int(np.diff(edges).max()) // experts, LEAST_ROOM), most)
        busiest = int(np.add.reduceat(everyone.sum(axis=0), edges[:-1]).max())
        count = -(-busiest // room) if busiest else 1

        starts = offsets_of(counts)[:-1]
        rounds, picked, sent = [], [], slice(0, 0)
        for number in range(count):
            before = everyone * number // count
            taken = everyone * (number + 1) // count - before
            picked.append(ranges(starts + before[group.rank], taken[group.rank]))
            sent = slice(sent.stop, sent.stop + len(picked[-1]))
            rounds.append(RemoteDispatch(group, sent, taken, edges, room))
        return Itinerary(by_expert(chosen)[np.concatenate(picked)], rounds)
