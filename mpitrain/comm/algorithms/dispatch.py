"""Hands each collective to the algorithm that `selection` names, and does what all need: means, and 16-bit floats."""

import dataclasses

import numpy as np

from mpitrain.comm import selection
from mpitrain.comm.algorithms import halving, native, nccl, pairwise, relaying, ring, shared, tree, two_level
from mpitrain.comm.buffers import Array, Edges, copy, is_half, overlap, share, type_name
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps
from mpitrain.comm.transports.memory import DeviceMemory
from mpitrain.comm.transports.regions import NOWHERE

ONE_LEVEL = {"mpi": native, "nccl": nccl, "ring": ring, "halving": halving, "tree": tree, "shared": shared}
EXCHANGES = {"mpi": native, "nccl": nccl, "pairwise": pairwise, "shared": shared, "two_level": relaying}


def all_reduce(call: Call, x: Array, op: str) -> Steps:
    memory = call.memory
    x = _numeric(x)
    if not x.size:
        return
    if _needs_widening(call, x, op):
        call, wide = _widen(call, x)
        yield from all_reduce(call, wide, op)
        memory.run(copy, x, wide)
    elif op == "mean":
        yield from all_reduce(call, x, "sum")
        memory.run(np.divide, x, call.group.size, out=x)
    elif isinstance(memory, DeviceMemory) and x.nbytes <= selection.SMALL_ON_A_NODE and not call.group.uses_nccl():
        staged = yield from memory.download(x)  # Otherwise every hop would wait for the GPU.
        yield from all_reduce(dataclasses.replace(call, memory=call.group.transports.host), staged, op)
        yield from memory.upload(x, staged)
    elif (algorithm := _choose(call, "all_reduce", x, op)) == "two_level":
        yield from two_level.all_reduce(call, x, op, between=all_reduce)
    else:
        yield from ONE_LEVEL[algorithm].all_reduce(call, x, op)


def reduce_scatter(call: Call, out: Array, x: Array, edges: Edges, op: str) -> Steps:
    memory = call.memory
    out = _numeric(out)
    x = _numeric(x)
    if not x.size:
        return
    if _needs_widening(call, x, op):
        call, wide = _widen(call, x)
        total = share(wide, edges, call.group.rank)
        yield from reduce_scatter(call, total, wide, edges, op)
        memory.run(copy, out, total)
    elif op == "mean":
        yield from reduce_scatter(call, out, x, edges, "sum")
        memory.run(np.divide, out, call.group.size, out=out)
    elif (algorithm := _choose(call, "reduce_scatter", x, op)) == "two_level":
        yield from two_level.reduce_scatter(call, out, x, edges, op, between=reduce_scatter)
    else:
        yield from ONE_LEVEL[algorithm].reduce_scatter(call, out, x, edges, op)


def all_gather(call: Call, out: Array, x: Array, edges: Edges) -> Steps:
    if not out.size:
        return
    call.memory.run(copy, share(out, edges, call.group.rank), x)
    if (algorithm := _choose(call, "all_gather", out)) == "two_level":
        yield from two_level.all_gather(call, out, edges, between=all_gather)
    else:
        yield from ONE_LEVEL[algorithm].all_gather(call, out, edges)


def broadcast(call: Call, x: Array, root: int) -> Steps:
    if not x.size:
        return
    if (algorithm := _choose(call, "broadcast", x)) == "two_level":
        yield from two_level.broadcast(call, x, root, between=broadcast)
    else:
        yield from ONE_LEVEL[algorithm].broadcast(call, x, root)


def all_to_all(call: Call, collective: str, out: Array, x: Array, out_edges: Edges, edges: Edges) -> Steps:
    """`collective` is the kind of exchange, as `selection` names it."""
    if collective == "all_to_all" and not x.size:
        return
    if overlap(out, x):
        x = call.memory.run(x.copy)
    yield from EXCHANGES[_choose(call, collective, x)].all_to_all(call, out, x, out_edges, edges)


def _choose(call: Call, collective: str, x: Array, op: str | None = None) -> str:
    group = call.group
    path = "host"
    if isinstance(call.memory, DeviceMemory):
        nccl_can = op is None or type_name(x.dtype) in nccl.TYPES
        path = "nccl" if nccl_can and group.uses_nccl() else "direct" if call.memory.direct else "staged"
    algorithm = selection.choose(
        collective,
        x.nbytes,
        ranks=group.size,
        nodes=group.topology.node_count,
        shared_memory=group.window is not None,
        blocking=call.blocking,
        path=path,
        asked=call.algorithm,
    )
    if algorithm == "mpi" and op and not native.can_reduce(x.dtype, op):
        return "halving"
    if algorithm == "mpi" and collective == "all_to_all" and x.nbytes > group.piece_limit:
        return "pairwise"
    return algorithm


def _is_on_nccl(call: Call) -> bool:
    return isinstance(call.memory, DeviceMemory) and call.algorithm == "auto" and call.group.uses_nccl()


def _needs_widening(call: Call, x: Array, op: str) -> bool:
    """NCCL rounds a 16-bit sum at every hop, which two ranks have only one of."""
    if not is_half(x.dtype):
        return False
    if op == "sum" and isinstance(call.memory, DeviceMemory) and _is_on_nccl(call):
        return not (call.memory.half_sums or call.group.size == 2)
    return True


def _widen(call: Call, x: Array) -> tuple[Call, Array]:
    """A float32 copy, and the call that goes with it. The total is then rounded only once."""
    return dataclasses.replace(call, place=NOWHERE), call.memory.run(x.astype, np.float32)


def _numeric(x: Array) -> Array:
    return x.view(np.uint8) if x.dtype.kind == "b" else x
