"""Where a mesh's groups lie on the nodes, and what their collectives cost there.

`collectives` says which algorithm runs, and its hops and bytes. This module only puts prices on them.
"""

from __future__ import annotations

from typing import NamedTuple

from mpitrain.config import Layout
from mpitrain.cost.cluster import Cluster
from mpitrain.cost.collectives import Phase, phases
from mpitrain.cost.workload import Workload
from mpitrain.parallel.tracing import Axis, Collective

STATE_AXES = ("shard", "replicate")
"""They carry weights and gradients, which lie in the communicator's own memory."""


class Spread(NamedTuple):
    """How a group lies on the nodes."""

    nodes: int
    ranks_per_node: int


class Topology:
    """The ranks fill the nodes in order. With `oversubscribed`, a node has more ranks than cores."""

    def __init__(self, workload: Workload, layout: Layout, oversubscribed: bool = False) -> None:
        self.ranks_per_node = workload.ranks_per_node
        self.nodes = -(-workload.ranks // workload.ranks_per_node)
        self.stage_ranks = workload.ranks // layout.pp
        self.path = "nccl" if workload.kernels.on_device else "host"
        self.oversubscribed = oversubscribed
        shards = workload.shards(layout)
        self.spreads: dict[Axis, Spread] = {
            "tensor": self._spread(layout.tp, stride=1),
            "context": self._spread(layout.cp, stride=layout.tp),
            "shard": self._spread(shards, stride=layout.tp),
            "replicate": self._spread(workload.data_ranks(layout) // shards, stride=layout.tp * shards),
            "loaders": self._spread(workload.replicas(layout), stride=layout.tp * layout.cp),
            "tie": self._spread(min(layout.pp, 2), stride=self.stage_ranks * max(layout.pp - 1, 1)),
            "copy": self._spread(layout.tp * shards, stride=1),
            "stage": self._spread(self.stage_ranks, stride=1),
            "world": self._spread(workload.ranks, stride=1),
            "expert": self._spread(layout.ep, stride=layout.tp),
        }
        holders, shards = workload.data_ranks(layout) // layout.ep, workload.expert_shards(layout)
        self.expert_spreads: dict[Axis, Spread] = {
            "shard": self._spread(shards, stride=layout.tp * layout.ep),
            "replicate": self._spread(holders // shards, stride=layout.tp * layout.ep * shards),
            "copy": self._with_tensor_ranks(shards, layout),
            "stage": self._with_tensor_ranks(holders, layout),
        }
        """Among the ranks with the same experts."""

    def _spread(self, size: int, stride: int) -> Spread:
        if self.nodes == 1:
            return Spread(1, size)
        together = min(size, max(self.ranks_per_node // stride, 1))
        if together == size and self.ranks_per_node % (size * stride):  # Some groups straddle two nodes.
            together = -(-size // 2)
        return Spread(-(-size // together), together)

    def _with_tensor_ranks(self, holders: int, layout: Layout) -> Spread:
        outer, tensor = self._spread(holders, stride=layout.tp * layout.ep), self.spreads["tensor"]
        return Spread(outer.nodes * tensor.nodes, outer.ranks_per_node * tensor.ranks_per_node)

    def phases(self, collective: Collective) -> list[Phase]:
        spread = (self.expert_spreads if collective.is_spread else self.spreads)[collective.axis]
        return phases(
            collective.name,
            collective.nbytes,
            nodes=spread.nodes,
            ranks_per_node=spread.ranks_per_node,
            blocking=collective.blocking and not self.oversubscribed,
            path=self.path,
        )

    def crossing_ranks(self, sender: int, receiver: int) -> int:
        """How many ranks of a node send to another node, at most, when one pipeline stage sends to another."""
        low, high = sorted((sender, receiver))
        first_node = low * self.stage_ranks // self.ranks_per_node
        last_node = ((high + 1) * self.stage_ranks - 1) // self.ranks_per_node
        return 0 if first_node == last_node else min(self.stage_ranks, self.ranks_per_node)


class CommTime(NamedTuple):
    seconds: float = 0.0
    hideable: float = 0.0
    """The part that computing at the same time would hide."""

    def plus(self, other: CommTime, times: float = 1.0) -> CommTime:
        return CommTime(self.seconds + times * other.seconds, self.hideable + times * other.hideable)

    def exposed(self, computing: float) -> float:
        """What it adds to that many seconds of computing."""
        return self.seconds - self.hideable * min(1.0, computing / self.seconds) if self.seconds else 0.0


class Network:
    """All groups of an axis communicate at once, so all ranks of a node share its link."""

    def __init__(self, cluster: Cluster, topology: Topology) -> None:
        self.cluster = cluster
        self.topology = topology
        self._known: dict[Collective, CommTime] = {}

    def time(self, collective: Collective) -> CommTime:
        if collective not in self._known:
            total = CommTime()
            for phase in self.topology.phases(collective):
                link = self.cluster.between_nodes if phase.between_nodes else self.cluster.inside_node
                assert link is not None
                gb_per_s = (link.state_gb_per_s if collective.axis in STATE_AXES else 0) or link.gb_per_s
                sharers = self.topology.ranks_per_node if phase.between_nodes else 1
                seconds = phase.hops * link.microseconds / 1e6 + sharers * phase.bytes / gb_per_s / 1e9
                total = total.plus(CommTime(seconds, seconds * link.overlap))
            self._known[collective] = total
        return self._known[collective]

    def transfer_seconds(self, sender: int, receiver: int, nbytes: float) -> float:
        """Between two pipeline stages, all of whose ranks send at once."""
        sharers = self.topology.crossing_ranks(sender, receiver)
        link = self.cluster.between_nodes if sharers else self.cluster.inside_node
        assert link is not None
        # One way, a network reaches the best rate that any collective has shown.
        gb_per_s = max(link.gb_per_s, link.state_gb_per_s) / sharers if sharers else link.gb_per_s
        return link.microseconds / 1e6 + nbytes / gb_per_s / 1e9
