"""Where the ranks of a group lie."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


class NodeMap:
    """Built from arrays with an entry for each rank: its world rank, a number for its node, and its host's name."""

    def __init__(self, members: np.ndarray, nodes: np.ndarray, hosts: np.ndarray) -> None:
        self.members = members
        self.hosts = hosts
        _, self.nodes, self.node_sizes = np.unique(nodes, return_inverse=True, return_counts=True)
        self.node_count = len(self.node_sizes)
        self.inter_node_groups = int(self.node_sizes.min())
        """This many ranks of each node exchange with other nodes, each with its like there."""
        self.by_node = np.argsort(self.nodes, kind="stable")
        """The ranks, node after node."""
        self.node_starts = np.cumsum(self.node_sizes) - self.node_sizes
        self.local_ranks = np.argsort(self.by_node) - self.node_starts[self.nodes]
        self.carriers = self.local_ranks * self.inter_node_groups // self.node_sizes[self.nodes]
        """For each rank, the inter-node group that carries its share."""

    def subset(self, ranks: Sequence[int] | np.ndarray) -> NodeMap:
        return NodeMap(self.members[ranks], self.nodes[ranks], self.hosts[ranks])

    def on_node_of(self, rank: int) -> np.ndarray:
        return np.flatnonzero(self.nodes == self.nodes[rank])

    def on_every_node(self, local_rank: int) -> np.ndarray:
        return self.by_node[self.node_starts + local_rank]

    def with_pretend_nodes(self, size: int) -> NodeMap:
        """As if each real node were several of `size` ranks, with names of their own."""
        parts = self.local_ranks // size
        hosts = np.array([f"{host}/{part}" for host, part in zip(self.hosts, parts, strict=True)], object)
        return NodeMap(self.members, self.nodes * len(self.nodes) + parts, hosts)


def relays(rank: int, size: int) -> list[int]:
    """The ranks at distances 1, 2, 4 and so on. If each tells its own, all have heard after log(size) hops."""
    return [(rank + 2**power) % size for power in range((size - 1).bit_length())]
