"""Deals the shares of an array out to the inter-node groups.

Each group carries the shares of its own ranks, which lie scattered over the array, and works on a packed copy of
them: its portion. Where a node has more ranks than there are groups, a group carries several neighbours' shares.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpitrain.comm.buffers import Edges, as_bytes, edges_from
from mpitrain.comm.topology import NodeMap


class Rows(NamedTuple):
    """Equally spaced shares of one length. However many nodes there are, even shares make a few of these."""

    start: int
    length: int
    stride: int
    number: int

    def of(self, x: np.ndarray) -> np.ndarray:
        """A view of shape [number, length]."""
        strides = (self.stride * x.itemsize, x.itemsize)
        return np.ndarray((self.number, self.length), x.dtype, as_bytes(x), self.start * x.itemsize, strides)


class Portions(NamedTuple):
    """As one rank sees them. Edges have an entry for each rank of its node, unless they say otherwise."""

    rows: list[list[Rows]]
    """The shares in each rank's portion, which is empty for a rank in no inter-node group."""
    edges: Edges
    """Cut the portions, laid end to end."""
    node_edges: Edges
    """Cut this rank's portion by node."""
    owned_edges: Edges
    """Cut this node's shares, laid end to end, by owner."""
    carried_edges: Edges
    """Cut the same by the rank that carries them."""

    def pairs(self, local_rank: int, portion: np.ndarray) -> Iterator[tuple[Rows, np.ndarray]]:
        """Where shares lie in the array, and their space in that rank's portion."""
        used = 0
        for rows in self.rows[local_rank]:
            yield rows, portion[used : used + rows.number * rows.length].reshape(rows.number, rows.length)
            used += rows.number * rows.length


@functools.lru_cache(256)
def deal(topology: NodeMap, rank: int, edges: Edges) -> Portions:
    starts = np.array(edges[:-1])
    lengths = np.diff(edges)
    neighbours = topology.on_node_of(rank)
    carriers = topology.carriers
    carried = [topology.by_node[carriers[topology.by_node] == local_rank] for local_rank in range(len(neighbours))]
    mine = carried[topology.local_ranks[rank]]

    def totals(bins: np.ndarray, ranks: np.ndarray, count: int) -> Edges:
        return edges_from(np.bincount(bins[ranks], lengths[ranks], count).astype(np.int64).tolist())

    return Portions(
        rows=[_as_rows(starts[ranks].tolist(), lengths[ranks].tolist()) for ranks in carried],
        edges=totals(carriers, topology.by_node, len(neighbours)),
        node_edges=totals(topology.nodes, mine, topology.node_count),
        owned_edges=edges_from(lengths[neighbours].tolist()),
        carried_edges=totals(carriers, neighbours, len(neighbours)),
    )


def _as_rows(starts: list[int], lengths: list[int]) -> list[Rows]:
    found: list[Rows] = []
    for start, length in zip(starts, lengths, strict=True):
        if not length:
            continue
        if found and found[-1].length == length and start > found[-1].start:
            last = found[-1]
            stride = last.stride if last.number > 1 else start - last.start
            if start == last.start + last.number * stride:
                found[-1] = Rows(last.start, length, stride, last.number + 1)
                continue
        found.append(Rows(start, length, stride=length, number=1))
    return found
