"""Collectives through NCCL, for device arrays when every rank has a GPU of its own."""

from collections.abc import Callable
from typing import Any

from mpitrain.comm.algorithms import objects
from mpitrain.comm.buffers import Array, Edges, address, counts_of, share, shares, type_name
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps
from mpitrain.comm.selection import least_bytes
from mpitrain.comm.transports.memory import DeviceMemory
from mpitrain.comm.transports.nccl import library

TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")


def _codes(x: Array, op: str) -> tuple[int, int]:
    return getattr(library(), f"NCCL_{type_name(x.dtype).upper()}"), getattr(library(), f"NCCL_{op.upper()}")


def _is_even(edges: Edges) -> bool:
    return len(set(counts_of(edges))) == 1


def _launch(call: Call, collective: str, x: Array, issue: Callable[[Any, int], None]) -> Steps:
    """`issue` gets NCCL's communicator and the stream. What it issues is launched as one."""
    group = call.group
    memory = call.memory
    assert isinstance(memory, DeviceMemory)
    nccl = library()
    if group.nccl.memory is None:
        name = objects.pack(nccl.get_unique_id() if group.rank == 0 else None)
        name = yield from objects.broadcast_packed(call, name, root=0)
        yield from group.nccl.open(memory, objects.unpack(name), group.size, group.rank)
    group.transports.messages.count(least_bytes(collective, x.nbytes, group.size))
    with memory.selected():
        nccl.groupStart()
        try:
            issue(group.nccl.handle, memory.stream.ptr)
        finally:
            nccl.groupEnd()


def all_reduce(call: Call, x: Array, op: str) -> Steps:
    def issue(comm: Any, stream: int) -> None:
        comm.allReduce(address(x), address(x), x.size, *_codes(x, op), stream)

    return _launch(call, "all_reduce", x, issue)


def reduce_scatter(call: Call, out: Array, x: Array, edges: Edges, op: str) -> Steps:
    def issue(comm: Any, stream: int) -> None:
        if _is_even(edges):
            comm.reduceScatter(address(x), address(out), out.size, *_codes(x, op), stream)
            return
        for owner, part in enumerate(shares(x, edges)):
            if part.size:
                target = out if owner == call.group.rank else part  # Only the owner's is written.
                comm.reduce(address(part), address(target), part.size, *_codes(x, op), owner, stream)

    return _launch(call, "reduce_scatter", x, issue)


def all_gather(call: Call, x: Array, edges: Edges) -> Steps:
    def issue(comm: Any, stream: int) -> None:
        code = library().NCCL_UINT8
        if _is_even(edges):
            own = share(x, edges, call.group.rank)
            comm.allGather(address(own), address(x), own.nbytes, code, stream)
            return
        for owner, part in enumerate(shares(x, edges)):
            if part.size:
                comm.broadcast(address(part), address(part), part.nbytes, code, owner, stream)

    return _launch(call, "all_gather", x, issue)


def broadcast(call: Call, x: Array, root: int) -> Steps:
    def issue(comm: Any, stream: int) -> None:
        comm.broadcast(address(x), address(x), x.nbytes, library().NCCL_UINT8, root, stream)

    return _launch(call, "broadcast", x, issue)


def all_to_all(call: Call, out: Array, x: Array, out_edges: Edges, edges: Edges) -> Steps:
    def issue(comm: Any, stream: int) -> None:
        code = library().NCCL_UINT8
        for peer, (outgoing, incoming) in enumerate(zip(shares(x, edges), shares(out, out_edges), strict=True)):
            if outgoing.size:
                comm.send(address(outgoing), outgoing.nbytes, code, peer, stream)
            if incoming.size:
                comm.recv(address(incoming), incoming.nbytes, code, peer, stream)

    return _launch(call, "all_to_all", x, issue)
