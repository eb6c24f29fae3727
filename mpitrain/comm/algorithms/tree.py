"""Broadcast down a binary tree, in chunks, for host and device arrays."""

from mpitrain.comm.buffers import Array, pieces
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps, interleave
from mpitrain.comm.selection import CHUNK_BYTES

CHUNKS_IN_FLIGHT = 4


def broadcast(call: Call, x: Array, root: int) -> Steps:
    """The children of position p are 2p + 1 and 2p + 2."""
    size = call.group.size
    position = (call.group.rank - root) % size
    parent = ((position - 1) // 2 + root) % size
    children = [(child + root) % size for child in (2 * position + 1, 2 * position + 2) if child < size]

    def relay(index: int, chunk: Array) -> Steps:
        if position:
            yield from call.receive(chunk, parent, channel=index)
        yield from interleave([call.send(chunk, child, channel=index) for child in children], 2)

    chunks = pieces(x, max(1, CHUNK_BYTES // x.itemsize))
    return interleave((relay(index, chunk) for index, chunk in enumerate(chunks)), CHUNKS_IN_FLIGHT)
