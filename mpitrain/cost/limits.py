"""How much memory a rank may use: what the job was granted, never what is free, so that each start sees the same."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from mpitrain.comm import Communicator
from mpitrain.kernels import Kernels

USABLE = 0.95
"""The rest is for the system, and for batches that are larger than the typical one."""


def cgroup_limits(root: Path) -> Iterator[int]:
    """Of this process's control group and those above it, in either version."""
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such level in a container; or "max"
                yield int((root / "sys/fs/cgroup" / mount / folder / name).read_text())


def slurm_limits(environment: Mapping[str, str]) -> Iterator[int]:
    """Not every site enforces these with a control group. To Slurm, 0 means the whole node."""
    for names in (["SLURM_MEM_PER_NODE"], ["SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"]):
        size = 1 << 20
        for name in names:
            size *= int(environment[name]) if environment.get(name, "").isdecimal() else 0
        if size:
            yield size


def node_bytes(root: Path = Path("/"), environment: Mapping[str, str] = os.environ) -> int:
    """Rounded down a little, since nodes of one make differ by a few pages."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    size = min([installed, *cgroup_limits(root), *slurm_limits(environment)])
    return size - size % (1 << max(size.bit_length() - 7, 0))


def rank_limit(comm: Communicator, kernels: Kernels) -> int:
    """Collective: the least that any rank has, on the device if there is one."""
    own = getattr(kernels, "memory_bytes", 0) or node_bytes() // comm.local_size
    return int(USABLE * min(comm.gather_objects(own)))
