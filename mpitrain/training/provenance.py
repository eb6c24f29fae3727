"""What a run records of each start: where, when, in which layout and with what software."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import platform
from datetime import datetime
from typing import Any

from mpitrain import __version__
from mpitrain.comm import Communicator
from mpitrain.comm.runtime import library
from mpitrain.config import Layout
from mpitrain.slurm import allocation

VERSION = 1
PACKAGES = ("numpy", "scipy", "numba", "llvmlite", "mpi4py", "h5py", "sentencepiece", "sacrebleu")
GPU_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x")


def versions() -> dict[str, str]:
    found = {"mpitrain": __version__, "python": platform.python_version(), "mpi": library()}
    for name in PACKAGES + GPU_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def start_record(comm: Communicator, layout: Layout, step: int, summary: str) -> dict[str, Any]:
    return {
        "format": VERSION,
        "step": step,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "ranks": comm.size,
        "hosts": list(dict.fromkeys(comm.hosts)),
        "layout": dataclasses.asdict(layout),
        "summary": summary,
        "job": allocation.job(),
        "restarts": allocation.restarts(),
        "versions": versions(),
    }
