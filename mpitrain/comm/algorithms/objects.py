"""Collectives on Python objects, pickled, and the sharing of errors that is built on them.

`what` names the call for the agreement and the watchdog.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpitrain.comm.agreement import Cargo
from mpitrain.comm.algorithms import native
from mpitrain.comm.buffers import edges_from, even_edges, shares
from mpitrain.comm.group import Call, Group, nothing_more
from mpitrain.comm.progress import Steps, interleave
from mpitrain.errors import MpitrainError

PEERS_AT_A_TIME = 32


def pack(obj: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8)


def unpack(packed: np.ndarray) -> Any:
    return pickle.loads(packed.data)


def broadcast(group: Group, what: str, obj: Any, root: int = 0) -> Any:
    if _is_alone(group):
        return obj
    packed = pack(obj if group.rank == root else None)
    packed = group.result(what, lambda call: broadcast_packed(call, packed, root))
    return obj if group.rank == root else unpack(packed)


def broadcast_packed(call: Call, packed: np.ndarray, root: int) -> Steps:
    length = np.array([packed.size], np.int64)
    yield from native.broadcast(call, length, root)
    packed = packed if call.group.rank == root else np.empty(length[0], np.uint8)
    yield from native.broadcast(call, packed, root)
    return packed


def all_gather(group: Group, what: str, obj: Any) -> list[Any]:
    if _is_alone(group):
        return [obj]
    packed = pack(obj)

    def work(call: Call) -> Steps:
        lengths = np.full(group.size, packed.size, np.int64)
        yield from native.all_gather(call, lengths, even_edges(group.size, group.size))
        edges = edges_from(lengths.tolist())
        joined = np.empty(edges[-1], np.uint8)
        parts = shares(joined, edges)
        parts[group.rank][:] = packed
        yield from native.all_gather(call, joined, edges)
        return parts

    return [unpack(part) for part in group.result(what, work)]


def all_reduce(group: Group, what: str, obj: Any, combine: Callable[[Any, Any], Any]) -> Any:
    if _is_alone(group):
        return obj
    own = pack(obj)
    return unpack(group.result(what, lambda call: all_reduce_packed(call, own, combine)))


def all_reduce_packed(call: Call, total: np.ndarray, combine: Callable[[Any, Any], Any]) -> Steps:
    """Up a binomial tree, in which the lower ranks' value is always on the left, and then down again."""
    group = call.group
    distance = 1
    while distance < group.size and not group.rank & distance:
        if group.rank + distance < group.size:
            theirs = yield from _receive(call, group.rank + distance)
            total = pack(combine(unpack(total), unpack(theirs)))
        distance *= 2
    if group.rank:
        yield from _send(call, total, group.rank - distance)
    return (yield from broadcast_packed(call, total, 0))


def gather_to_root(group: Group, what: str, obj: Any) -> list[Any] | None:
    """Straight to the root, so that no other rank carries more than its own."""
    if _is_alone(group):
        return [obj]
    if group.rank:
        packed = pack(obj)
        return group.result(what, lambda call: _send(call, packed, 0))
    others = range(1, group.size)
    arrived = {}

    def take(call: Call, rank: int) -> Steps:
        arrived[rank] = yield from _receive(call, rank)

    group.result(what, lambda call: interleave((take(call, rank) for rank in others), PEERS_AT_A_TIME))
    return [obj, *(unpack(arrived.pop(rank)) for rank in others)]


def scatter_from_root(group: Group, what: str, objs: Sequence[Any]) -> Any:
    if _is_alone(group):
        return objs[0]
    if group.rank:
        return unpack(group.result(what, lambda call: _receive(call, 0)))
    others = range(1, group.size)
    packed = {rank: pack(objs[rank]) for rank in others}
    group.result(what, lambda call: interleave((_send(call, packed[rank], rank) for rank in others), PEERS_AT_A_TIME))
    return objs[0]


@contextmanager
def together(group: Group) -> Iterator[None]:
    """If the body raises MpitrainError or OSError on any rank, all raise the lowest such rank's error."""
    failure = None
    try:
        yield
    except MpitrainError as error:
        failure = error
    except OSError as error:
        failure = MpitrainError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        failure.__cause__ = error
    lowest = Cargo(np.array([group.size if failure is None else group.rank]), "min")
    if not _is_alone(group):
        group.start("together", nothing_more, cargo=lowest)
    if lowest.total[0] < group.size:
        shared = broadcast(group, "together", failure, root=int(lowest.total[0]))
        vars(shared)["raised_on"] = group.context  # Clean-up in this group may then be collective.
        raise shared


def _is_alone(group: Group) -> bool:
    group.check_usable()
    return group.size == 1


def _send(call: Call, packed: np.ndarray, to: int) -> Steps:
    yield from call.send(np.array([packed.size], np.int64), to)
    yield from call.send(packed, to)


def _receive(call: Call, source: int) -> Steps:
    length = np.empty(1, np.int64)
    yield from call.receive(length, source)
    packed = np.empty(length[0], np.uint8)
    yield from call.receive(packed, source)
    return packed
