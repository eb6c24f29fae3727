"""A plan as JSON, and as the table that people read."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from mpitrain.cost.cluster import Cluster
from mpitrain.cost.memory import readable
from mpitrain.cost.step_time import StepTime
from mpitrain.model import Transformer
from mpitrain.plan.planner import Scenario, flags_of
from mpitrain.plan.search import Candidate


def as_record(
    scenario: Scenario, cluster: Cluster, limit: int, options: Sequence[Candidate], notes: list[str]
) -> dict[str, Any]:
    train = scenario.config.train
    return {
        "parameters": Transformer(scenario.config.model).parameter_count,
        "batch_tokens": train.batch_tokens,
        "steps": train.steps,
        "cluster": cluster.name,
        "source": cluster.source,
        "nodes": cluster.nodes,
        "ranks_per_node": cluster.ranks_per_node,
        "memory_bytes": limit,
        "notes": notes,
        "layouts": [
            {
                "flags": flags_of(layout),
                "step_seconds": timing.seconds,
                "peak_bytes": memory.resident,
                "node_hours": timing.seconds * train.steps * cluster.nodes / 3600,
                "dp": cluster.ranks // (layout.tp * layout.cp * layout.pp),
                "seconds": timing._asdict(),
                "bytes": memory._asdict(),
            }
            for layout, timing, memory in options
        ],
    }


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def as_text(plan: dict[str, Any]) -> str:
    heads = ["", "step", "tokens/s", "memory", "node-hours", *StepTime._fields, "dp"]
    rows = [heads]
    for place, each in enumerate(plan["layouts"], 1):
        seconds = each["step_seconds"]
        speed = [f"{figure(seconds)} s", figure(plan["batch_tokens"] / seconds)]
        shares = [f"{part / seconds:.0%}" for part in each["seconds"].values()]
        rows.append(
            [f"{place}.", *speed, readable(each["peak_bytes"]), figure(each["node_hours"]), *shares, str(each["dp"])]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    flags = ["flags for train", *(shlex.join(each["flags"]) for each in plan["layouts"])]
    table = ["  ".join([*map(str.rjust, row, widths), words]) for row, words in zip(rows, flags, strict=True)]
    basis = "measured on" if plan["source"] == "measured" else "data-sheet figures, never measured, for"
    return "\n".join(
        [
            f"{plan['parameters']:,} parameters; {counted(plan['steps'], 'step')} of {plan['batch_tokens']:,} tokens.",
            f"{counted(plan['nodes'], 'node')} x {counted(plan['ranks_per_node'], 'rank')}, "
            f"with {readable(plan['memory_bytes'])} for each rank.",
            f"Simulated from {'rates ' * (plan['source'] == 'measured')}{basis} {plan['cluster']}.",
            *plan["notes"],
            "",
            *table,
        ]
    )
