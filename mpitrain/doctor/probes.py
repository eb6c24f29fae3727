"""Finds out facts about the job for `mpitrain doctor`."""

import contextlib
import os
import secrets
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain import placement
from mpitrain.comm import Communicator, gpus
from mpitrain.comm.transports import mapping
from mpitrain.system import cgroups

LARGE_BYTES = 8 << 20
VISIBLE_SECONDS = 3.0  # a network file system may show a new file late


def cards() -> dict[str, Any]:
    """The cards that CuPy can use; or, if it can use none, why not and what the driver has."""
    try:
        return {"gpus": gpus.names()}
    except (ImportError, RuntimeError) as error:
        listing = ""
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
        cards_seen = sum(line.startswith("GPU ") for line in listing.splitlines())
        return {"gpus": [], "unusable_gpus": cards_seen, "cupy_error": str(error).strip().partition("\n")[0]}


def this_rank(comm: Communicator) -> dict[str, Any]:
    return {
        "rank": comm.rank,
        "host": comm.hosts[comm.rank],
        "cores": sorted(cgroups.allowed_cores()),
        "host_cores": os.cpu_count() or 1,
        "cpu_quota": min(map(float, cgroups.cpu_quotas().values()), default=None),
        "threads": placement.default_threads(comm),
        "shared_memory_bytes": mapping.free_bytes(),
        **cards(),
    }


def working_folder(comm: Communicator) -> dict[str, Any]:
    """Rank 0 makes a file, and the others look for it."""
    name, error = comm.broadcast_object(f".mpitrain-doctor-{secrets.token_hex(8)}"), None
    path = Path(comm.on_root(os.getcwd)) / name
    if comm.rank == 0:
        try:
            path.touch()
        except OSError as failure:
            error = failure.strerror
    if error := comm.broadcast_object(error):
        return {"path": str(path.parent), "writable": False, "shared": None, "error": error}
    try:
        deadline = time.monotonic() + VISIBLE_SECONDS
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.1)
        seen = comm.gather_objects(os.path.exists(path))
    finally:
        if comm.rank == 0:
            path.unlink()
    blind = [rank for rank in range(comm.size) if not seen[rank]]
    return {"path": str(path.parent), "writable": True, "shared": not blind, "unseen_by": blind}


def _median_seconds(comm: Communicator, call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return max(comm.gather_objects(statistics.median(times[1:])))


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

    return {
        "ranks": [0, peer],
        "between_hosts": comm.hosts[peer] != comm.hosts[0],
        "latency_seconds": one_way(np.zeros(1, np.uint8), 40),
        "bytes_per_second": LARGE_BYTES / one_way(np.ones(LARGE_BYTES, np.uint8), 3),
    }


def network(comm: Communicator) -> dict[str, Any]:
    """Times this library's own calls, from rank 0 to one rank on its host and to one on another."""
    if comm.size == 1:
        return {"links": [], "all_reduce": None}
    peers = {comm.hosts[rank] == comm.hosts[0]: rank for rank in range(comm.size - 1, 0, -1)}
    x = comm.allocate(LARGE_BYTES // 4, np.float32)
    return {
        "links": [_link(comm, peer) for peer in sorted(peers.values())],
        "all_reduce": {
            "latency_seconds": _median_seconds(comm, lambda: comm.all_reduce(x[:1]), 40),
            "bytes_per_second": LARGE_BYTES / _median_seconds(comm, lambda: comm.all_reduce(x), 3),
        },
    }
