"""Which algorithm carries out a collective, and what it costs a rank.

The collectives and the planner both ask here, so they cannot part. The rule reads only facts that all ranks
share, and nothing is timed at run time, so the same call adds in the same order in every run.
"""

from __future__ import annotations

from dataclasses import dataclass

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
TABLE_BYTES = 128 << 10
"""Up to here, over all ranks of a node, every rank reading all inputs beats a second round."""
CARGO_BYTES = 4 << 10
"""Up to here, an all-reduce travels inside the agreement's messages."""
SINGLE_COPY_BYTES = 1 << 20
"""From blocks of this size, an exchange in a node takes MPI's messages, which are copied once and not twice."""
PEERS_IN_FLIGHT = 4
"""In an exchange with every other rank."""


@dataclass(frozen=True)
class Traffic:
    """What a rank gives to MPI or NCCL. One of their collectives is one message of `least_bytes`."""

    messages: int = 0
    bytes: int = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.messages + other.messages, self.bytes + other.bytes)

    def __sub__(self, other: Traffic) -> Traffic:
        return Traffic(self.messages - other.messages, self.bytes - other.bytes)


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
    """One of mpi, nccl, ring, halving, tree, pairwise, shared and two_level.

    `blocking` says that all ranks may spin in MPI's blocking calls. Libraries tune those, while their
    non-blocking ones send far more than is needed, or one message to every rank.
    """
    if path == "nccl" and asked == "auto":
        return "nccl"
    if collective in ("all_to_all", "exchange", "rooted exchange"):
        return _for_exchange(collective, nodes, shared_memory and asked in ("auto", "shared"), path, asked)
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


def _for_exchange(collective: str, nodes: int, through_memory: bool, path: str, asked: str) -> str:
    """An "exchange" is an all-to-all of uneven blocks, and a "rooted exchange" a gather or a scatter.

    A second level saves no bytes, but leaves a rank one peer on each node.
    """
    if through_memory and nodes > 1 and collective != "rooted exchange":
        return "two_level"
    if through_memory and nodes == 1 and path == "host" and (collective != "all_to_all" or asked == "shared"):
        return "shared"
    return "mpi" if collective == "all_to_all" and path == "host" and asked in ("auto", "mpi") else "pairwise"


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
    return passes_of(collective) * nbytes * (ranks - 1) // ranks


def passes_of(collective: str) -> int:
    """An all-reduce is a reduce-scatter and an all-gather."""
    return 2 if collective == "all_reduce" else 1
