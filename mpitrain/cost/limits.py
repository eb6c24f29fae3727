"""How much memory a rank may use: what the job was granted, never what is free, so that each start sees the same."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from mpitrain.comm import Communicator
from mpitrain.kernels import Kernels
from mpitrain.slurm import allocation
from mpitrain.system import cgroups

USABLE = 0.95
"""The rest is for the system, and for batches that are larger than the typical one."""


def node_bytes(root: Path = Path("/"), environment: Mapping[str, str] = os.environ) -> int:
    """Rounded down a little, since nodes of one make differ by a few pages."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    size = min([installed, *cgroups.memory_limits(root), *allocation.memory_limits(environment)])
    return size - size % (1 << max(size.bit_length() - 7, 0))


def host_limit(comm: Communicator) -> int:
    """Collective: the least of the host's memory that any rank has."""
    return int(USABLE * comm.all_reduce_object(node_bytes() // comm.local_size, min))


def rank_limit(comm: Communicator, kernels: Kernels) -> int:
    """Collective: the same, but of the device if there is one."""
    if device_bytes := getattr(kernels, "memory_bytes", 0):
        return int(USABLE * comm.all_reduce_object(device_bytes, min))
    return host_limit(comm)
