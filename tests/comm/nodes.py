"""Several nodes on one host, for tests of any package."""

from mpitrain.comm import Communicator
from mpitrain.comm.group import Group
from mpitrain.comm.topology import NodeMap


def on_pretend_nodes(comm, ranks_per_node):
    """Collective. The same ranks, treated as if each real node were several small ones."""
    return _placed(comm, lambda real: real.with_pretend_nodes(ranks_per_node))


def dealt_round_nodes(comm, nodes):
    """Collective. The same, as under a launcher that gives each node a rank in turn."""
    return _placed(comm, lambda real: NodeMap(real.members, real.nodes * nodes + real.local_ranks % nodes, real.hosts))


def _placed(comm, change):
    real = comm.split(0)._group
    group = Group(real.registry, real.mpi.Dup(), f"{real.context}/pretend", change(real.topology))
    real.registry.add(group)
    real.freed = True
    return Communicator(group)
