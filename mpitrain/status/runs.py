"""Finds runs, and sums each up from the ends of its files."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.run.files import METRICS, STARTS
from mpitrain.run.migration import last_start
from mpitrain.run.records import is_validation, last_records, mean_score
from mpitrain.slurm.jobs import Jobs
from mpitrain.status.state import state_of

RECENT_RECORDS = 50
MOST_RECORDS = 10_000
"""How far back a validation is looked for."""


@dataclass(frozen=True)
class RunStatus:
    """Its fields are the keys of `status --json`."""

    run: str
    state: str
    step: int
    steps: int | None
    loss: float | None
    valid_loss: float | None
    valid_bleu: float | None
    valid_accuracy: float | None
    valid_reward: float | None
    """These four are the last validation's means over the corpora."""
    tokens_per_second: float | None
    seconds_left: float | None
    job: str | None
    cause: str


def finite(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def status_of(run: Path, jobs: Jobs) -> RunStatus | None:
    start = last_start(run)
    recent = list(itertools.islice(last_records(run / METRICS), RECENT_RECORDS))
    step = (recent[0] if recent else start).get("step", 0)
    steps = start.get("steps")
    state = state_of(run, start, jobs)
    if state is None:
        return None

    validation = next(filter(is_validation, itertools.islice(last_records(run / METRICS), MOST_RECORDS)), {})
    timed = [record for record in recent if finite(record.get("seconds"))]
    seconds = sum(record["seconds"] for record in timed)
    tokens = sum(finite(record.get("tokens")) or 0 for record in timed)
    seconds_left = None
    if timed and steps is not None and state.name != "finished":
        seconds_left = max(steps - step, 0) * seconds / len(timed)
    return RunStatus(
        run=str(run),
        state=state.name,
        step=step,
        steps=steps,
        loss=finite(timed[0].get("loss")) if timed else None,
        valid_loss=finite(mean_score(validation, "loss")),
        valid_bleu=finite(mean_score(validation, "bleu")),
        valid_accuracy=finite(mean_score(validation, "accuracy")),
        valid_reward=finite(mean_score(validation, "reward")),
        tokens_per_second=tokens / seconds if seconds else None,
        seconds_left=seconds_left,
        job=state.job,
        cause=state.cause,
    )


def in_natural_order(paths: set[Path]) -> list[Path]:
    """So that run-2 comes before run-10."""
    return sorted(paths, key=lambda path: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(path)))


def runs_at(place: Path, jobs: Jobs) -> list[Path]:
    """The run at `place`, or those up to two folders below it, and any there that a job is for."""
    if (place / STARTS).is_file():
        return [place]
    real = Path(os.path.realpath(place))
    found = {starts.parent for below in ("*", "*/*") for starts in place.glob(f"{below}/{STARTS}")}
    found |= {place / run.relative_to(real) for run in jobs.by_run if run.is_relative_to(real)}
    return in_natural_order(found)


def statuses(places: Sequence[Path]) -> list[RunStatus]:
    """Without places: the runs in the present folder, and those elsewhere that this user has submitted."""
    jobs = Jobs(Path())
    rows: dict[str, RunStatus] = {}

    def add(runs: Sequence[Path]) -> bool:
        for run in runs:
            if (real := os.path.realpath(run)) not in rows and (status := status_of(run, jobs)):
                rows[real] = status
        return any(os.path.realpath(run) in rows for run in runs)

    try:
        for place in places:
            if not add(runs_at(place, jobs)):
                raise InputError(f"{place} is not a run, holds none, and no job is queued for it")
        if not places:
            add([*runs_at(Path(), jobs), *in_natural_order(set(jobs.by_run))])
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return list(rows.values())
