"""Asks Slurm about jobs."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence

ANSWER_SECONDS = 15
WAITING = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
RUNNING = {"CONFIGURING", "RESIZING", "RUNNING", "SIGNALING"}
CLOSING = {"COMPLETING", "STAGE_OUT"}
"""The script has ended, but processes may be left."""
SUSPENDED = {"STOPPED", "SUSPENDED"}
"""Its processes are held, and will go on where they are."""
ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[bytes] | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SACCT_"))}
    try:
        return subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None


def squeue(selection: Sequence[str], fields: Sequence[str]) -> list[list[str]] | None:
    """These fields of the chosen jobs, or None if Slurm does not answer. Only the last field may hold a space."""
    done = _run(["squeue", "--noheader", "--states=all", *selection, f"--format={' '.join(fields)}"])
    if done is None:
        return None
    if done.returncode:
        return [] if b"Invalid job id" in done.stderr else None
    found = (os.fsdecode(line).split(" ", len(fields) - 1) for line in done.stdout.splitlines())
    return [row for row in found if len(row) == len(fields)]


def ask(job: str, field: str) -> str | None:
    """One field of one job; "" if Slurm has forgotten the job, and None if it does not answer."""
    found = squeue([f"--jobs={job}"], ["%A", field])
    if found is None:
        return None
    return next((value.strip() for number, value in found if number == job), "")  # An array's id lists all its jobs.


def recorded_states(job: str) -> set[str]:
    """How a job, or the tasks of an array, ended. Empty where the site keeps no accounts."""
    done = _run(["sacct", "--noheader", "--allocations", "--parsable2", f"--jobs={job}", "--format=State"])
    lines = os.fsdecode(done.stdout).splitlines() if done and not done.returncode else []
    return {line.split()[0] for line in lines if line.strip()}  # One state reads "CANCELLED by 1000".
