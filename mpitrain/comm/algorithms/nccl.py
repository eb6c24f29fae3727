"""Collectives through NCCL, for device arrays when every rank has a GPU of its own."""

import itertools
from collections.abc import Callable
from typing import Any

from mpitrain.comm.algorithms import objects
from mpitrain.comm.buffers import Array, Edges, address, as_bytes, shares, type_name
from mpitrain.comm.group import Collective
from mpitrain.comm.progress import Steps

TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")


def library() -> Any:
    from cupy.cuda import nccl

    return nccl


def _codes(x: Array, op: str) -> tuple[int, int]:
    return getattr(library(), f"NCCL_{type_name(x.dtype).upper()}"), getattr(library(), f"NCCL_{op.upper()}")


def _is_even(edges: Edges) -> bool:
    return len({stop - start for start, stop in itertools.pairwise(edges)}) == 1


def _launch(call: Collective, issue: Callable[[Any, int], None]) -> Steps:
    """`issue` gets NCCL's communicator and the stream. What it issues is launched as one."""
    group, nccl = call.group, library()
    if group.nccl is None:
        name = yield from objects.broadcast_packed(
            call, objects.pack(nccl.get_unique_id() if group.rank == 0 else 0), 0
        )
        group.nccl = yield from call.memory.run(nccl.NcclCommunicator, group.size, objects.unpack(name), group.rank)

    def grouped() -> None:
        import cupy

        nccl.groupStart()
        try:
            issue(group.nccl, cupy.cuda.get_current_stream().ptr)
        finally:
            nccl.groupEnd()

    yield from call.memory.run(grouped)


def all_reduce(call: Collective, x: Array, op: str) -> Steps:
    return _launch(call, lambda comm, stream: comm.allReduce(address(x), address(x), x.size, *_codes(x, op), stream))


def reduce_scatter(call: Collective, out: Array, x: Array, edges: Edges, op: str) -> Steps:
    def issue(comm: Any, stream: int) -> None:
        if _is_even(edges):
            comm.reduceScatter(address(x), address(out), out.size, *_codes(x, op), stream)
            return
        for owner, share in enumerate(shares(x, edges)):
            if share.size:
                target = out if owner == call.group.rank else share  # only the owner's is written
                comm.reduce(address(share), address(target), share.size, *_codes(x, op), owner, stream)

    return _launch(call, issue)


def all_gather(call: Collective, x: Array, edges: Edges) -> Steps:
    def issue(comm: Any, stream: int) -> None:
        parts, code = [as_bytes(share) for share in shares(x, edges)], library().NCCL_UINT8
        if _is_even(edges):
            comm.allGather(address(parts[call.group.rank]), address(x), parts[0].size, code, stream)
            return
        for owner, part in enumerate(parts):
            if part.size:
                comm.broadcast(address(part), address(part), part.size, code, owner, stream)

    return _launch(call, issue)


def broadcast(call: Collective, x: Array, root: int) -> Steps:
    code = library().NCCL_UINT8
    return _launch(call, lambda comm, stream: comm.broadcast(address(x), address(x), x.nbytes, code, root, stream))
