"""Collectives in two levels: through shared memory inside each node, and by messages between the nodes.

The ranks of a node divide the array, and each takes its part to the other nodes in its inter-node group. So
every byte crosses the network as seldom as it can, and all of a node's cores and adapters work at once.
`between` is the collective of the same name, which the inter-node group runs.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from mpitrain.comm.algorithms import shared
from mpitrain.comm.algorithms.portions import Portions, deal
from mpitrain.comm.buffers import Edges, even_edges, root_edges, share
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps, at_once
from mpitrain.comm.sums import fold
from mpitrain.comm.transports.regions import NOWHERE

Between = Callable[..., Steps]


def all_reduce(call: Call, x: np.ndarray, op: str, between: Between) -> Steps:
    window = shared.window_of(call)
    groups = call.group.topology.inter_node_groups
    edges = even_edges(x.size, groups) + (x.size,) * (window.size - groups)
    mine = share(x, edges, window.rank)
    if window.size > 1:
        yield from shared.reduce_scatter(call, mine, x, edges, op)
    if inter_node := inter_node_call(call):
        yield from between(inter_node, mine, op)
    if window.size > 1:
        yield from shared.all_gather(call, x, edges)


def broadcast(call: Call, x: np.ndarray, root: int, between: Between) -> Steps:
    window = shared.window_of(call)
    topology = call.group.topology
    groups = topology.inter_node_groups
    edges = even_edges(x.size, groups) + (x.size,) * (window.size - groups)
    on_roots_node = root in call.group.ranks_on_node
    if on_roots_node:
        yield from shared.all_gather(call, x, root_edges(x.size, window.size, int(topology.local_ranks[root])))
    if inter_node := inter_node_call(call):
        yield from between(inter_node, share(x, edges, window.rank), int(topology.nodes[root]))
    if not on_roots_node:
        yield from shared.all_gather(call, x, edges)


def reduce_scatter(call: Call, out: np.ndarray, x: np.ndarray, edges: Edges, op: str, between: Between) -> Steps:
    window = shared.window_of(call)
    portions = deal(call.group.topology, call.group.rank, edges)
    portion = yield from _reduce_in_node(call, x, portions, op)
    carries_own = portions.carried_edges == portions.owned_edges
    of_node = None if carries_own else np.empty(portions.owned_edges[-1], x.dtype)
    if inter_node := inter_node_call(call):
        total = out if of_node is None else share(of_node, portions.carried_edges, window.rank)
        yield from between(inter_node, total, portion, portions.node_edges, op)
    if of_node is not None:
        yield from shared.all_gather(_on_copies(call), of_node, portions.carried_edges)
        out[:] = share(of_node, portions.owned_edges, window.rank)


def all_gather(call: Call, x: np.ndarray, edges: Edges, between: Between) -> Steps:
    window = shared.window_of(call)
    portions = deal(call.group.topology, call.group.rank, edges)
    carried = share(x, edges, call.group.rank)
    if portions.carried_edges != portions.owned_edges:
        of_node = np.empty(portions.owned_edges[-1], x.dtype)
        share(of_node, portions.owned_edges, window.rank)[:] = carried
        yield from shared.all_gather(_on_copies(call), of_node, portions.owned_edges)
        carried = share(of_node, portions.carried_edges, window.rank)

    def gather_portion(portion: np.ndarray) -> Steps:
        if inter_node := inter_node_call(call):
            yield from between(inter_node, portion, carried, portions.node_edges)

    if call.place == NOWHERE:
        packed = np.empty_like(x)
        yield from gather_portion(share(packed, portions.edges, window.rank))
        yield from shared.all_gather(call, packed, portions.edges)
        for local_rank in range(window.size):
            for rows, values in portions.pairs(local_rank, share(packed, portions.edges, local_rank)):
                rows.of(x)[...] = values
        return
    inputs_are_read = window.barrier()
    portion = np.empty_like(share(x, portions.edges, window.rank))
    yield from gather_portion(portion)
    yield inputs_are_read
    for view in shared.views_of(call, x):
        for rows, values in portions.pairs(window.rank, portion):
            rows.of(view)[...] = values
        yield at_once
    yield window.barrier()


def _reduce_in_node(call: Call, x: np.ndarray, portions: Portions, op: str) -> Steps:
    """Gives this rank's portion, reduced over its node."""
    window = shared.window_of(call)
    if call.place == NOWHERE or window.size == 1:
        packed = np.empty_like(x)
        for local_rank in range(window.size):
            for rows, space in portions.pairs(local_rank, share(packed, portions.edges, local_rank)):
                space[...] = rows.of(x)
        portion = share(packed, portions.edges, window.rank)
        if window.size > 1:
            yield from shared.reduce_scatter(call, portion, packed, portions.edges, op)
        return portion
    portion = np.empty_like(share(x, portions.edges, window.rank))
    views = shared.views_of(call, x)
    for rows, space in portions.pairs(window.rank, portion):
        fold([space], [rows.of(view) for view in views], op)
    yield window.barrier()
    return portion


def _on_copies(call: Call) -> Call:
    return dataclasses.replace(call, place=NOWHERE)


def inter_node_call(call: Call) -> Call | None:
    group = call.group.inter_node
    if group is None:
        return None
    group.piece_limit = call.group.piece_limit
    return dataclasses.replace(call, group=group, place=NOWHERE)
