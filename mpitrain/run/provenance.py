"""What a run records of each start: where, when, in which layout, with what software, and how it ended."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import platform
from datetime import datetime
from pathlib import Path

from mpitrain.comm import Communicator
from mpitrain.comm.loading import library
from mpitrain.config import Config, Mark, keys_with, to_changes
from mpitrain.run import whereabouts
from mpitrain.run.migration import STARTS_FORMAT
from mpitrain.run.progress import Progress
from mpitrain.run.records import Record
from mpitrain.slurm import allocation
from mpitrain.version import __version__

ENDING_FORMAT = 1
PACKAGES = ("numpy", "scipy", "numba", "llvmlite", "mpi4py", "h5py", "sentencepiece", "sacrebleu")
GPU_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x")


def versions() -> dict[str, str]:
    found = {"mpitrain": __version__, "python": platform.python_version(), "mpi": library()}
    for name in PACKAGES + GPU_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def start_record(comm: Communicator, config: Config, run: Path, progress: Progress, facts: Record) -> Record:
    corpora = zip(config.data.corpora, progress.corpora, strict=True)
    batch_keys = keys_with(Mark.PACE) | {"train.seed", "data.corpora", "data.window"}
    batch_keys |= {"train.loss", "train.group_size", "train.max_new_tokens"}  # They decide what a prompt counts for.
    return {
        "format": STARTS_FORMAT,
        "step": progress.step,
        "steps": config.train.steps,
        "time": now(),
        "ranks": comm.size,
        "hosts": list(dict.fromkeys(comm.hosts)),
        "layout": dataclasses.asdict(config.layout),
        **facts,
        "corpora": [whereabouts.record(path, run) | {"digest": digest} for path, digest in corpora],
        "batch_settings": {key: value for key, value in to_changes(config).items() if key in batch_keys},
        "job": allocation.job(),
        "restarts": allocation.restarts(),
        "versions": versions(),
    }


def end_record(state: str, step: int, cause: str) -> Record:
    """`state` is finished, stopped or failed, and `step` the last one that was done."""
    return {
        "format": ENDING_FORMAT,
        "state": state,
        "step": step,
        "cause": cause,
        "time": now(),
        "job": allocation.job(),
    }
