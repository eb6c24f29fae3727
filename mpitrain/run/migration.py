"""Reads the records that any release wrote in a run's folder as today's, so that no other code knows the old ones."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from mpitrain import storage
from mpitrain.config import Config, Mark, read_recipe, values_with
from mpitrain.config.stored import stored_config
from mpitrain.errors import InputError, MpitrainError
from mpitrain.run.files import ENDING, METRICS, SETTINGS, STARTS, path_of
from mpitrain.run.records import Record, last_records, read_records

STARTS_FORMAT = 2


def settings_of(run: Path) -> Config | None:
    """The last start's. None if they cannot be read, as after an edit."""
    with contextlib.suppress(InputError):
        return stored_config(read_recipe(run / SETTINGS))
    return None


def last_start(run: Path) -> Record:
    """Empty if there was none."""
    start = next(last_records(run / STARTS), {})
    if not start or start.get("format") == STARTS_FORMAT:
        return start
    config = settings_of(run)
    plan = None
    with contextlib.suppress(LookupError, TypeError):
        if config and ("plan" in start or start["layout"]["auto"]):
            # Format 1 first stored no plan, and then only those of its conditions that were not defaults.
            kernels = start["summary"].partition("; ")[2]
            conditions = {"ranks": start["ranks"], "nodes": len(start["hosts"]), "kernels": kernels}
            layout = start["plan"]["layout"] if "plan" in start else start["layout"]
            plan = {"layout": layout, "conditions": conditions | {"settings": values_with(config, Mark.PLANNED)}}
    return {"steps": config.train.steps if config else None, "corpora": []} | start | {"plan": plan}


def read_ending(run: Path) -> Record | None:
    """How the last start ended: `state`, `step`, `cause`, `time`, `job`. None while it lasts, or after a kill."""
    start = next(last_records(run / STARTS), {})
    if ending := next(read_records(run / ENDING), None):
        return ending
    if not start or "steps" in start:
        return None
    # The first release recorded no ending, but a start that ended well had saved its last step.
    step = next(last_records(run / METRICS), start)["step"]
    if not path_of(run, step).exists():
        return None
    config = settings_of(run)
    finished = config is not None and step >= config.train.steps
    with (
        contextlib.suppress(MpitrainError),
        storage.open(path_of(run, step), kind="checkpoint", newest_version=sys.maxsize) as file,
    ):
        finished |= 0 < file.attributes["config"]["train.patience"] <= file.attributes["progress"]["since_best"]
    return {"state": "finished" if finished else "stopped", "step": step, "cause": ""}


def tokens_seen(run: Path, step: int, batch_tokens: int) -> int:
    """For a checkpoint that did not count them. A step whose line is lost counts as a full batch."""
    steps = (record for record in read_records(run / METRICS) if record["step"] <= step)
    return step * batch_tokens + sum(record.get("tokens", batch_tokens) - batch_tokens for record in steps)
