"""Rings of messages, for host and device arrays with long shares.

Shares are cut into chunks that travel independently, so one chunk is added while the next is on the wire.
"""

from collections.abc import Callable

from mpitrain.comm import selection
from mpitrain.comm.buffers import COMBINE, Array, Edges, counts_of, even_edges, on_device, share
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps, interleave

CHUNKS_IN_FLIGHT = 4


class _Ring:
    """The ring on which chunk number `index` of every share of `x` travels."""

    def __init__(self, call: Call, x: Array, edges: Edges, index: int, length: int, piece_bytes: int) -> None:
        self.call = call
        self.x = x
        self.edges = edges
        self.index = index
        self.cut = slice(index * length, (index + 1) * length)
        self.piece_bytes = piece_bytes

    def reduce_scatter(self, out: Array, op: str) -> Steps:
        """Each share's running total goes once round the ring, and ends at its owner."""
        memory = self.call.memory
        size = self.call.group.size
        total = self._chunk(behind=1)
        for hop in range(1, size):
            mine = self._chunk(behind=hop + 1)
            incoming = memory.empty(mine.size, mine.dtype)
            yield from self._pass_on(total, incoming)
            total = out[self.cut] if hop == size - 1 else incoming
            memory.run(COMBINE[op], incoming, mine, out=total)

    def all_gather(self) -> Steps:
        for hop in range(self.call.group.size - 1):
            yield from self._pass_on(self._chunk(behind=hop), self._chunk(behind=hop + 1))

    def all_reduce(self, op: str) -> Steps:
        yield from self.reduce_scatter(share(self.x, self.edges, self.call.group.rank), op)
        yield from self.all_gather()

    def _chunk(self, behind: int) -> Array:
        group = self.call.group
        return share(self.x, self.edges, (group.rank - behind) % group.size)[self.cut]

    def _pass_on(self, outgoing: Array, incoming: Array) -> Steps:
        group = self.call.group
        following = (group.rank + 1) % group.size
        previous = (group.rank - 1) % group.size
        return self.call.send_receive(outgoing, following, incoming, previous, self.index, self.piece_bytes)


def _on_all_rings(call: Call, x: Array, edges: Edges, work: Callable[[_Ring], Steps]) -> Steps:
    length = min(call.group.piece_limit, max(1, selection.CHUNK_BYTES // x.itemsize))
    longest = max(counts_of(edges))
    piece_bytes = selection.piece_bytes(longest * x.itemsize, on_network=not (call.group.one_node or on_device(x)))
    rings = (_Ring(call, x, edges, index, length, piece_bytes) for index in range(-(-longest // length)))
    return interleave(map(work, rings), CHUNKS_IN_FLIGHT)


def all_reduce(call: Call, x: Array, op: str) -> Steps:
    return _on_all_rings(call, x, even_edges(x.size, call.group.size), lambda ring: ring.all_reduce(op))


def reduce_scatter(call: Call, out: Array, x: Array, edges: Edges, op: str) -> Steps:
    return _on_all_rings(call, x, edges, lambda ring: ring.reduce_scatter(out, op))


def all_gather(call: Call, x: Array, edges: Edges) -> Steps:
    return _on_all_rings(call, x, edges, _Ring.all_gather)
