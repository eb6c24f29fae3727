"""The cores and memory that the kernel grants this process, through its affinity and its control groups."""

import contextlib
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cpu_quotas(root: Path = Path("/")) -> dict[str, Fraction]:
    """The cores' worth of time allowed to each control group that this process is in, by its folder."""
    settings = _settings(root, "cpu", version_1=["cpu.cfs_quota_us", "cpu.cfs_period_us"], version_2=["cpu.max"])
    return {str(folder): Fraction(quota, period) for folder, (quota, period) in settings if quota > 0}


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """The bytes allowed to each control group that this process is in."""
    for _, (limit,) in _settings(root, "memory", version_1=["memory.limit_in_bytes"], version_2=["memory.max"]):
        yield limit


def _settings(
    root: Path, controller: str, version_1: list[str], version_2: list[str]
) -> Iterator[tuple[Path, list[int]]]:
    """The numbers in these files, for this process's control group and each one above it that sets them."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        names = version_1 if controllers else version_2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # A container hides some levels, and "max" sets nothing.
                yield folder, [int(word) for name in names for word in (folder / name).read_text().split()]
