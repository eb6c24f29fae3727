"""Collectives among the ranks of one node, through shared memory.

Arrays from `allocate` are read where they lie; others pass through the window in blocks that stay in cache.
Either way ranks are added in their order, so where an array lives changes no bit of the result.
"""

import numpy as np

from mpitrain.comm.algorithms import pairwise
from mpitrain.comm.buffers import Edges, as_bytes, counts_of, even_edges, in_bytes, pieces, root_edges, share, shares
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps, at_once
from mpitrain.comm.selection import SINGLE_COPY_BYTES
from mpitrain.comm.sums import fold
from mpitrain.comm.transports.regions import NOWHERE
from mpitrain.comm.transports.window import SharedWindow

BLOCK_BYTES = 512 << 10
"""A sum of this size is still in cache when it is copied to the other ranks."""
BLOCKS_A_TURN = 8


def window_of(call: Call) -> SharedWindow:
    assert call.group.window
    return call.group.window


def views_of(call: Call, x: np.ndarray) -> list[np.ndarray]:
    """The allocated array `x` of each rank on this node. The agreement has shown that all have entered the call."""
    return call.group.transports.regions.views(call.place, x, call.group.neighbours)


def _length(call: Call, x: np.ndarray, nbytes: int) -> int:
    return min(call.group.piece_limit, nbytes // x.itemsize)


def _reduce_allocated(call: Call, outs: list[np.ndarray], terms: list[np.ndarray], op: str) -> Steps:
    length = _length(call, terms[0], BLOCK_BYTES)
    for index, start in enumerate(range(0, terms[0].size, length)):
        if index and index % BLOCKS_A_TURN == 0:
            yield at_once
        cut = slice(start, start + length)
        fold([out[cut] for out in outs], [term[cut] for term in terms], op)
    yield window_of(call).barrier()


def reduce_scatter(call: Call, out: np.ndarray, x: np.ndarray, edges: Edges, op: str) -> Steps:
    window = window_of(call)
    if call.place != NOWHERE:
        terms = [share(view, edges, window.rank) for view in views_of(call, x)]
        yield from _reduce_allocated(call, [out], terms, op)
        return
    parts = shares(x, edges)
    length = _length(call, x, window.slot_bytes // window.size)
    for start in range(0, max(counts_of(edges)), length):
        slots = window.slots(x.dtype)
        blocks = [part[start : start + length] for part in parts]
        for owner, block in enumerate(blocks):
            if owner != window.rank:
                slots[window.rank][owner * length : owner * length + block.size] = block
        yield window.barrier()
        mine = blocks[window.rank]
        terms = [slot[window.rank * length : window.rank * length + mine.size] for slot in slots]
        terms[window.rank] = mine
        fold([out[start : start + length]], terms, op)


def all_gather(call: Call, x: np.ndarray, edges: Edges) -> Steps:
    window = window_of(call)
    edges = in_bytes(edges, x.itemsize)
    x = as_bytes(x)
    parts = shares(x, edges)
    others = [(window.rank + distance) % window.size for distance in range(1, window.size)]
    if call.place != NOWHERE:
        views = views_of(call, x)
        length = _length(call, x, BLOCK_BYTES * BLOCKS_A_TURN)
        yield window.barrier()
        for owner in others:
            theirs = share(views[owner], edges, owner)
            for block, source in zip(pieces(parts[owner], length), pieces(theirs, length), strict=True):
                block[:] = source
                yield at_once
        yield window.barrier()
        return
    length = _length(call, x, BLOCK_BYTES)
    for start in range(0, max(counts_of(edges)), length):
        slots = window.slots(x.dtype)
        blocks = [part[start : start + length] for part in parts]
        slots[window.rank][: blocks[window.rank].size] = blocks[window.rank]
        yield window.barrier()
        for owner in others:
            blocks[owner][:] = slots[owner][: blocks[owner].size]


def broadcast(call: Call, x: np.ndarray, root: int) -> Steps:
    return all_gather(call, x, root_edges(x.size, call.group.size, root))


def all_reduce(call: Call, x: np.ndarray, op: str) -> Steps:
    window = window_of(call)
    edges = even_edges(x.size, window.size)
    if call.place != NOWHERE:
        terms = [share(view, edges, window.rank) for view in views_of(call, x)]
        own_first = terms[window.rank :] + terms[: window.rank]
        yield from _reduce_allocated(call, own_first, terms, op)
    elif window.size == 2:
        yield from _all_reduce_in_pair(call, x, edges, op)
    else:
        yield from reduce_scatter(call, share(x, edges, window.rank), x, edges, op)
        yield from all_gather(call, x, edges)


def _all_reduce_in_pair(call: Call, x: np.ndarray, edges: Edges, op: str) -> Steps:
    """Each rank lays out the other's share, and gets the total back in the same cache lines."""
    window = window_of(call)
    other = 1 - window.rank
    length = _length(call, x, BLOCK_BYTES)
    for start in range(0, edges[1], length):
        mine = share(x, edges, window.rank)[start : start + length]
        theirs = share(x, edges, other)[start : start + length]
        slots = window.slots(x.dtype)
        offered = slots[window.rank][: theirs.size]
        received = slots[other][: mine.size]
        offered[:] = theirs
        yield window.barrier()
        fold([mine, received], [received, mine] if window.rank else [mine, received], op)
        yield window.barrier()
        theirs[:] = offered


def all_to_all(call: Call, out: np.ndarray, x: np.ndarray, out_edges: Edges, edges: Edges) -> Steps:
    """Edges have an entry for each rank of the node."""
    window = window_of(call)
    outgoing = shares(as_bytes(x), in_bytes(edges, x.itemsize))
    incoming = shares(as_bytes(out), in_bytes(out_edges, x.itemsize))
    others = [(window.rank + distance) % window.size for distance in range(1, window.size)]
    length = min(call.group.piece_limit, window.slot_bytes // window.size)
    claims = window.slots(np.dtype(np.int64))
    claims[window.rank][0] = max(block.size for block in outgoing)
    yield window.barrier()
    longest = max(claim[0] for claim in claims)
    if longest >= SINGLE_COPY_BYTES and call.group.one_node and call.algorithm == "auto":
        yield from pairwise.all_to_all(call, out, x, out_edges, edges)
        return
    for start in range(0, longest, length):
        cut = slice(start, start + length)
        slots = window.halves[window.half]
        for peer in others:
            block = outgoing[peer][cut]
            slots[window.rank][peer * length : peer * length + block.size] = block
        arrived = window.barrier()
        incoming[window.rank][cut] = outgoing[window.rank][cut]
        yield arrived
        for peer in others:
            block = incoming[peer][cut]
            block[:] = slots[peer][window.rank * length : window.rank * length + block.size]
