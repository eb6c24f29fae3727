"""Times this library's calls, and finds out which network carries them."""

import contextlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from mpitrain.comm import Communicator

LARGE_BYTES = 8 << 20
LARGE_REPEATS = 3
SMALL_REPEATS = 40


def probe(comm: Communicator) -> dict[str, Any]:
    """Collective. Links are those from rank 0 to one rank on its host, and to one on another."""
    if comm.size == 1:
        return {"links": [], "all_reduce": None}
    peers = {comm.hosts[rank] == comm.hosts[0]: rank for rank in range(comm.size - 1, 0, -1)}
    x = comm.allocate(LARGE_BYTES // 4, np.float32)
    return {
        "links": [_link(comm, peer) for peer in sorted(peers.values())],
        "all_reduce": {
            "latency_seconds": _median_seconds(comm, lambda: comm.all_reduce(x[:1]), SMALL_REPEATS),
            "bytes_per_second": LARGE_BYTES / _median_seconds(comm, lambda: comm.all_reduce(x), LARGE_REPEATS),
        },
    }


def rdma_adapters(root: Path = Path("/")) -> list[str]:
    """Those with a link: InfiniBand, RoCE, Omni-Path and EFA are of one class to the kernel, Slingshot of another."""
    states = root.glob("sys/class/infiniband/*/ports/*/state")
    active = {state.parents[2].name for state in states if "ACTIVE" in _read(state)}
    return sorted(active | {path.name for path in root.glob("sys/class/cxi/*")})


def sent_bytes() -> dict[str, int]:
    """By interface, what has gone through the kernel's own network stack, which RDMA passes by."""
    return {name: counters.bytes_sent for name, counters in psutil.net_io_counters(pernic=True).items()}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _median_seconds(comm: Communicator, call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return comm.all_reduce_object(statistics.median(times[1:]), max)


def _link(comm: Communicator, peer: int) -> dict[str, Any]:
    def one_way(x: np.ndarray, repeats: int) -> float:
        def there_and_back() -> None:
            if comm.rank == 0:
                comm.send(x, peer)
                comm.receive(x, peer)
            elif comm.rank == peer:
                comm.receive(x, 0)
                comm.send(x, 0)

        return _median_seconds(comm, there_and_back, repeats) / 2

    before = sent_bytes()
    link: dict[str, Any] = {
        "ranks": [0, peer],
        "between_hosts": comm.hosts[peer] != comm.hosts[0],
        "latency_seconds": one_way(np.zeros(1, np.uint8), SMALL_REPEATS),
        "bytes_per_second": LARGE_BYTES / one_way(np.ones(LARGE_BYTES, np.uint8), LARGE_REPEATS),
    }
    if link["between_hosts"]:
        grown = {name: count - before.get(name, count) for name, count in sent_bytes().items()}
        # MPI may stripe over several interfaces, so one that took a quarter has carried it.
        link["interfaces"] = sorted(name for name, count in grown.items() if count >= LARGE_BYTES)
        link["rdma_adapters"] = rdma_adapters()
    return link
