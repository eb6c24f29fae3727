"""What Slurm says about the job that this process is part of. Outside a job, nothing is asked."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from mpitrain.slurm import queries
from mpitrain.slurm.durations import slurm_seconds


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def lost_nodes() -> list[str]:
    """The nodes of this allocation that the job script has given up."""
    return os.environ.get("MPITRAIN_LOST_NODES", "").split()


def scope() -> str | None:
    """Two processes with the same scope can ask about each other's jobs: sites hide those of other users."""
    cluster = os.environ.get("SLURM_CLUSTER_NAME")
    return f"{cluster}/{os.getuid()}" if cluster and job() else None


def has_ended(job: str) -> bool:
    """Whether that job surely has no processes."""
    state = queries.ask(job, "%T")
    return state == "" or state in queries.ENDED | queries.WAITING


def seconds_left() -> float | None:
    """None outside a job, or in one without a limit."""
    if not (number := job()):
        return None
    end = os.environ.get("SLURM_JOB_END_TIME", "")  # Set from Slurm 23.02. It lies in the past if the job was extended.
    if end.isdecimal() and int(end) > time.time():
        return int(end) - time.time()
    return slurm_seconds(queries.ask(number, "%L") or "")


def memory_limits(environment: Mapping[str, str] = os.environ) -> Iterator[int]:
    """Bytes on this node. Not every site enforces them with a control group. To Slurm, 0 means the whole node.

    After a lost node the job script hides Slurm's figures from srun, and hands the limit on under its own name.
    """
    for names in (["SLURM_MEM_PER_NODE"], ["SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"], ["MPITRAIN_MEM_PER_NODE"]):
        size = 1 << 20
        for name in names:
            size *= int(environment[name]) if environment.get(name, "").isdecimal() else 0
        if size:
            yield size


def step_task() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks, if srun started it."""
    size = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if not size.isdecimal() or _was_typed_in_a_step():
        return None
    return int(os.environ.get("SLURM_PROCID") or 0), int(size)


def leave_interactive_step() -> None:
    """Before MPI starts, which would take a command that is typed into `srun --pty bash` for a task of that step."""
    has_own_launcher = "OMPI_COMM_WORLD_SIZE" in os.environ or "MPI_LOCALNRANKS" in os.environ
    if _was_typed_in_a_step() and not has_own_launcher:
        for name in list(os.environ):
            if re.match("SLURM_STEP|PMIX?_(?!MCA)", name):
                del os.environ[name]


def _was_typed_in_a_step() -> bool:
    """Whether the task that srun started is a shell with a terminal and no script."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        program, *arguments = Path(f"/proc/{os.environ['SLURM_TASK_PID']}/cmdline").read_bytes().split(b"\0")[:-1]
    except (KeyError, OSError, ValueError):
        return False
    return program.endswith(b"sh") and all(argument.startswith(b"-") for argument in arguments)


def srun_plugin(library: str) -> str:
    """What `srun --mpi=` needs for the MPI library of this name."""
    if library.startswith("Open MPI"):
        return "pmix"
    return "cray_shasta" if "CRAY_MPICH_VERSION" in os.environ else "pmi2"
