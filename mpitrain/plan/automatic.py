"""Chooses the layout of a start: under `--layout auto`, or when the job has lost a node."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Layout, Mark, changed, values_with
from mpitrain.console import Console
from mpitrain.cost.limits import rank_limit
from mpitrain.cost.peak_memory import memory_of, readable
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.plan.calibration import calibrate
from mpitrain.plan.planner import NOT_SEARCHED, Scenario, best_layouts, flags_of
from mpitrain.resolve.setup import Setup
from mpitrain.run.files import saved_steps
from mpitrain.run.migration import last_start
from mpitrain.slurm import allocation

Plan = dict[str, Any]
"""What a start records of its choice: the `layout`, and the `conditions` under which it was made."""


def earlier_choice(run: Path, scenario: Scenario, conditions: dict[str, Any]) -> Layout | None:
    """The last start's, if it was planned for the same model and batch on the same kind of allocation."""
    asked = scenario.config.layout
    with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):  # The files may have been edited.
        plan = last_start(run).get("plan") if saved_steps(run) else None
        if plan and plan["conditions"] == conditions:
            layout = changed(Config(), {f"layout.{name}": value for name, value in plan["layout"].items()}).layout
            if all(getattr(layout, name) == getattr(asked, name) for name in scenario.given):
                return dataclasses.replace(layout, **{name: getattr(asked, name) for name in NOT_SEARCHED})
    return None


def plan_layout(
    comm: Communicator, setup: Setup, console: Console, changes: Changes, run: Path
) -> tuple[Layout, Plan | None]:
    """Collective. The layout to train in; and if the planner chose it, what to store as the start's `plan`.

    Timings vary, so a resumed run keeps an earlier choice where it can: that keeps it exact to the bit.
    """
    asked = setup.config.layout
    lost_nodes = comm.broadcast_object(allocation.lost_nodes())
    if not (asked.auto or lost_nodes):
        return asked, None
    scenario = Scenario.of(setup, changes)
    kernels = choose_kernels(comm, asked, Console(False))
    workload = scenario.workload(kernels, comm.size, comm.ranks_per_node)
    limit = rank_limit(comm, kernels)
    if lost_nodes and not scenario.can_run_as_given(workload, limit):
        console.say(f"Without {', '.join(lost_nodes)}, the layout that was asked for does not fit {comm.size} rank(s).")
        scenario = scenario.with_free_layout()
    elif not asked.auto:
        return asked, None

    conditions = {
        "ranks": comm.size,
        "nodes": comm.node_count,
        "kernels": kernels.description,
        "settings": values_with(setup.config, Mark.PLANNED),
    }
    layout = comm.ask_root(lambda: earlier_choice(run, scenario, conditions))
    if layout and memory_of(workload, layout).total <= limit:
        console.say(f"Keeping the planned layout: {shlex.join(flags_of(layout))}")
    else:
        console.say("Measuring the ranks to choose a layout.")
        cluster = calibrate(comm, workload, scenario.config.layout, scenario.read_batch)
        best = comm.ask_root(lambda: best_layouts(scenario, cluster, limit, count=1)[0])
        layout = best.layout
        expected = f"{best.time.seconds:.3g} s a step, {readable(best.memory.resident)} a rank"
        console.say(f"The planner chose {shlex.join(flags_of(layout))}, and expects {expected}.")
    return layout, {"layout": dataclasses.asdict(layout), "conditions": conditions}
