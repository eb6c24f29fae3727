"""Picks how device arrays travel: the first path that all ranks have and that passes a check.

Only one path serves at a time, since NCCL and a CUDA-aware MPI may deadlock each other. And MPI sees no device
pointer while NCCL works, since some libraries crash on one although they say that they take it.
"""

import ctypes
import os
from typing import NamedTuple

import numpy as np

from mpitrain.comm import gpus, splitting
from mpitrain.comm.algorithms import dispatch, objects
from mpitrain.comm.buffers import root_edges
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import Group
from mpitrain.comm.transports import nccl
from mpitrain.comm.transports.memory import DeviceMemory

PATHS = ("nccl", "direct", "staged")
RULED_OUT = "ruled out by MPITRAIN_DEVICE_PATH"
CHECK_ELEMENTS = 300_007
"""Several pieces, and uneven shares."""


class _Equipment(NamedTuple):
    """What a rank tells the root."""

    first_allowed: int
    card: tuple[str, str]
    has_nccl: bool
    cuda_aware: bool


def mpi_is_cuda_aware() -> bool:
    """Asks the library whether it takes device pointers now, which being built for it does not settle."""
    from mpi4py import MPI

    library = ctypes.CDLL(MPI.__file__)
    return hasattr(library, "MPIX_Query_cuda_support") and bool(library.MPIX_Query_cuda_support())


def choose(group: Group, stream_ordered: bool, half_sums: bool) -> str:
    with objects.together(group):
        first = os.environ.get("MPITRAIN_DEVICE_PATH") or PATHS[0]
        if first not in PATHS:
            raise CommError(f"MPITRAIN_DEVICE_PATH must be one of {', '.join(PATHS)}, not {first!r}")
        try:
            device = group.transports.device(gpus.current())
            card = group.topology.hosts[group.rank], gpus.bus_id(device.index)
        except (ImportError, RuntimeError) as error:
            raise CommError(f"rank {group.rank} cannot use a GPU ({error}); run `mpitrain doctor`") from error
    if group.size == 1:
        return "GPU buffers: one rank, so nothing is sent"
    own = _Equipment(PATHS.index(first), card, nccl.is_installed(), mpi_is_cuda_aware())
    everyone = objects.gather_to_root(group, "use_device", own)
    no_nccl, not_direct = objects.broadcast(group, "use_device", everyone and _obstacles(everyone))
    device.stream_ordered = False  # The checks must be able to fail without ending the job.
    description = _first_that_works(group, device, no_nccl, not_direct)
    device.stream_ordered = stream_ordered
    device.half_sums = half_sums
    return f"GPU buffers: {description}"


def _obstacles(ranks: list[_Equipment]) -> tuple[str | None, str | None]:
    """To NCCL, and to CUDA-aware MPI."""
    allowed = PATHS[max(rank.first_allowed for rank in ranks) :]
    no_nccl = not_direct = None
    if "nccl" not in allowed:
        no_nccl = RULED_OUT
    elif len({rank.card for rank in ranks}) < len(ranks):
        no_nccl = "ranks share a GPU"
    elif not all(rank.has_nccl for rank in ranks):
        no_nccl = "it is not installed"
    if "direct" not in allowed:
        not_direct = RULED_OUT
    elif not all(rank.cuda_aware for rank in ranks):
        not_direct = "this MPI is not CUDA-aware"
    return no_nccl, not_direct


def _first_that_works(group: Group, device: DeviceMemory, no_nccl: str | None, not_direct: str | None) -> str:
    transports = group.transports
    others = tuple(ranks for ranks in transports.nccl_ranks if not ranks.issuperset(group.members))
    device.direct = False
    if not no_nccl:
        transports.nccl_ranks = (*others, frozenset(group.members))
        if not (no_nccl := _self_check(group, device)):
            return "collectives through NCCL"
    transports.nccl_ranks = others
    if not not_direct:
        device.direct = True
        if not (not_direct := _self_check(group, device)):
            return f"passed straight to CUDA-aware MPI; no NCCL ({no_nccl})"
    device.direct = False
    if failure := _self_check(group, device):
        raise CommError(f"staging GPU buffers through host memory does not work: {failure}")
    return f"staged through pinned memory ({not_direct}); no NCCL ({no_nccl})"


def _self_check(group: Group, device: DeviceMemory) -> str | None:
    """Runs on a group of its own, which a failure on any rank aborts. All get one verdict."""
    trial = splitting.split(group, color=0, key=0)
    assert trial
    try:
        failure = _try_sum_and_transfer(trial, device)
    except Exception as error:
        failure = repr(error)
        trial.abort(failure)
    failure = objects.all_reduce(group, "use_device", failure, lambda first, second: first or second)
    trial.freed = True
    return failure and f"its self-check gave {failure}"


def _try_sum_and_transfer(trial: Group, device: DeviceMemory) -> str | None:
    pattern = np.arange(CHECK_ELEMENTS, dtype=np.float32) % 251
    previous, following = (trial.rank - 1) % trial.size, (trial.rank + 1) % trial.size
    x = device.cupy.asarray(pattern + trial.rank)
    outgoing = device.cupy.asarray(pattern + trial.rank)
    fetched, exchanged = (device.cupy.asarray(np.zeros_like(pattern)) for _ in range(2))
    edges = [root_edges(pattern.size, trial.size, peer) for peer in (previous, following)]
    what = "the check of a GPU path"
    trial.start(what, lambda call: dispatch.all_reduce(call, x, "sum"), x=x)
    trial.start(what, lambda call: dispatch.all_to_all(call, "rooted exchange", exchanged, outgoing, *edges), x=x)
    posted = trial.post(what, "keys", what, outgoing, following, wait=False)
    trial.fetch(what, "keys", what, fetched, previous, wait=True)
    posted.wait()
    if not all(np.array_equal(arrived.get(), pattern + previous) for arrived in (fetched, exchanged)):
        return "a wrong transfer"
    return None if np.array_equal(x.get(), pattern * trial.size + sum(range(trial.size))) else "a wrong sum"
