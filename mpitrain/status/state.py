"""A run's state, from its lock, its records and what Slurm says of its jobs."""

from __future__ import annotations

import contextlib
import math
import os
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from mpitrain.run.files import saved_steps
from mpitrain.run.migration import read_ending
from mpitrain.run.records import Record
from mpitrain.slurm.jobs import Jobs, KnownJob
from mpitrain.storage.lock import live_holder

SLURM_CAUSES = {
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was pre-empted",
    "TIMEOUT": "reached its time limit",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "could not boot its nodes",
    "DEADLINE": "missed its deadline",
}
INTENDED = ("CANCELLED", "PREEMPTED")


class State(NamedTuple):
    name: str
    """running, queued, suspended, stopped, finished or failed; or a word of Slurm's that has no such meaning."""
    job: str | None = None
    cause: str = ""


def state_of_ended(job: KnownJob) -> State | None:
    """For a job that left no record in the run. None if nothing is known against it."""
    slurm_state = job.last_state()
    if slurm_state in SLURM_CAUSES:
        name = "stopped" if slurm_state in INTENDED else "failed"
        return State(name, job.id, f"job {job.id} {SLURM_CAUSES[slurm_state]}")
    if slurm_state == "COMPLETED":
        return None
    if (cause := job.cause()) is not None:
        return State("failed", job.id, cause or f"it ended without a message; see {job.log}")
    return State("failed", job.id, f"job {job.id} failed; see its log") if slurm_state == "FAILED" else None


def seconds_of(start: Record) -> float:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return datetime.fromisoformat(start["time"]).timestamp()
    return 0.0


def job_of(start: Record, submitted: list[KnownJob], jobs: Jobs) -> KnownJob | None:
    """The job that made this start, with its log if `submit` queued it."""
    if not start.get("job"):
        return None
    job = jobs.find(str(start["job"]))
    for known in reversed(submitted):
        # Once Slurm has forgotten an array, only the time links a task to its plain number.
        is_earlier_task = not job.state and "_" in known.id and known.submitted <= seconds_of(start) + 1
        if known.id == job.id or is_earlier_task:
            return known
    return job


def state_of(run: Path, start: Record, jobs: Jobs) -> State | None:
    """`start` is the run's last, and empty if there was none. None for what is no run, and will not become one."""
    submitted = jobs.by_run.get(Path(os.path.realpath(run)), [])
    last_job = job_of(start, submitted, jobs)
    last_id = last_job.id if last_job else None
    ending = read_ending(run)

    if holder := live_holder(run):
        job = jobs.find(str(holder["job"])) if holder.get("job") else None
        if not (job and job.state) or job.is_running:  # A lock on another node looks alive for a while after a kill.
            return State("running", job.id if job else None)

    ended = ending.get("state") if ending else None
    candidates = [*([last_job] if last_job else []), *submitted]
    for job in candidates:
        # A script of the user's own may go on with other work, while one from `submit` is starting the run again.
        has_moved_on = job.id == last_id and (ended == "finished" or (ended == "failed" and job not in submitted))
        if job.is_running and not has_moved_on:
            return State("running", job.id, "starting")
    for job in candidates:
        if job.other_state:
            return State(job.other_state, job.id)
        if job.is_waiting:
            return State("queued", job.id, "" if job.reason == "None" else job.reason)

    never_started = [job for job in submitted if job.id != last_id and job.submitted > seconds_of(start)]
    if never_started and (state := state_of_ended(never_started[-1])):
        return state
    if ending:
        return State(str(ended), last_id, str(ending.get("cause") or ""))
    if not start:
        return None

    saved = max(saved_steps(run), default=None)
    if saved is not None and saved >= (start["steps"] or math.inf):
        return State("finished", last_id)
    state = (last_job and state_of_ended(last_job)) or State("failed", last_id, "it was killed, or a rank crashed")
    kept = "there is no checkpoint" if saved is None else f"the last checkpoint is of step {saved}"
    return state._replace(cause=f"{state.cause.rstrip('.')}; {kept}")
