"""Chooses the layout of a start: under `--layout auto`, or when the job has lost a node."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Layout, changed, read_recipe, to_changes
from mpitrain.console import Console
from mpitrain.cost.limits import rank_limit
from mpitrain.cost.peak_memory import memory_of, readable
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.plan.calibration import calibrate
from mpitrain.plan.planner import NOT_SEARCHED, Scenario, best_layouts, flags_of
from mpitrain.resolve.setup import Setup
from mpitrain.run.files import STARTS, saved_steps
from mpitrain.run.records import last_records
from mpitrain.slurm import allocation

Plan = dict[str, Any]
"""What a start records of its choice: the `layout`, and the `conditions` under which it was made."""
SIZES = ("model.", "train.batch_tokens", "train.optimizer", "train.freeze", "train.lora_rank", "train.lora_targets")
"""The settings that a plan depends on."""


def conditions_of(config: Config, ranks: int, nodes: int, kernels: str) -> dict[str, Any]:
    """As JSON gives them back. Defaults are left out, so that a setting of a later release changes nothing."""
    defaults = to_changes(Config())
    settings = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in to_changes(config).items()
        if key.startswith(SIZES) and value != defaults[key]
    }
    return {"ranks": ranks, "nodes": nodes, "kernels": kernels, "settings": settings}


def stored_plan(run: Path) -> Plan | None:
    """The last start's. Version 0.1 stored no plan, so there it is put together from that start's other records."""
    start = next(last_records(run / STARTS), None)
    if start is None or not saved_steps(run):
        return None
    if "plan" in start or not start["layout"]["auto"]:
        return start.get("plan")
    config = changed(Config(), read_recipe(run / "config.toml"))
    kernels = start["summary"].partition("; ")[2]
    return {
        "layout": start["layout"],
        "conditions": conditions_of(config, start["ranks"], len(start["hosts"]), kernels),
    }


def earlier_choice(run: Path, scenario: Scenario, conditions: dict[str, Any]) -> Layout | None:
    """The last start's, if it was planned for the same model and batch on the same kind of allocation."""
    asked = scenario.config.layout
    with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):  # The files may have been edited.
        plan = stored_plan(run)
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

    conditions = conditions_of(setup.config, comm.size, comm.node_count, kernels.description)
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
