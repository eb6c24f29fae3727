"""The hops, messages and bytes that a collective costs a rank, under the algorithm that `comm.selection` picks."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from mpitrain.comm.selection import (
    CARGO_BYTES,
    CHUNK_BYTES,
    PEERS_IN_FLIGHT,
    SINGLE_COPY_BYTES,
    TABLE_BYTES,
    Traffic,
    choose,
    halvings,
    least_bytes,
    passes_of,
    piece_bytes,
)

CONSENSUS_BYTES = 345
"""One message of the agreement between nodes."""
CHECK_BYTES = 8
"""What the agreement carries to check the counts of an "exchange", which is an all-to-all of uneven blocks."""
HEADER_BYTES = 151
"""About what the offer and the answer of one transfer take together."""


class Phase(NamedTuple):
    """One part of a collective, as its busiest rank sees it."""

    algorithm: str
    between_nodes: bool
    hops: int
    """Latencies that follow each other. For the libraries' own algorithms, a tree's are assumed."""
    messages: int
    bytes: int
    """Sent, or under `shared` read from other ranks."""


def phases(
    collective: str, nbytes: int, *, nodes: int, ranks_per_node: int, blocking: bool = False, path: str = "host"
) -> list[Phase]:
    """All that one call runs by default, on a buffer of `nbytes` in even shares, in a group of equal nodes."""
    if nodes * ranks_per_node == 1:
        return []
    is_cargo = path == "host" and collective == "all_reduce" and nbytes <= CARGO_BYTES
    on_table = nbytes if collective == "all_gather" else nbytes * ranks_per_node
    at_table = path == "host" and nodes == 1 and on_table <= TABLE_BYTES and collective != "exchange"
    agreement = []
    if ranks_per_node > 1:
        read = on_table if is_cargo or at_table else 0
        agreement.append(Phase("shared", between_nodes=False, hops=min(nodes, 2), messages=0, bytes=read))
    if rounds := len(halvings(nodes)):
        sent = rounds * (CONSENSUS_BYTES + nbytes * is_cargo + CHECK_BYTES * (collective == "exchange"))
        hops = rounds + (nodes.bit_count() > 1)
        agreement.append(Phase("agreement", between_nodes=True, hops=hops, messages=rounds, bytes=sent))
    if collective == "barrier" or not nbytes or is_cargo or at_table:
        return agreement
    if collective in ("all_to_all", "exchange"):
        return agreement + _all_to_all_phases(collective, nbytes, nodes, ranks_per_node, path)
    return agreement + _data_phases(collective, nbytes, nodes, ranks_per_node, blocking, path)


def traffic_of(parts: Iterable[Phase]) -> Traffic:
    return sum((Traffic(part.messages, part.bytes) for part in parts if part.algorithm != "shared"), Traffic())


def transfer(nbytes: int) -> Traffic:
    """A rank that posts an array and fetches another sends an offer, the chunks, and an answer."""
    return Traffic(messages=2 + math.ceil(nbytes / CHUNK_BYTES), bytes=nbytes + HEADER_BYTES)


def _data_phases(collective: str, nbytes: int, nodes: int, per_node: int, blocking: bool, path: str) -> list[Phase]:
    ranks = nodes * per_node
    passes = passes_of(collective)
    rounds = len(halvings(ranks))
    sent = least_bytes(collective, nbytes, ranks)
    on_network = nodes > 1 and path == "host"
    algorithm = choose(
        collective, nbytes, ranks=ranks, nodes=nodes, shared_memory=per_node > 1, blocking=blocking, path=path
    )
    if algorithm in ("shared", "two_level"):
        read = least_bytes(collective, nbytes, per_node)
        inside = Phase("shared", between_nodes=False, hops=2 * passes, messages=0, bytes=read)
        if algorithm == "shared":
            return [inside]
        return [inside, *_data_phases(collective, nbytes // per_node, nodes, 1, blocking, path)]
    if algorithm == "nccl" and nodes > 1 and per_node > 1:  # NCCL is taken to cross between nodes once.
        read = least_bytes(collective, nbytes, per_node)
        inside = Phase("nccl", between_nodes=False, hops=passes * len(halvings(per_node)), messages=0, bytes=read)
        return [inside, *_data_phases(collective, nbytes // per_node, nodes, 1, blocking, path)]
    if algorithm in ("mpi", "nccl"):
        hops = passes * rounds
        messages = 1
    elif algorithm == "tree":
        children = min(ranks - 1, 2)
        hops = ranks.bit_length() - 1
        messages = children * math.ceil(nbytes / CHUNK_BYTES)
        sent = children * nbytes
    elif algorithm == "ring":
        share = nbytes // ranks
        piece = piece_bytes(share, on_network)
        chunks, rest = divmod(share, CHUNK_BYTES)
        hops = passes * (ranks - 1)
        messages = hops * (chunks * math.ceil(CHUNK_BYTES / piece) + math.ceil(rest / piece))
    else:
        exchanges = [nbytes * (held - kept) // ranks for held, kept in halvings(ranks)]
        hops = passes * rounds
        messages = passes * sum(math.ceil(size / piece_bytes(size, on_network)) for size in exchanges)
    return [Phase(algorithm, between_nodes=nodes > 1, hops=hops, messages=messages, bytes=sent)]


def _all_to_all_phases(collective: str, nbytes: int, nodes: int, per_node: int, path: str) -> list[Phase]:
    """Every block has one receiver, so all that is meant for other nodes crosses the network, whatever the levels."""
    ranks = nodes * per_node
    algorithm = choose(
        collective, nbytes, ranks=ranks, nodes=nodes, shared_memory=per_node > 1, blocking=False, path=path
    )
    if algorithm == "shared" and nbytes // ranks < SINGLE_COPY_BYTES:
        return [Phase("shared", between_nodes=False, hops=2, messages=0, bytes=least_bytes(collective, nbytes, ranks))]
    leaving = least_bytes("all_to_all", nbytes, nodes)
    if algorithm in ("mpi", "nccl"):
        staying = least_bytes("all_to_all", nbytes, ranks) - leaving
        inside = Phase(algorithm, between_nodes=False, hops=1, messages=int(nodes == 1), bytes=staying)
        between = Phase(algorithm, between_nodes=True, hops=len(halvings(nodes)), messages=1, bytes=leaving)
        return [inside] * (per_node > 1) + [between] * (nodes > 1)
    parties = nodes if algorithm == "two_level" else ranks
    pairwise = Phase(
        "pairwise",
        between_nodes=nodes > 1,
        hops=math.ceil((parties - 1) / PEERS_IN_FLIGHT),
        messages=(parties - 1) * math.ceil(nbytes // parties / CHUNK_BYTES),
        bytes=least_bytes("all_to_all", nbytes, parties),
    )
    if algorithm != "two_level":
        return [pairwise]
    read = least_bytes("all_to_all", nbytes, per_node)
    return [Phase("shared", between_nodes=False, hops=8, messages=0, bytes=read), pairwise]
