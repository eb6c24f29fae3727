"""What each rank finds on its host."""

import contextlib
import os
import subprocess
from typing import Any

from mpitrain import placement
from mpitrain.comm import Communicator, gpus
from mpitrain.comm.transports import mapping
from mpitrain.system import cgroups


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


def probe(comm: Communicator) -> dict[str, Any]:
    return {
        "rank": comm.rank,
        "host": comm.hosts[comm.rank],
        "cores": sorted(cgroups.allowed_cores()),
        "host_cores": os.cpu_count() or 1,
        "cpu_quota": min(map(float, cgroups.cpu_quotas().values()), default=None),
        "threads": placement.default_threads(comm),
        "shared_memory_bytes": mapping.free_bytes(),
        "shares_memory": comm.shares_memory,
        **cards(),
    }
