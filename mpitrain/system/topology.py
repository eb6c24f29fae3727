"""Which cores share memory and caches, as Linux tells it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

CPUS = Path("/sys/devices/system/cpu")


class CorePlace(NamedTuple):
    """In this order, neighbours share the most. What Linux does not tell counts as shared by all."""

    numa_node: int
    cache: int
    """The first core that shares its last cache."""
    physical: int
    """The first of its hardware threads."""
    core: int


def first_listed(folder: Path, pattern: str) -> int:
    """From the last of such files, which hold lists like 0-7,96-103."""
    files = sorted(folder.glob(pattern))
    return int(files[-1].read_text().replace("-", ",").split(",")[0]) if files else 0


def place_of(core: int) -> CorePlace:
    folder = CPUS / f"cpu{core}"
    node = next((int(path.name.removeprefix("node")) for path in folder.glob("node[0-9]*")), 0)
    cache = first_listed(folder, "cache/index*/shared_cpu_list")
    return CorePlace(node, cache, first_listed(folder, "topology/thread_siblings_list"), core)


def in_order(cores: Iterable[int]) -> list[CorePlace]:
    return sorted(map(place_of, cores))
