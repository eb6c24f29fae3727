"""The MPI library's own collectives, in pieces that it can count."""

from typing import Any

import numpy as np

from mpitrain.comm import mpi
from mpitrain.comm.buffers import Edges, as_bytes, counts_of, in_bytes, pieces, shares
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps, blocking
from mpitrain.comm.selection import least_bytes


def _run(call: Call, name: str, *arguments: Any, sent: int) -> Steps:
    """Libraries tune their blocking collectives far better, but those match only each other."""
    call.group.transports.messages.count(sent)
    if call.blocking:
        yield from blocking(getattr(call.group.mpi, name), *arguments)
    else:
        yield call.group.engine.track(getattr(call.group.mpi, f"I{name.lower()}")(*arguments))


def _operation(op: str) -> Any:
    return getattr(mpi, op.upper())


def can_reduce(dtype: np.dtype, op: str) -> bool:
    """Open MPI 4 saturates sums of 8 and 16 bits and compares unsigned numbers as signed, and long doubles vary."""
    return dtype.char not in "gG" and (dtype.itemsize >= 4 if op == "sum" else dtype.kind != "u")


def _flip_negatives(x: np.ndarray) -> np.ndarray:
    """Turns floats into integers of the same order, and back."""
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _as_ordered(x: np.ndarray, op: str) -> np.ndarray | None:
    """MPI's max and min keep or drop a NaN by its position, which differs between ranks. Here it wins."""
    if op == "sum" or x.dtype.kind != "f":
        return None
    return _flip_negatives(np.where(np.isnan(x), np.copysign(x, 1 if op == "max" else -1), x))


def all_reduce(call: Call, x: np.ndarray, op: str) -> Steps:
    if (ordered := _as_ordered(x, op)) is not None:
        yield from all_reduce(call, ordered, op)
        x[:] = _flip_negatives(ordered).view(x.dtype)
        return
    for piece in pieces(x, call.group.piece_limit):
        sent = least_bytes("all_reduce", piece.nbytes, call.group.size)
        yield from _run(call, "Allreduce", mpi.IN_PLACE, piece, _operation(op), sent=sent)


def reduce_scatter(call: Call, out: np.ndarray, x: np.ndarray, edges: Edges, op: str) -> Steps:
    group = call.group
    counts = counts_of(edges)
    ordered = _as_ordered(x, op)
    source = x if ordered is None else ordered
    total = np.empty(out.size, source.dtype)  # `out` may lie inside `x`, which MPI forbids
    if x.size <= group.piece_limit and min(counts) > 0:
        yield from _run(call, "Reduce_scatter", source, total, counts, _operation(op), sent=x.nbytes - out.nbytes)
    else:
        for owner, share in enumerate(shares(source, edges)):
            for start in range(0, share.size, group.piece_limit):
                cut = slice(start, start + group.piece_limit)
                target = total[cut] if owner == group.rank else None
                yield from _run(call, "Reduce", share[cut], target, _operation(op), owner, sent=share[cut].nbytes)
    out[:] = total if ordered is None else _flip_negatives(total).view(x.dtype)


def all_gather(call: Call, x: np.ndarray, edges: Edges) -> Steps:
    counts = counts_of(in_bytes(edges, x.itemsize))
    if max(counts) == x.nbytes:
        yield from broadcast(call, x, root=counts.index(x.nbytes))
    elif x.nbytes <= call.group.piece_limit:
        sent = least_bytes("all_gather", x.nbytes, call.group.size)
        yield from _run(call, "Allgatherv", mpi.IN_PLACE, [as_bytes(x), counts], sent=sent)
    else:
        for owner, share in enumerate(shares(x, edges)):
            yield from broadcast(call, share, owner)


def broadcast(call: Call, x: np.ndarray, root: int) -> Steps:
    for piece in pieces(as_bytes(x), call.group.piece_limit):
        yield from _run(call, "Bcast", piece, root, sent=piece.nbytes)


def all_to_all(call: Call, out: np.ndarray, x: np.ndarray, out_edges: Edges, edges: Edges) -> Steps:
    """Only for equal blocks, and arrays within the piece limit."""
    sent = least_bytes("all_to_all", x.nbytes, call.group.size)
    yield from _run(call, "Alltoall", as_bytes(x), as_bytes(out), sent=sent)
