"""`train --layout auto`."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from pathlib import Path

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Layout, changed, read_recipe
from mpitrain.console import Console
from mpitrain.cost.limits import rank_limit
from mpitrain.cost.memory import memory_of, readable
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.plan.calibration import calibrate
from mpitrain.plan.planner import NOT_SEARCHED, Job, best_layouts, flags_of
from mpitrain.training.run_folder import read_records
from mpitrain.training.setup import Setup
from mpitrain.weights.checkpoint import saved_steps


def earlier_choice(comm: Communicator, run: Path, job: Job, hardware: str) -> Layout | None:
    """The last start's, if it was planned for the same job on the same kind of allocation."""
    starts, config = read_records(run / "starts.jsonl"), job.config
    if not (starts and saved_steps(run)):
        return None
    with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):  # files that were edited or lost
        start, before = starts[-1], changed(Config(), read_recipe(run / "config.toml"))
        allocation = start["ranks"], len(start["hosts"]), start["summary"].endswith(hardware)
        if (
            before.layout.auto
            and allocation == (comm.size, len(set(comm.hosts)), True)
            and (before.model, before.train.batch_tokens) == (config.model, config.train.batch_tokens)
            and all(getattr(before.layout, name) == getattr(config.layout, name) for name in job.given)
        ):
            return dataclasses.replace(before.layout, **{name: getattr(config.layout, name) for name in NOT_SEARCHED})
    return None


def choose_layout(comm: Communicator, setup: Setup, console: Console, changes: Changes, run: Path) -> Config:
    """Collective. Timings vary, so a resumed run keeps its choice where it can: that keeps it exact to the bit."""
    job, kernels = Job.of(setup, changes), choose_kernels(comm, setup.config.layout, Console(False))
    workload, limit = job.workload(kernels, comm.size), rank_limit(comm, kernels)
    layout = comm.on_root(lambda: earlier_choice(comm, run, job, kernels.description))
    if layout and memory_of(workload, layout).total <= limit:
        console.say(f"Keeping the planned layout: {shlex.join(flags_of(layout))}")
        return dataclasses.replace(setup.config, layout=layout)
    console.say("Measuring the ranks to choose a layout.")
    cluster = calibrate(comm, workload, setup.config.layout, job.take)
    best = comm.on_root(lambda: best_layouts(job, cluster, limit, count=1)[0])
    expected = f"{best.timing.seconds:.3g} s a step, {readable(best.memory.resident)} a rank"
    console.say(f"The planner chose {shlex.join(flags_of(best.layout))}, and expects {expected}.")
    return dataclasses.replace(setup.config, layout=best.layout)
