"""The all-reduce of float32 sums inside a node, on bare addresses: views would take much of a bucket's time."""

import numpy as np

from mpitrain.comm.algorithms.sums import FLOAT_BYTES, suits_loop, sum_at
from mpitrain.comm.buffers import address, even_edges
from mpitrain.comm.group import Group
from mpitrain.comm.progress import Steps, at_once
from mpitrain.comm.transports.regions import NOWHERE

TURN_FLOATS = 1 << 20
"""Other operations get a turn after this many."""
PAIR_FLOATS = 1 << 17
"""One slot of the window."""


def serves(group: Group, x: np.ndarray, op: str, place: bytes) -> bool:
    return (place != NOWHERE or group.size == 2) and suits_loop(x, op)


def all_reduce(group: Group, x: np.ndarray, place: bytes) -> Steps:
    return _in_pair(group, x) if place == NOWHERE else _allocated(group, x, place)


def _allocated(group: Group, x: np.ndarray, place: bytes) -> Steps:
    """Each rank sums its share of all arrays, and writes the total to all of them in the same pass."""
    assert group.window
    arrays = group.transports.regions.addresses(place, group.neighbours)
    first, stop = even_edges(x.size, group.size)[group.rank : group.rank + 2]
    for start in range(first, stop, TURN_FLOATS):
        if start > first:
            yield at_once
        blocks = [array + start * FLOAT_BYTES for array in arrays]
        sum_at(blocks, blocks, min(TURN_FLOATS, stop - start))
    yield group.window.barrier()


def _in_pair(group: Group, x: np.ndarray) -> Steps:
    """Each rank lays a block of the other's half in its slot, and two rounds later finds the total there.

    A sum of one term is a copy, which unlike the C library's is fast at any alignment.
    """
    window = group.window
    assert window
    rank = group.rank
    edges = even_edges(x.size, 2)
    start = address(x)

    def blocks(owner: int) -> list[tuple[int, int]]:
        stop = edges[owner + 1]
        firsts = range(edges[owner], edges[owner] + edges[1], PAIR_FLOATS)
        return [(start + first * FLOAT_BYTES, min(PAIR_FLOATS, stop - first)) for first in firsts]

    mine = blocks(rank)
    theirs = blocks(1 - rank)
    offered = 0
    for turn in range(len(mine) + 2):
        slots = window.slot_addresses()
        if turn >= 2:
            block, count = theirs[turn - 2]
            sum_at([block], [slots[rank]], count)
        if turn < len(mine):
            block, count = theirs[turn]
            sum_at([slots[rank]], [block], count)
        if 1 <= turn <= len(mine):
            block, count = mine[turn - 1]
            sum_at([block, offered], [offered, block] if rank else [block, offered], count)
        if turn <= len(mine):
            offered = slots[1 - rank]
            yield window.barrier()
