"""An all-to-all in two levels, so that a rank's messages grow with the nodes and not with the ranks.

Every rank has a carrier on each node. A block goes through shared memory to its receiver's
carrier on the sender's node, with all others for that node in one message to the carrier there, and through shared
memory to its receiver.
"""

import dataclasses

import numpy as np

from mpitrain.comm.algorithms import pairwise, shared, two_level
from mpitrain.comm.buffers import Edges, edges_from
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps
from mpitrain.comm.transports.memory import DeviceMemory


def all_to_all(call: Call, out: np.ndarray, x: np.ndarray, out_edges: Edges, edges: Edges) -> Steps:
    if isinstance(call.memory, DeviceMemory):
        staged = yield from call.memory.download(x)
        arrived = call.memory.pinned_like(out)
        on_host = dataclasses.replace(call, memory=call.group.transports.host)
        yield from all_to_all(on_host, arrived, staged, out_edges, edges)
        yield from call.memory.upload(out, arrived)
        return
    group = call.group
    topology = group.topology
    carriers = topology.carriers
    neighbours = len(group.neighbours)
    sent = np.diff(edges)
    by_carrier = topology.by_node[np.argsort(carriers[topology.by_node], kind="stable")]
    carried = by_carrier[carriers[by_carrier] == group.local_rank]
    is_ward = carriers[group.ranks_on_node] == group.local_rank
    is_own_carrier = np.arange(neighbours) == carriers[group.rank]

    # A carrier learns the length of each block that it takes out, [neighbour, receiver], and in, [ward, sender].
    per_carrier = np.bincount(carriers, minlength=neighbours)
    outgoing = yield from _in_node(call, sent[by_carrier], per_carrier, np.full(neighbours, len(carried)))
    outgoing = outgoing.reshape(neighbours, len(carried))
    expected = np.diff(out_edges)[topology.by_node]
    incoming = yield from _in_node(call, expected, is_own_carrier * group.size, is_ward * group.size)
    incoming = incoming.reshape(-1, group.size)

    blocks = _rearranged(x, sent, by_carrier)
    blocks = yield from _in_node(call, blocks, _totals(carriers, sent, neighbours), outgoing.sum(axis=1))
    if inter_node := two_level.inter_node_call(call):
        blocks = yield from _between_nodes(call, inter_node, blocks, carried, outgoing, incoming)
    to_wards = np.zeros(neighbours, np.int64)
    to_wards[is_ward] = incoming.sum(axis=1)
    yield from shared.all_to_all(call, out, blocks, _edges(is_own_carrier * out.size), _edges(to_wards))


def _between_nodes(
    call: Call, inter_node: Call, blocks: np.ndarray, carried: np.ndarray, outgoing: np.ndarray, incoming: np.ndarray
) -> Steps:
    """Takes blocks by neighbour and then receiver, and gives them by ward and then sender."""
    topology = call.group.topology
    by_receiver = np.arange(outgoing.size).reshape(outgoing.shape).T.ravel()
    blocks = _rearranged(blocks, outgoing.ravel(), by_receiver)
    to_nodes = _totals(topology.nodes[carried], outgoing.sum(axis=0), topology.node_count)
    from_nodes = _totals(topology.nodes[topology.by_node], incoming.sum(axis=0), topology.node_count)
    arrived = np.empty(incoming.sum(), blocks.dtype)
    yield from pairwise.all_to_all(inter_node, arrived, blocks, _edges(from_nodes), _edges(to_nodes))
    wards, places = np.indices(incoming.shape).reshape(2, -1)
    senders = topology.by_node[places]
    arrival = np.lexsort((places, wards, topology.nodes[senders]))
    return _rearranged(arrived, incoming.ravel()[arrival], np.lexsort((senders[arrival], wards[arrival])))


def _in_node(call: Call, x: np.ndarray, sent: np.ndarray, expected: np.ndarray) -> Steps:
    out = np.empty(expected.sum(), x.dtype)
    yield from shared.all_to_all(call, out, x, _edges(expected), _edges(sent))
    return out


def _rearranged(x: np.ndarray, lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The blocks of those lengths, in that order."""
    stops = np.cumsum(lengths)[order]
    starts = stops - lengths[order]
    blocks = [x[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return np.concatenate(blocks, out=np.empty_like(x))


def _totals(bins: np.ndarray, lengths: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(bins, lengths, count).astype(np.int64)


def _edges(lengths: np.ndarray) -> Edges:
    return edges_from(lengths.tolist())
