"""Writes the batch script for a command. Whatever users' words hold, they stay words."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.slurm.durations import slurm_seconds

WARNING_SECONDS = 120
LOG = "mpitrain-%j.log"


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    name: str
    trains: bool
    """Only training can use a warning; it would kill other commands."""
    nodes: int = 1
    ranks_per_node: int | None = None
    cpus_per_rank: int | None = None
    gpus_per_node: int | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    after: str | None = None
    launcher: str | None = None
    sbatch: Sequence[str] = ()
    """More options, each with its dashes. They come last, and so win."""

    def __post_init__(self) -> None:
        for name in ("nodes", "ranks_per_node", "cpus_per_rank", "gpus_per_node"):
            count, least = getattr(self, name), 0 if name == "gpus_per_node" else 1
            if count is not None and count < least:
                raise InputError(f"--{name.replace('_', '-')} must be {least} or more, not {count}")
        if self.time and slurm_seconds(self.time) is None and self.time.upper() not in ("UNLIMITED", "INFINITE"):
            raise InputError(f"--time takes minutes, HH:MM:SS or D-HH:MM:SS, not {self.time!r}")
        if self.after is not None and not re.fullmatch(r"[0-9]+(_[0-9]+)?([,:][0-9]+(_[0-9]+)?)*", self.after):
            raise InputError(f"--after takes a job id, or several with commas between, not {self.after!r}")

    def options(self) -> list[str]:
        seconds = slurm_seconds(self.time or "")
        warning = max(1, min(WARNING_SECONDS, seconds // 10)) if seconds else WARNING_SECONDS
        values = {
            "job-name": self.name,
            "nodes": self.nodes,
            "ntasks-per-node": self.ranks_per_node or self.gpus_per_node or 1,
            "cpus-per-task": self.cpus_per_rank,
            "gpus-per-node": self.gpus_per_node,  # by task, a rank could not reach its neighbours' GPUs
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
            "dependency": self.after and "afterok:" + self.after.replace(",", ":"),
            "kill-on-invalid-dep": self.after and "yes",
            "output": LOG,
            "open-mode": "append",
            "signal": self.trains and f"B:USR1@{warning}",
        }
        return [*(f"--{name}={value}" for name, value in values.items() if value), "--requeue", *self.sbatch]


def directive(option: str) -> str:
    """sbatch reads these lines with quoting rules of its own."""
    if not option.isprintable():
        raise InputError(f"an sbatch option cannot hold a line break or other control character: {option!r}")
    name, gap, value = re.fullmatch(r"([^= ]*)(=| +|)(.*)", option).groups()  # type: ignore[union-attr]
    if not re.fullmatch(r"--?[A-Za-z][\w:.,/-]*", name):
        raise InputError(f"{option!r} is not an sbatch option; write one like --sbatch=--mem=64G")
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{gap}{value}"


def quoted(word: str) -> str:
    """Also keeps out of the script the bytes that sbatch refuses, such as CRLF."""
    return shlex.quote(word) if word.isprintable() else "$'" + "".join(f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def launch_function() -> str:
    return resources.files("mpitrain.slurm").joinpath("launch.sh").read_text().rstrip()


def write_script(job: Job, folder: Path) -> str:
    # An environment may bring its own MPI, whose launcher must be the one used.
    tools = Path(sys.executable).parent
    own_mpi = sys.prefix != sys.base_prefix and (tools / "mpirun").exists()
    launcher = job.launcher or ("mpirun" if own_mpi or shutil.which("mpirun") else "srun")
    lines = [
        "#!/bin/bash",
        *map(directive, job.options()),
        "",
        launch_function(),
        "",
        f"LAUNCHER={launcher}",
        *([f'export PATH={quoted(str(tools))}:"$PATH"'] if own_mpi else []),
        f"cd {quoted(str(folder))} || exit",
        " ".join(["launch", *map(quoted, job.command)]),
    ]
    return "\n".join(lines) + "\n"
