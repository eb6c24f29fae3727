"""What Slurm says about the job that this process is part of. Outside a job, nothing is asked."""

from __future__ import annotations

import os
import subprocess
import time

from mpitrain.slurm.durations import slurm_seconds

ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("TIMEOUT", "PENDING", "REQUEUED", "REQUEUE_HOLD"),
}
"""States in which a job has no processes."""
ANSWER_SECONDS = 15


def job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def scope() -> str | None:
    """Two processes with the same scope can ask about each other's jobs: sites hide those of other users."""
    cluster = os.environ.get("SLURM_CLUSTER_NAME")
    return f"{cluster}/{os.getuid()}" if cluster and job() else None


def ask(job: str, field: str) -> str | None:
    """One of squeue's fields; "" if Slurm has forgotten the job, and None if it does not answer."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format=%A {field}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if done.returncode:
        return "" if "Invalid job id" in done.stderr else None
    rows = (line.partition(" ") for line in done.stdout.splitlines())  # an array's id lists all its jobs
    return next((value.strip() for number, _, value in rows if number == job), "")


def has_ended(job: str) -> bool:
    state = ask(job, "%T")
    return state == "" or state in ENDED


def seconds_left() -> float | None:
    """None outside a job, or in one without a limit."""
    if not (number := job()):
        return None
    end = os.environ.get("SLURM_JOB_END_TIME", "")  # from Slurm 23.02; it lies in the past if the job was extended
    if end.isdecimal() and int(end) > time.time():
        return int(end) - time.time()
    return slurm_seconds(ask(number, "%L") or "")
