"""An all-to-all in which every block is a message from its sender to its receiver, for host and device arrays."""

from mpitrain.comm.buffers import Array, Edges, copy, share
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps, interleave
from mpitrain.comm.selection import PEERS_IN_FLIGHT


def all_to_all(call: Call, out: Array, x: Array, out_edges: Edges, edges: Edges) -> Steps:
    """All ranks go by rising distance, so the few peers that each has in flight never wait in a circle."""
    rank = call.group.rank
    size = call.group.size
    pairs = (((rank + distance) % size, (rank - distance) % size) for distance in range(1, size))
    swaps = (
        call.send_receive(share(x, edges, to), to, share(out, out_edges, source), source)
        for to, source in pairs
        if edges[to] < edges[to + 1] or out_edges[source] < out_edges[source + 1]
    )
    call.memory.run(copy, share(out, out_edges, rank), share(x, edges, rank))
    yield from interleave(swaps, PEERS_IN_FLIGHT)
