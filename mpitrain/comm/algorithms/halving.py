"""Recursive halving and doubling, for host and device arrays with short shares.

A rank sends as few bytes as in a ring, in log(ranks) hops. As in Bruck's all-gather, it works on a copy that is
rotated to begin with its own share, so any number of ranks will do and each exchange is contiguous.
"""

from mpitrain.comm import selection
from mpitrain.comm.buffers import COMBINE, Array, Edges, copy, even_edges, on_device, share
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps


class _Rotated:
    def __init__(self, call: Call, x: Array, edges: Edges) -> None:
        self.call = call
        self.x = x
        self.edges = edges
        self.values = call.memory.empty(x.size, x.dtype)
        self.turn = edges[call.group.rank]

    def shares(self, first: int, stop: int) -> Array:
        """Those of the ranks that lie from `first` up to `stop` places after this one."""
        return self.values[self._offset(first) : self._offset(stop)]

    def load(self) -> None:
        self.values[: self.x.size - self.turn] = self.x[self.turn :]
        self.values[self.x.size - self.turn :] = self.x[: self.turn]

    def store(self) -> None:
        self.x[self.turn :] = self.values[: self.x.size - self.turn]
        self.x[: self.turn] = self.values[self.x.size - self.turn :]

    def reduce_scatter(self, op: str) -> Steps:
        """Each round hands the farther half of the partial sums to the rank at which that half begins."""
        memory = self.call.memory
        for held, kept in selection.halvings(self.call.group.size):
            mine = self.shares(0, held - kept)
            incoming = memory.empty(mine.size, mine.dtype)
            yield from self._exchange(self.shares(kept, held), incoming, distance=kept, count=held - kept)
            memory.run(COMBINE[op], incoming, mine, out=mine)

    def all_gather(self) -> Steps:
        for held, kept in reversed(selection.halvings(self.call.group.size)):
            outgoing = self.shares(0, held - kept)
            yield from self._exchange(outgoing, self.shares(kept, held), distance=-kept, count=held - kept)

    def _offset(self, places: int) -> int:
        laps, rank = divmod(self.call.group.rank + places, self.call.group.size)
        return laps * self.x.size + self.edges[rank] - self.turn

    def _exchange(self, outgoing: Array, incoming: Array, distance: int, count: int) -> Steps:
        group = self.call.group
        # Both ends must cut alike, so the size is that of `count` even shares.
        nbytes = self.x.nbytes * count // group.size
        piece_bytes = selection.piece_bytes(nbytes, on_network=not (group.one_node or on_device(self.x)))
        to = (group.rank + distance) % group.size
        source = (group.rank - distance) % group.size
        return self.call.send_receive(outgoing, to, incoming, source, piece_bytes=piece_bytes)


def all_reduce(call: Call, x: Array, op: str) -> Steps:
    rotated = _Rotated(call, x, even_edges(x.size, call.group.size))
    call.memory.run(rotated.load)
    yield from rotated.reduce_scatter(op)
    yield from rotated.all_gather()
    call.memory.run(rotated.store)


def reduce_scatter(call: Call, out: Array, x: Array, edges: Edges, op: str) -> Steps:
    rotated = _Rotated(call, x, edges)
    call.memory.run(rotated.load)
    yield from rotated.reduce_scatter(op)
    call.memory.run(copy, out, rotated.shares(0, 1))


def all_gather(call: Call, x: Array, edges: Edges) -> Steps:
    rotated = _Rotated(call, x, edges)
    call.memory.run(copy, rotated.shares(0, 1), share(x, edges, call.group.rank))
    yield from rotated.all_gather()
    call.memory.run(rotated.store)
