"""A plan as JSON, and as the table that people read."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from mpitrain.config import Layout
from mpitrain.cost.cluster import Cluster
from mpitrain.cost.peak_memory import readable
from mpitrain.cost.step_time import StepTime
from mpitrain.cost.traffic import step_traffic
from mpitrain.plan.planner import Scenario, flags_of
from mpitrain.plan.search import Candidate

Record = dict[str, Any]
SECONDS_A_DAY = 24 * 3600


def as_record(
    scenario: Scenario, cluster: Cluster, limit: int, candidates: Sequence[Candidate], notes: list[str]
) -> Record:
    """`notes` says what is assumed. Where there is any, no figure of time rests on measurements alone."""
    train = scenario.config.train
    workload = scenario.workload(cluster.idle_kernels(), cluster.ranks, cluster.ranks_per_node)
    model = workload.model(Layout())
    step_flops = workload.step_flops()

    def of_candidate(candidate: Candidate) -> Record:
        layout, time, memory = candidate
        return {
            "flags": flags_of(layout),
            "step_seconds": time.seconds,
            "peak_bytes": memory.resident,
            "mfu": step_flops / time.seconds / (cluster.ranks * cluster.rank.teraflops * 1e12),
            "node_hours": time.seconds * train.steps * cluster.nodes / 3600,
            "days": time.seconds * train.steps / SECONDS_A_DAY,
            "dp": workload.replicas(layout),
            "seconds": time._asdict(),
            "bytes": memory._asdict(),
            "traffic": step_traffic(workload, layout)._asdict(),
        }

    return {
        "parameters": model.parameter_count,
        "trained_parameters": model.trained_parameter_count,
        "batch_tokens": train.batch_tokens,
        "steps": train.steps,
        "source_length": scenario.lengths.source,
        "target_length": scenario.lengths.target,
        "precision": cluster.rank.precision,
        "cluster": cluster.name,
        "source": cluster.source,
        "nodes": cluster.nodes,
        "ranks_per_node": cluster.ranks_per_node,
        "rank_teraflops": cluster.rank.teraflops,
        "memory_bytes": limit,
        "assumed": bool(notes),
        "notes": notes,
        "layouts": [of_candidate(candidate) for candidate in candidates],
    }


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def heading(plan: Record) -> list[str]:
    model = f"{plan['parameters']:,} parameters"
    if plan["trained_parameters"] < plan["parameters"]:
        model += f", of which {plan['trained_parameters']:,} train"
    if plan["source"] == "measured":
        basis, peak = "rates measured on", "the measured matmul rate"
    else:
        basis, peak = "data-sheet figures, never measured, for", "the data sheet's peak"
    lengths = " + ".join(f"{plan[side]:,.0f}" for side in ("source_length", "target_length") if plan[side])
    return [
        f"{model}; {counted(plan['steps'], 'step')} of {plan['batch_tokens']:,} tokens, "
        f"in sequences of about {lengths}, in {plan['precision']}.",
        f"{counted(plan['nodes'], 'node')} x {counted(plan['ranks_per_node'], 'rank')}, "
        f"with {readable(plan['memory_bytes'])} for each rank.",
        f"Simulated from {basis} {plan['cluster']}.",
        f"MFU is against {peak}, {figure(plan['rank_teraflops'])} TFLOP/s a rank.",
        *(f"~ {note}" for note in plan["notes"]),
    ]


def as_text(plan: Record) -> str:
    mark = "~" if plan["assumed"] else ""
    rows = [["", "step", "tokens/s", "MFU", "memory", "node-hours", "days", *StepTime._fields, "dp"]]
    for place, each in enumerate(plan["layouts"], 1):
        seconds = each["step_seconds"]
        row = [
            f"{place}.",
            f"{mark}{figure(seconds)} s",
            mark + figure(plan["batch_tokens"] / seconds),
            f"{mark}{each['mfu']:.0%}",
            readable(each["peak_bytes"]),
            mark + figure(each["node_hours"]),
            mark + figure(each["days"]),
            *(f"{part / seconds:.0%}" for part in each["seconds"].values()),
            str(each["dp"]),
        ]
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    flags = ["flags for train", *(shlex.join(each["flags"]) for each in plan["layouts"])]
    lines = [*heading(plan), ""]
    lines += ["  ".join([*map(str.rjust, row, widths), words]) for row, words in zip(rows, flags, strict=True)]
    if plan["nodes"] > 1:
        traffic = plan["layouts"][0]["traffic"]
        lines += [
            "",
            f"In a step of the first, the busiest rank sends {counted(traffic['messages'], 'message')} "
            f"of {figure(traffic['bytes'] / 1e6)} MB in all; "
            f"a node sends {figure(traffic['link_bytes'] / 1e6)} MB to other nodes.",
        ]
    return "\n".join(lines)
