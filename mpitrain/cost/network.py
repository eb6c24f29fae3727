"""The cost of communication in a mesh, whose ranks lie on the nodes in order."""

from __future__ import annotations

from typing import NamedTuple

from mpitrain.config import Layout
from mpitrain.cost.cluster import Cluster, Link


class Cost(NamedTuple):
    seconds: float = 0.0
    hideable: float = 0.0
    """The part that computing at the same time would hide."""

    def beside(self, computing: float) -> float:
        """What it adds to that many seconds of computing."""
        return self.seconds - self.hideable * min(1.0, computing / self.seconds) if self.seconds else 0.0


class Leg(NamedTuple):
    """A group's ring over one link."""

    latency: float
    per_byte: float
    per_state_byte: float
    overlap: float


def leg(link: Link | None, members: int, streams: float) -> list[Leg]:
    """Each member sends all but its own part, and `streams` such rings share the link."""
    if members == 1:
        return []
    assert link is not None
    sent = streams * (members - 1) / members / 1e9
    latency = (members - 1) * link.microseconds / 1e6
    return [Leg(latency, sent / link.gb_per_s, sent / (link.state_gb_per_s or link.gb_per_s), link.overlap)]


class Network:
    def __init__(self, cluster: Cluster, layout: Layout) -> None:
        self.cluster, self.stage_ranks = cluster, cluster.ranks // layout.pp
        self.legs = {
            "tensor": self._legs(layout.tp, 1),
            "context": self._legs(layout.cp, layout.tp),
            "data": self._legs(self.stage_ranks // layout.tp, layout.tp),
            "tie": self._legs(min(layout.pp, 2), self.stage_ranks * max(layout.pp - 1, 1)),
        }

    def _legs(self, size: int, stride: int) -> list[Leg]:
        """Inside each node first, then between the nodes."""
        cluster, per_node = self.cluster, self.cluster.ranks_per_node
        together = size if cluster.nodes == 1 else min(size, max(per_node // stride, 1))
        if together == size and cluster.nodes > 1 and per_node % (size * stride):  # some groups straddle two nodes
            together = -(-size // 2)
        across = leg(cluster.between_nodes, -(-size // together), per_node / together)
        return leg(cluster.inside_node, together, 1) + across

    def collective(self, axis: str, name: str, size: float) -> Cost:
        """`size` is the whole buffer's bytes."""
        seconds = hideable = 0.0
        for each in self.legs[axis]:
            once = each.latency + size * (each.per_state_byte if axis == "data" else each.per_byte)
            seconds, hideable = seconds + once, hideable + once * each.overlap
        rounds = 2 if name == "all_reduce" else 1
        return Cost(rounds * seconds, rounds * hideable)

    def transfer(self, sender: int, receiver: int, size: float) -> float:
        """Between two stages, all of whose ranks send at once."""
        per_node, (low, high) = self.cluster.ranks_per_node, sorted((sender, receiver))
        apart = low * self.stage_ranks // per_node != ((high + 1) * self.stage_ranks - 1) // per_node
        link = self.cluster.between_nodes if apart else self.cluster.inside_node
        assert link is not None
        # One way, a network reaches the best rate that any collective has shown.
        rate = max(link.gb_per_s, link.state_gb_per_s) / min(self.stage_ranks, per_node) if apart else link.gb_per_s
        return link.microseconds / 1e6 + size / rate / 1e9

    def agreement(self) -> float:
        """Summing a few numbers over all ranks, by a tree."""
        levels = (
            (self.cluster.inside_node, self.cluster.ranks_per_node),
            (self.cluster.between_nodes, self.cluster.nodes),
        )
        return sum(2 * (count - 1).bit_length() * link.microseconds / 1e6 for link, count in levels if link)
