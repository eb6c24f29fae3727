"""Memory that the ranks of a node share, as a mapped file with a part for each.

MPI's windows are not used. Some of a site's settings forbid them, and freeing one is collective and leaves its
arrays dangling, whereas a mapping goes when the last rank drops its last view.
"""

import contextlib
import mmap
import os
import secrets
import shutil
from array import array
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm import mpi

SHARED_FOLDER = "/dev/shm"
SPARE_BYTES = 32 << 20
"""MPI needs some of the folder itself."""


class Mapping(NamedTuple):
    name: bytes
    """The same on all nodes."""
    memory: np.ndarray
    stride: int
    """From one rank's part to the next."""


def free_bytes() -> int:
    try:
        return shutil.disk_usage(SHARED_FOLDER).free
    except OSError:
        return 0


def map_shared(handle: Any, neighbours: list[int], local_rank: int, nbytes: int, kind: str) -> Mapping | None:
    """Collective over `handle`. Gives zeros on all ranks, or None on all.

    It takes the pages now, since touching one that a full folder cannot back kills the process.
    """
    stride = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    total = stride * len(neighbours)
    name = handle.bcast(secrets.token_bytes(8))
    path = os.path.join(SHARED_FOLDER, f"mpitrain-{kind}-{name.hex()}-{neighbours[0]}")
    memory = None
    with contextlib.ExitStack() as stack:
        descriptor = _open_on_all(stack, handle, path, total, creates=local_rank == 0)
        if descriptor is None:
            return None
        with contextlib.suppress(OSError):
            os.posix_fallocate(descriptor, local_rank * stride, stride)  # Its own part then lies near a rank's core.
            if free_bytes() >= SPARE_BYTES:  # Other groups of this node may be taking theirs.
                memory = np.frombuffer(mmap.mmap(descriptor, total), np.uint8)
    if not _on_all(handle, memory is not None) or memory is None:
        return None
    return Mapping(name, memory, stride)


def _open_on_all(stack: contextlib.ExitStack, handle: Any, path: str, nbytes: int, creates: bool) -> int | None:
    """Only one rank creates the file, so a rank that finds it has proved that it sees the same folder.

    Containers of one host may each have a folder of their own.
    """
    descriptor = None
    if creates and free_bytes() >= nbytes + SPARE_BYTES:
        with contextlib.suppress(OSError):
            created = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            stack.callback(os.close, created)
            os.ftruncate(created, nbytes)
            descriptor = created
    handle.Barrier()
    if not creates:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
    opened = _on_all(handle, descriptor is not None)
    if creates:
        with contextlib.suppress(OSError):
            os.unlink(path)  # It holds no page yet, so a killed job leaves nothing behind.
    return descriptor if opened else None


def _on_all(handle: Any, holds: bool) -> bool:
    vote = array("i", [holds])
    handle.Allreduce(mpi.IN_PLACE, vote, mpi.MIN)
    return bool(vote[0])
