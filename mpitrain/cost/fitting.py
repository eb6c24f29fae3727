"""What a start settles and says about memory: whether to save in the background, and what would fit."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Layout
from mpitrain.console import Console
from mpitrain.cost.limits import host_limit, rank_limit
from mpitrain.cost.micro_batches import default_micro_batches, settled_micro_batches
from mpitrain.cost.peak_memory import Memory, memory_of, readable, snapshot_bytes
from mpitrain.cost.workload import Workload


def advice_to_fit(workload: Workload, layout: Layout, limit: int) -> str:
    """The first flags, of ever greater cost, under which this mesh fits."""
    remedies: list[tuple[str, dict[str, Any]]] = [("", {})]
    if layout.zero_group:
        remedies.append(("--set layout.zero_group=0", {"zero_group": 0}))
    if workload.data_ranks(layout) > 1:
        remedies += [(f"--zero {stage}", {"zero": stage}) for stage in range(layout.zero + 1, 4)]
    if (ep := math.gcd(workload.data_ranks(layout), workload.config.experts or 1)) > layout.ep:
        remedies.insert(1, (f"--ep {ep}", {"ep": ep}))
    if layout.pp > 1 and layout.schedule == "gpipe":
        remedies.append(("--schedule 1f1b", {"schedule": "1f1b"}))
    if workload.train and not layout.recompute:
        remedies.append(("--recompute", {"recompute": True}))
    if workload.train and layout.offload == "none":
        place = "host" if workload.kernels.on_device else "disk"
        remedies.append((f"--offload {place}", {"offload": place}))
    flags: dict[str, str] = {}
    for flag, change in remedies:
        flags |= dict.fromkeys(change, flag)
        layout = replace(layout, **change)
        layout = replace(layout, micro_batches=default_micro_batches(workload, layout, limit))
        if memory_of(workload, layout).total <= limit:
            return "It would fit with " + " ".join([*flags.values(), f"--micro-batches {layout.micro_batches}"])
    if workload.pieces:
        return "Use --pp, more nodes or a smaller train.piece_tokens; `mpitrain plan` shows what fits"
    return "Use --tp, --pp or more nodes; `mpitrain plan` shows what fits"


def holds_snapshot(workload: Workload, layout: Layout, host_bytes: int) -> bool:
    """Whether a rank with this much of the host's memory can save in the background."""
    if layout.offload == "disk":  # That state is on the disk because the memory does not hold it.
        return False
    memory = memory_of(workload, layout)
    on_host = workload.host_runtime + memory.offloaded if workload.kernels.on_device else memory.total
    return on_host + snapshot_bytes(workload, layout) <= host_bytes


def describe(memory: Memory) -> str:
    """Its parts of a MiB or more."""
    sizes = {name: readable(size) for name, size in memory._asdict().items() if size >= 1 << 20}
    offloaded, neighbours = sizes.pop("offloaded", None), sizes.pop("neighbours", None)
    text = ", ".join(f"{name} {size}" for name, size in sizes.items())
    if offloaded:
        text += f"; also offloaded, {offloaded}"
    if neighbours:
        text += f"; `ps` adds neighbours' buffers, {neighbours}"
    return text


def fit_to_memory(comm: Communicator, workload: Workload, layout: Layout, console: Console) -> Layout:
    """Collective. Settles `micro_batches` and `async_save`, and warns if the layout is likely not to fit."""
    limit = rank_limit(comm, workload.kernels)
    layout = replace(layout, micro_batches=settled_micro_batches(workload, layout, limit))
    memory = memory_of(workload, layout)
    if workload.train:
        text = f"A rank will need about {readable(memory.total)} of its {readable(limit)}: {describe(memory)}."
        if layout.async_save:
            snapshot = snapshot_bytes(workload, layout)
            if not holds_snapshot(workload, layout, host_limit(comm)):
                layout = replace(layout, async_save=False)
                offloaded = layout.offload == "disk"
                reason = "--offload disk keeps the state out of memory" if offloaded else "no copy of the state fits"
                text += f" Saves will pause training, since {reason}."
            elif snapshot >= 1 << 20:
                text += f" Saving in the background takes another {readable(snapshot)} on the host."
        console.say(text)
    if memory.total > limit:
        console.say(f"WARNING: this layout is likely to run out of memory. {advice_to_fit(workload, layout, limit)}.")
    return layout
