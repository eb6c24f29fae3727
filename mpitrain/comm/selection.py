"""Which algorithm carries out a collective, and what it costs a rank.

The collectives and the planner both ask here, so they cannot part. The rule reads only facts that all ranks
share, and nothing is timed at run time, so the same call adds in the same order in every run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

ALGORITHMS = ("auto", "mpi", "ring", "halving", "shared")
"""What a user may ask for."""
SMALL_ON_A_NODE = 32 << 10
"""Bytes up to which MPI's own blocking calls beat the shared window."""
SMALL_ON_A_NETWORK = 256 << 10
"""Bytes up to which an all-reduce or a broadcast is bound by latency, and a second level gains nothing."""
CHUNK_BYTES = 1 << 20
"""What a ring, a tree or a transfer sends at a time. From shares of this size, a ring's many hops are hidden."""
EAGER_BYTES = 63 << 10
"""Open MPI sends this much over TCP without a handshake."""
EAGER_UP_TO = 4 << 20
SUMMARY_BYTES = 345
"""One message of the agreement between nodes."""
HEADER_BYTES = 128
"""About what the offer and the answer of one transfer take together."""


@dataclass(frozen=True)
class Traffic:
    """What a rank gives to MPI or NCCL. One of their collectives is one message of `least_bytes`."""

    messages: int = 0
    bytes: int = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.messages + other.messages, self.bytes + other.bytes)

    def __sub__(self, other: Traffic) -> Traffic:
        return Traffic(self.messages - other.messages, self.bytes - other.bytes)


class Stage(NamedTuple):
    """One part of a collective, as its busiest rank sees it."""

    algorithm: str
    between_nodes: bool
    hops: int
    """Latencies that follow each other. For the libraries' own algorithms, a tree's are assumed."""
    messages: int
    bytes: int
    """Sent, or under `shared` read from other ranks."""


def choose(
    collective: str,
    nbytes: int,
    *,
    ranks: int,
    nodes: int,
    shared_memory: bool,
    blocking: bool,
    path: str = "host",
    asked: str = "auto",
) -> str:
    """One of mpi, nccl, ring, halving, tree, shared and two_level.

    `blocking` says that all ranks may spin in MPI's blocking calls. Libraries tune those, while their
    non-blocking ones send far more than is needed, or one message to every rank.
    """
    if path == "nccl" and asked == "auto":
        return "nccl"
    if asked in ("ring", "halving"):
        return "tree" if collective == "broadcast" else asked
    if path != "host":  # MPI's reductions crash on device buffers, or work on the host.
        return _by_messages(collective, nbytes, ranks)
    if asked == "mpi":
        return "mpi"
    in_node = "shared" if nodes == 1 else "two_level"
    if asked == "shared":
        return in_node if shared_memory else _by_messages(collective, nbytes, ranks)
    if shared_memory and nodes == 1:
        return "mpi" if blocking and nbytes <= SMALL_ON_A_NODE else "shared"
    if collective in ("all_reduce", "broadcast") and nbytes <= SMALL_ON_A_NETWORK:
        return "mpi"
    if shared_memory:
        return in_node
    return "mpi" if blocking else _by_messages(collective, nbytes, ranks)


def _by_messages(collective: str, nbytes: int, ranks: int) -> str:
    if collective == "broadcast":
        return "tree"
    return "ring" if nbytes >= ranks * CHUNK_BYTES else "halving"


def piece_bytes(nbytes: int, on_network: bool) -> int:
    """The longest message into which an exchange of `nbytes` in host memory is cut.

    On a slow link a handshake queues behind the other direction's data, and the two end up taking turns.
    Longer exchanges have enough chunks in flight to hide that.
    """
    return EAGER_BYTES if on_network and nbytes < EAGER_UP_TO else CHUNK_BYTES


def halvings(ranks: int) -> list[tuple[int, int]]:
    """For each round of recursive halving, the number of shares that a rank holds before it and after it."""
    rounds = []
    while ranks > 1:
        kept = -(-ranks // 2)
        rounds.append((ranks, kept))
        ranks = kept
    return rounds


def least_bytes(collective: str, nbytes: int, ranks: int) -> int:
    """What the busiest rank must send, whatever the algorithm."""
    if collective == "broadcast":
        return nbytes
    return _passes(collective) * nbytes * (ranks - 1) // ranks


def stages(
    collective: str, nbytes: int, *, nodes: int, ranks_per_node: int, blocking: bool = False, path: str = "host"
) -> list[Stage]:
    """All that one call runs by default, on a buffer of `nbytes` in even shares, in a group of equal nodes."""
    if nodes * ranks_per_node == 1:
        return []
    agreement = []
    if ranks_per_node > 1:
        agreement.append(Stage("shared", between_nodes=False, hops=min(nodes, 2), messages=0, bytes=0))
    if rounds := len(halvings(nodes)):
        sent = rounds * SUMMARY_BYTES
        agreement.append(Stage("agreement", between_nodes=True, hops=rounds, messages=rounds, bytes=sent))
    if collective == "barrier" or not nbytes:
        return agreement
    return agreement + _data_stages(collective, nbytes, nodes, ranks_per_node, blocking, path)


def traffic_of(parts: Iterable[Stage]) -> Traffic:
    return sum((Traffic(part.messages, part.bytes) for part in parts if part.algorithm != "shared"), Traffic())


def transfer(nbytes: int) -> Traffic:
    """Of a rank that posts an array and fetches another: an offer, the chunks, and an answer."""
    return Traffic(messages=2 + math.ceil(nbytes / CHUNK_BYTES), bytes=nbytes + HEADER_BYTES)


def _passes(collective: str) -> int:
    """An all-reduce is a reduce-scatter and an all-gather."""
    return 2 if collective == "all_reduce" else 1


def _data_stages(collective: str, nbytes: int, nodes: int, per_node: int, blocking: bool, path: str) -> list[Stage]:
    ranks = nodes * per_node
    passes = _passes(collective)
    rounds = len(halvings(ranks))
    sent = least_bytes(collective, nbytes, ranks)
    on_network = nodes > 1 and path == "host"
    algorithm = choose(
        collective, nbytes, ranks=ranks, nodes=nodes, shared_memory=per_node > 1, blocking=blocking, path=path
    )
    if algorithm in ("shared", "two_level"):
        read = least_bytes(collective, nbytes, per_node)
        inside = Stage("shared", between_nodes=False, hops=2 * passes, messages=0, bytes=read)
        if algorithm == "shared":
            return [inside]
        return [inside, *_data_stages(collective, nbytes // per_node, nodes, 1, blocking, path)]
    if algorithm == "nccl" and nodes > 1 and per_node > 1:  # NCCL is taken to cross between nodes once.
        read = least_bytes(collective, nbytes, per_node)
        inside = Stage("nccl", between_nodes=False, hops=passes * len(halvings(per_node)), messages=0, bytes=read)
        return [inside, *_data_stages(collective, nbytes // per_node, nodes, 1, blocking, path)]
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
    return [Stage(algorithm, between_nodes=nodes > 1, hops=hops, messages=messages, bytes=sent)]
