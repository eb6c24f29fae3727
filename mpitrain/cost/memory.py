"""The memory that a rank needs, and the number of micro-batches that fits."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpitrain.comm import Communicator
from mpitrain.config import Layout
from mpitrain.console import Console
from mpitrain.cost.dry_run import TracingGroup, TracingKernels, UnitTrace, kind_of, meta_array, size_of
from mpitrain.cost.limits import rank_limit
from mpitrain.cost.workload import Stage, Workload, shape_of
from mpitrain.kernels.arena import HEADROOM
from mpitrain.model.attention import CrossAttention, SelfAttention
from mpitrain.parallel.data_parallel import padded_size
from mpitrain.parallel.engine import PIECE
from mpitrain.parallel.schedules import actions_of, last_kind
from mpitrain.parallel.zero import GatheredWeights, ScatteredGradients
from mpitrain.storage.writer import ROUND_BYTES

HOST_TOKENS, DEVICE_TOKENS = 1100, 32768
"""Target tokens in a micro-batch that keep the products efficient; on a host, for each thread."""
HOST_RUNTIME, DEVICE_RUNTIME = 150 << 20, 2 << 30
"""Python, MPI and the kernels' code; or on a GPU its context, libraries and graphs, which is an allowance."""


class Memory(NamedTuple):
    """Bytes on one rank: on its device, if it has one."""

    weights: int
    gradients: int
    optimiser: int
    activations: int
    buffers: int
    """Gathered buckets, carries on their way, and validation's keys and values."""
    runtime: int
    """With the buffers for saving."""
    offloaded: int
    """On the host or the disk, and so no part of the total."""
    neighbours: int
    """Other ranks' buffers that it reads where they lie. They take no room, but `ps` counts them."""

    @property
    def total(self) -> int:
        return self.resident - self.neighbours

    @property
    def resident(self) -> int:
        return sum(self) - self.offloaded


def readable(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB" if size < 2**32 else f"{size / 2**30:,.1f} GiB"


def parts_of(memory: Memory) -> str:
    names = {"offloaded": "; also offloaded,", "neighbours": "; `ps` adds neighbours' buffers,"}
    parts = (
        f"{names.get(name, ', ' + name)} {readable(size)}" for name, size in memory._asdict().items() if size >> 20
    )
    return "".join(parts).removeprefix(", ")


def most_in_flight(layout: Layout, micros: int) -> list[int]:
    """For each stage, the most micro-batches whose activations it holds at once, counting each chunk's."""
    change = {"forward": 1, last_kind(layout): -1}
    schedule = (actions_of(stage, layout, micros) for stage in range(layout.pp))
    return [max(itertools.accumulate(change.get(action.kind, 0) for action in actions)) for actions in schedule]


def visits_in_flight(workload: Workload, layout: Layout) -> list[int]:
    """After a few rounds a schedule repeats itself, unless it holds every micro-batch."""
    if not workload.train:
        return [1] * layout.pp
    micros = min(layout.micro_batches, 2 * layout.chunks)
    key = "in flight", layout.schedule, layout.pp, layout.chunks, micros
    counts = workload.once(key, lambda: most_in_flight(layout, micros))
    return [layout.micro_batches if count == 2 * layout.chunks else count for count in counts]


def lent_bytes(workload: Workload, units: Sequence[UnitTrace], zero: int) -> int:
    """The buffers that ZeRO's lenders end up with, after two micro-batches through these units."""
    notes: Any = TracingKernels(workload.kernels)
    group: Any = TracingGroup(notes, "data", 1)
    gathered = GatheredWeights(group, notes, notes.dtype)
    scattered = ScatteredGradients(group, notes, notes.sum_dtype)
    lenders = {"gradients": scattered} | ({"weights": gathered} if zero == 3 else {})
    loans: dict[Any, Any] = {}
    for turns, name in 2 * [(units, "forward"), (units[::-1], "backward")][: 2 if workload.train else 1]:
        for index, turn in enumerate(turns):
            for ahead in turns[index : index + 2]:
                if zero == 3 and ahead.unit.bucket:
                    gathered.start(ahead.unit.bucket, meta_array(ahead.unit.bucket.size, notes.dtype))
            for of, bucket, begins in getattr(turn, name).uses:
                if of in lenders and begins:
                    loans[of, bucket] = lenders[of].lend(bucket, meta_array(bucket.size, notes.dtype))
                    loans[of, bucket].__enter__()
                elif of in lenders:
                    loans.pop((of, bucket)).__exit__(None, None, None)
    scattered.drain()
    return size_of(*gathered.spare, *scattered.spare)


class Footprint(NamedTuple):
    """What a stage's memory owes to the size of a micro-batch."""

    visit: int
    """Kept for one micro-batch on its largest chunk."""
    scratch: int
    activations: int


def footprints(workload: Workload, layout: Layout, examples: int) -> list[Footprint]:
    rehearsed, units = workload.traces(layout, examples), workload.model(layout).units
    turns, edges = [rehearsed[kind_of(unit)] for unit in units], [0, *workload.cuts(layout), len(units)]
    carries = [0, *(turns[edge].entering for edge in edges[1:-1]), 0]
    chunks = []
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        kept = sum(turn.forward.kept + turn.backward.kept for turn in turns[start:stop])
        scratch = max(max(turn.forward.scratch, turn.backward.scratch) for turn in turns[start:stop])
        chunks.append((kept + sum(carries[index : index + 2]), scratch, max(carries[index : index + 2])))
    return [Footprint(*map(max, zip(*chunks[stage :: layout.pp], strict=True))) for stage in range(layout.pp)]


def cache_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """The keys and values of validation, which translates a micro-batch's worth of sentences at a time."""
    train, config, source = workload.train, workload.config, workload.lengths.source
    if not (train and train.eval_every and source):
        return 0
    sentences = min(workload.largest_micro_batch(layout) / layout.cp, train.eval_sentences / workload.shards(layout))
    rows = {CrossAttention: source, SelfAttention: train.eval_beam * 3 * source}  # a poor model runs to its limit
    total = sum(rows.get(type(unit), 0) for chunk in stage.chunks for unit in chunk if unit.stack == "decoder")
    return int(
        sentences * total * 2 * config.key_heads // layout.tp * config.head_size * workload.kernels.dtype.itemsize
    )


def state_memory(workload: Workload, layout: Layout, stage: Stage) -> Memory:
    """What does not depend on the micro-batches."""
    kernels, training, shards, zero = (
        workload.kernels,
        bool(workload.train),
        workload.shards(layout),
        workload.zero(layout),
    )
    whole = sum(padded_size(bucket, shards) for bucket in stage.buckets)
    weights = whole // (shards if zero == 3 else 1) * kernels.dtype.itemsize
    gradients = whole // (shards if zero >= 2 else 1) * kernels.sum_dtype.itemsize * training
    owned = whole // (shards if zero else 1) * training
    each = (2 + (kernels.dtype != kernels.sum_dtype)) * kernels.sum_dtype.itemsize
    offloads = layout.offload == "disk" or (layout.offload == "host" and kernels.on_device)
    lent = 0
    if zero >= 2:
        kinds = tuple(dict.fromkeys(kind_of(unit) for chunk in stage.chunks for unit in chunk))
        turns = (workload.traces(layout, 1)[kind] for kind in kinds)
        key = "lent", layout.tp, layout.tiles, kinds, zero
        lent = workload.once(key, lambda: lent_bytes(workload, [*turns], zero))
    # A checkpoint passes through a buffer, which is copied twice on its way into the file's order.
    saved = 3 * kernels.sum_dtype.itemsize * whole // shards * training
    exchanged = lent + weights * (zero in (1, 2)) + gradients * (zero < 2)
    on_node = min(shards, max(workload.ranks_per_node // layout.tp, 1))
    in_place = not kernels.on_device and (on_node == shards or zero == 0)
    return Memory(
        weights=weights,
        gradients=gradients,
        optimiser=(min(owned, PIECE) if offloads else owned) * each,
        activations=0,
        buffers=lent,
        runtime=DEVICE_RUNTIME if kernels.on_device else HOST_RUNTIME + min(3 * ROUND_BYTES, 3 * saved // 2),
        offloaded=owned * each * offloads,
        neighbours=exchanged * (on_node - 1) // on_node * in_place,
    )


def stage_memory(workload: Workload, layout: Layout, stage: Stage, footprint: Footprint, in_flight: int) -> Memory:
    key = "state", id(stage), layout.zero, layout.offload
    state = workload.once(key, lambda: state_memory(workload, layout, stage))
    examples = workload.largest_micro_batch(layout)
    inputs = workload.rows(layout, examples)[1] * workload.share(layout) // examples
    headroom = HEADROOM if workload.kernels.on_device else 1  # a host's pages cost nothing until they are touched
    activations = int(headroom * (in_flight * footprint.visit + footprint.scratch + inputs))
    staging = 0 if workload.kernels.on_device else state.runtime - HOST_RUNTIME
    cache = max(cache_bytes(workload, layout, stage) - staging, 0)  # a run validates and saves in turn
    carries = int(headroom * (in_flight + 1) * footprint.activations)
    return state._replace(activations=activations, buffers=state.buffers + carries + cache)


def memory_of(workload: Workload, layout: Layout) -> Memory:
    """Of the rank that needs most. The layout must name its micro-batches."""
    examples, stages = workload.largest_micro_batch(layout), workload.stages(layout)
    sizes = workload.once(
        ("footprints", id(stages), shape_of(layout), examples), lambda: footprints(workload, layout, examples)
    )
    in_flight = visits_in_flight(workload, layout)
    each = (stage_memory(workload, layout, *stage) for stage in zip(stages, sizes, in_flight, strict=True))
    return max(each, key=lambda memory: memory.total)


def efficient_micro_batches(workload: Workload, layout: Layout) -> int:
    tokens = workload.examples * workload.lengths.target / workload.shards(layout)
    kernels = workload.kernels
    most = DEVICE_TOKENS if kernels.on_device else HOST_TOKENS * kernels.threads
    wanted = -(-int(tokens) // most)
    # More micro-batches shrink a pipeline's bubble, while they are large enough for their products.
    filling = min(max(5 * int(tokens) // most, 4 * layout.pp), 8 * layout.pp) if layout.pp > 1 else 1
    return min(workload.share(layout), max(wanted, filling))


def default_micro_batches(workload: Workload, layout: Layout, limit: int) -> int:
    """The efficient number, or the fewest above it that fit. If none does, as many as still save memory."""

    def need(micros: int) -> int:
        return memory_of(workload, dataclasses.replace(layout, micro_batches=micros)).total

    counts = range(efficient_micro_batches(workload, layout), workload.share(layout) + 1)
    if need(counts[0]) <= limit:
        return counts[0]
    least = min(need(counts[0]), need(counts[-1]))
    enough = limit if least <= limit else 1.02 * least
    if need(counts[0]) <= enough:
        return counts[0]
    return counts[bisect.bisect_left(counts, True, key=lambda micros: need(micros) <= enough)]


def cure(workload: Workload, layout: Layout, limit: int) -> str:
    """The first flags, of ever greater cost, under which this mesh fits."""
    steps: list[tuple[str, dict[str, Any]]] = [
        *((f"--zero {stage}", {"zero": stage}) for stage in range(layout.zero + 1, 4) if workload.shards(layout) > 1),
        *([("--schedule 1f1b", {"schedule": "1f1b"})] if layout.pp > 1 and layout.schedule == "gpipe" else []),
    ]
    if not layout.recompute:
        steps.append(("--recompute", {"recompute": True}))
    if workload.train and layout.offload == "none":
        place = "host" if workload.kernels.on_device else "disk"
        steps.append((f"--offload {place}", {"offload": place}))
    flags: dict[str, str] = {}
    for flag, change in [("", {}), *steps]:
        flags |= dict.fromkeys(change, flag)
        layout = dataclasses.replace(layout, **change)
        micros = default_micro_batches(workload, layout, limit)
        if memory_of(workload, dataclasses.replace(layout, micro_batches=micros)).total <= limit:
            return "It would fit with " + " ".join([*flags.values(), f"--micro-batches {micros}"])
    return "Use --tp, --pp or more nodes; `mpitrain plan` shows what fits"


def choose_micro_batches(comm: Communicator, workload: Workload, layout: Layout, console: Console) -> int:
    """Collective. The layout's own number, or the default; with a warning if that will not fit."""
    limit = rank_limit(comm, workload.kernels)
    micros = layout.micro_batches or default_micro_batches(workload, layout, limit)
    layout = dataclasses.replace(layout, micro_batches=micros)
    memory = memory_of(workload, layout)
    if workload.train:
        console.say(f"A rank will need about {readable(memory.total)} of its {readable(limit)}: {parts_of(memory)}.")
    if memory.total > limit:
        console.say(f"WARNING: this layout is likely to run out of memory. {cure(workload, layout, limit)}.")
    return micros
