"""Picks how device arrays travel: the fastest path that all ranks have and that passes a check."""

import ctypes
import os

import numpy as np

from mpitrain.comm import gpus, splitting
from mpitrain.comm.algorithms import dispatch, nccl, objects
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import Group
from mpitrain.comm.transports.memory import DeviceMemory

PATHS = ("nccl", "direct", "staged")
CHECK_ELEMENTS = 300_007  # several pieces, and uneven shares


def mpi_is_cuda_aware() -> bool:
    """Asks the library whether it takes device pointers now, which being built for it does not settle."""
    from mpi4py import MPI

    library = ctypes.CDLL(MPI.__file__)
    return hasattr(library, "MPIX_Query_cuda_support") and bool(library.MPIX_Query_cuda_support())


def _has_nccl() -> bool:
    try:
        return bool(nccl.library().available)
    except ImportError:
        return False


def choose(group: Group) -> str:
    transports = group.transports
    members = group.members
    with objects.together(group):
        best = os.environ.get("MPITRAIN_DEVICE_PATH") or PATHS[0]
        if best not in PATHS:
            raise CommError(f"MPITRAIN_DEVICE_PATH must be one of {', '.join(PATHS)}, not {best!r}")
        try:
            device = transports.device(gpus.current())
            card = group.topology.hosts[group.rank], gpus.bus_id(device.index)
        except (ImportError, RuntimeError) as error:
            raise CommError(f"rank {group.rank} cannot use a GPU ({error}); run `mpitrain doctor`") from error
    if group.size == 1:
        return "GPU buffers: one rank, so nothing is sent"
    facts = objects.all_gather(group, "use_device", (PATHS.index(best), card, mpi_is_cuda_aware(), _has_nccl()))
    limits, cards, aware, with_nccl = zip(*facts, strict=True)
    allowed = PATHS[max(limits) :]
    transports.nccl_ranks = [ranks for ranks in transports.nccl_ranks if not ranks.issuperset(members)]

    not_direct = _obstacle("direct" in allowed, (all(aware), "this MPI is not CUDA-aware"))
    device.direct = not not_direct
    if device.direct and (not_direct := _self_check(group, device)):
        device.direct = False
    if not device.direct and (failure := _self_check(group, device)):
        raise CommError(f"staging GPU buffers through host memory does not work: {failure}")
    by_mpi = f"staged through pinned memory ({not_direct})" if not_direct else "passed straight to CUDA-aware MPI"

    own_cards = len(set(cards)) == group.size
    no_nccl = _obstacle("nccl" in allowed, (own_cards, "ranks share a GPU"), (all(with_nccl), "it is not installed"))
    if not no_nccl:
        transports.nccl_ranks.append(set(members))
        if not (no_nccl := _self_check(group, device)):
            return f"GPU buffers: collectives through NCCL; transfers {by_mpi}"
        transports.nccl_ranks.pop()
    return f"GPU buffers: {by_mpi}; no NCCL ({no_nccl})"


def _obstacle(allowed: bool, *needs: tuple[bool, str]) -> str | None:
    if not allowed:
        return "ruled out by MPITRAIN_DEVICE_PATH"
    return next((lack for met, lack in needs if not met), None)


def _self_check(group: Group, device: DeviceMemory) -> str | None:
    """Runs on a communicator of its own, which a failure on any rank aborts. All get one verdict."""
    trial = splitting.split(group, color=0, key=0)
    assert trial
    failure = None
    pattern = np.arange(CHECK_ELEMENTS, dtype=np.float32) % 251
    try:
        x = device.cupy.asarray(pattern + group.rank)
        trial.start("the check of a GPU path", lambda call: dispatch.all_reduce(call, x, "sum"), x=x)
        if not np.array_equal(x.get(), pattern * group.size + sum(range(group.size))):
            failure = "a wrong sum"
    except Exception as error:
        failure = repr(error)
        trial.abort(failure)
    failure = objects.all_reduce(group, "use_device", failure, lambda first, second: first or second)
    trial.freed = True
    return failure and f"its self-check gave {failure}"
