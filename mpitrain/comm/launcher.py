"""What the launcher says of this job, which can be read without starting MPI."""

import os
from typing import NamedTuple

from mpitrain.slurm import allocation


class Launch(NamedTuple):
    name: str
    rank: int
    size: int


# The innermost first: mpiexec starts its daemons through srun, and ranks inherit that step's variables.
VARIABLES = (
    ("Open MPI's mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("a PMI launcher (MPICH's mpiexec, or srun --mpi=pmi2)", "PMI_RANK", "PMI_SIZE"),
)
LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


def launch() -> Launch:
    for name, rank, size in VARIABLES:
        if os.environ.get(size, "").isdecimal():
            return Launch(name, int(os.environ.get(rank) or 0), int(os.environ[size]))
    if task := allocation.step_task():
        return Launch("srun", *task)
    return Launch("no launcher", 0, 1)


def local_rank() -> int | None:
    """This process's number on its node."""
    values = (os.environ.get(name, "") for name in LOCAL_RANKS)
    return next((int(value) for value in values if value.isdecimal()), None)


def is_on_one_host() -> bool:
    """False where the launcher does not say."""
    local_sizes = (os.environ.get(name) for name in ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"))
    return str(launch().size) in local_sizes


def mismatch(library: str, size: int) -> str | None:
    """The wrong launcher starts N ranks that each believe they are alone, and write the same files."""
    launched = launch()
    if size > 1 or launched.size == 1:
        return None
    plugin = allocation.srun_plugin(library)
    return (
        f"{launched.name} started {launched.size} ranks, but the MPI library ({library}) sees only one: the "
        f"launcher does not match it; use the mpiexec that came with that library, or srun --mpi={plugin}"
    )
