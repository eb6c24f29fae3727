"""The memory that a rank needs."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from mpitrain.config import Layout
from mpitrain.cost import muon
from mpitrain.cost.sampling import sampling_bytes
from mpitrain.cost.workload import Stage, Workload, elements, seen_by_units
from mpitrain.cost.zero_trace import pool_bytes
from mpitrain.kernels.arena import HEADROOM
from mpitrain.kernels.fixed_point import BLOCK
from mpitrain.parallel.loading import HOST_PIECE, PIECE
from mpitrain.parallel.mesh import layout_beside
from mpitrain.parallel.schedules import actions_of, last_kind
from mpitrain.storage.writer import ROUND_BYTES

DEVICE_RUNTIME = 2 << 30
"""An allowance for a GPU's context, libraries and graphs."""


class Memory(NamedTuple):
    """Bytes on one rank: on its device, if it has one."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    """Unsharded weights and gradients, a pipeline's send buffers, and the keys and values of decoding."""
    runtime: int
    """With the buffers through which a checkpoint is written, or a collective passes between nodes."""
    offloaded: int
    """On the host or the disk, and so no part of the total."""
    neighbours: int
    """Other ranks' buffers that it reads where they lie. They take no space, but `ps` counts them."""
    snapshot: int = 0
    """The copy that a save in the background is written from. `memory_of` leaves it out, since a run can do without."""

    @property
    def resident(self) -> int:
        return sum(self) - self.offloaded

    @property
    def total(self) -> int:
        return self.resident - self.neighbours


def readable(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB" if size < 2**32 else f"{size / 2**30:,.1f} GiB"


def most_in_flight(layout: Layout, micro_batches: int) -> list[int]:
    """For each stage, the most micro-batches whose activations it holds at once, counting each chunk's."""
    change = {"forward": 1, last_kind(layout): -1}
    schedule = (actions_of(stage, layout, micro_batches) for stage in range(layout.pp))
    return [max(itertools.accumulate(change.get(action.kind, 0) for action in actions)) for actions in schedule]


def in_flight(workload: Workload, layout: Layout) -> list[int]:
    """The same, quickly: after a few rounds a schedule repeats itself, unless it holds every micro-batch."""
    if not workload.train:
        return [1] * layout.pp
    few = min(layout.micro_batches, 2 * layout.chunks)
    key = "in flight", layout.schedule, layout.pp, layout.chunks, few
    counts = workload.cached(key, lambda: most_in_flight(layout, few))
    return [layout.micro_batches if count == 2 * layout.chunks else count for count in counts]


class Footprint(NamedTuple):
    """The bytes of a stage that grow with the size of a micro-batch."""

    kept: int
    """For one micro-batch on its largest chunk."""
    scratch: int
    message: int
    """The largest that it sends to another stage."""


def footprints(workload: Workload, layout: Layout) -> list[Footprint]:
    examples = workload.fullest_micro_batch(layout)
    key = "footprints", layout.pp, layout.chunks, layout.cuts, seen_by_units(layout), examples
    return workload.cached(key, lambda: _footprints(workload, layout, examples))


def _footprints(workload: Workload, layout: Layout, examples: int) -> list[Footprint]:
    traces, chunks = workload.traces(layout, examples), workload.chunks(layout)
    boundaries = [0, *(traces[chunk.start].input_bytes for chunk in chunks[1:]), 0]
    of_chunks = []
    for chunk, messages in zip(chunks, itertools.pairwise(boundaries), strict=True):
        own = traces[chunk.start : chunk.stop]
        kept = [trace.forward.kept_bytes + trace.backward.kept_bytes for trace in own]
        scratch = max(max(trace.forward.scratch_bytes, trace.backward.scratch_bytes) for trace in own)
        # Without a backward pass, the units take turns in two arenas.
        held = sum(kept) if workload.train else 2 * max(kept) + max(trace.input_bytes for trace in own)
        of_chunks.append(Footprint(held + sum(messages), scratch, max(messages)))
    return [Footprint(*map(max, zip(*of_chunks[stage :: layout.pp], strict=True))) for stage in range(layout.pp)]


def validation_cache_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """The decoding states of validation, which translates a micro-batch's worth of sentences at a time."""
    train, config = workload.train, workload.config
    if not (train and train.eval_every and config.is_encoder_decoder) or train.samples:
        return 0
    sentences = min(
        workload.largest_micro_batch(layout) / layout.cp, train.eval_sentences / workload.data_ranks(layout)
    )
    longest_output = 3 * workload.lengths.source  # A poor model runs to its limit.
    units = workload.model(layout).units
    values = sum(
        size.per_source_token * workload.lengths.source
        + train.eval_beam * (size.per_token * longest_output + size.per_sequence)
        for size in (units[at].decode_size for chunk in stage.chunks for at in chunk)
    )
    return int(sentences * values / layout.tp * workload.weight_size)


def optimizer_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """A rank's moments and, in mixed precision, its master weights."""
    masters = elements(stage.trained, sharded=True) if workload.weight_size != workload.sum_size else 0
    return (masters + sum(count // flat.shards for flat, count in stage.moments.items())) * workload.sum_size


def checkpoint_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """What one rank of the stage writes."""
    own = ((flat.size + count) / workload.copies(layout, flat) for flat, count in stage.moments.items())
    return int(sum(own) * workload.sum_size)


def snapshot_bytes(workload: Workload, layout: Layout) -> int:
    """The host memory that a save in the background takes."""
    return max(checkpoint_bytes(workload, layout, stage) for stage in workload.stages(layout))


def neighbours_bytes(workload: Workload, layout: Layout, exchanged: int, reduced: int) -> int:
    """`exchanged` bytes are shared with the shard group, and `reduced` with the ranks that hold the same shard."""
    if workload.kernels.on_device:
        return 0
    data_on_node = min(workload.data_ranks(layout), max(workload.ranks_per_node // layout.tp, 1))
    shards_on_node = min(workload.shards(layout), data_on_node)
    copies_on_node = data_on_node // shards_on_node
    return exchanged * (shards_on_node - 1) // shards_on_node + reduced * (copies_on_node - 1) // copies_on_node


def share_exchanged(workload: Workload, layout: Layout, stage: Stage) -> float:
    """Leaves out the experts that no other rank of the node holds."""
    if layout.ep < min(workload.data_ranks(layout), workload.ranks_per_node // layout.tp):
        return 1.0
    return elements([flat for flat in stage.flats if not flat.is_spread], False) / elements(stage.flats, False)


def network_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """What a reduce-scatter or an all-gather between nodes holds while it runs: up to 2.5 times a rank's part."""
    on_node = max(workload.ranks_per_node // layout.tp, 1)
    if workload.shards(layout) <= on_node:
        return 0
    return int(2.5 * max((flat.size for flat in stage.flats), default=0) * workload.accumulator.itemsize / on_node)


def rounded_gradient_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """The floats that `--bitwise` keeps beside its integers: the owned gradient, its squares, and one unit's."""
    if not workload.pieces:
        return 0
    owned = elements(stage.trained, sharded=True)
    lent = max((bucket.size for flat in stage.trained for bucket in flat.offsets), default=0)
    return (owned + owned // BLOCK + lent) * workload.sum_size


def state_memory(workload: Workload, layout: Layout, stage: Stage) -> Memory:
    """What does not depend on the micro-batches. A frozen parameter has only its weight."""
    on_device, zero = workload.kernels.on_device, workload.zero(layout)
    weights = elements(stage.flats, sharded=zero == 3) * workload.weight_size
    gradients = elements(stage.trained, sharded=zero >= 2) * workload.accumulator.itemsize
    state = optimizer_bytes(workload, layout, stage)
    buffers, piece = (2, HOST_PIECE) if layout.offload == "host" else (1, PIECE)
    staged = buffers * min(state, state * piece // max(elements(stage.trained, sharded=True), 1))
    offloads = layout.offload == "disk" or (layout.offload == "host" and on_device)
    pools = pool_bytes(workload, layout, stage)
    exchanged = pools + (weights if zero in (1, 2) else 0) + (gradients if zero == 1 else 0)
    # A checkpoint passes through a buffer, which is copied twice on its way into the file's order.
    writing = min(3 * ROUND_BYTES, 3 * checkpoint_bytes(workload, layout, stage) // 2)
    host_runtime = workload.host_runtime + max(writing, network_bytes(workload, layout, stage))
    shared = share_exchanged(workload, layout, stage)
    return Memory(
        weights=weights,
        gradients=gradients + rounded_gradient_bytes(workload, layout, stage),
        optimizer=(staged if offloads else state) + muon.working_bytes(workload, stage),
        activations=0,
        buffers=pools,
        runtime=DEVICE_RUNTIME if on_device else host_runtime,
        offloaded=state if offloads else 0,
        neighbours=int(shared * neighbours_bytes(workload, layout, exchanged, reduced=0 if zero == 1 else gradients)),
    )


def stage_memory(workload: Workload, layout: Layout, stage: Stage, footprint: Footprint, held: int) -> Memory:
    """With `held` micro-batches in flight."""
    key = "state", stage, layout.zero, layout.offload, last_kind(layout)
    state = workload.cached(key, lambda: state_memory(workload, layout, stage))
    examples = workload.largest_micro_batch(layout)
    _, packed_bytes = workload.micro_batch(layout, examples)
    cache = validation_cache_bytes(workload, layout, stage)
    sampling = workload.cached(("sampling", stage, layout.cp), lambda: sampling_bytes(workload, layout, stage))
    if workload.kernels.on_device:
        headroom = HEADROOM
        inputs = held * packed_bytes
    else:
        headroom = 1  # A host's pages cost nothing until they are touched.
        # The next batch is packed while this one is in use.
        inputs = 2 * packed_bytes * workload.replica_examples(layout) // examples
        cache = max(cache - (state.runtime - workload.host_runtime), 0)  # A run validates and saves in turn.
    messages = held + 1 + workload.kernels.on_device  # For NCCL, a turn's messages are joined.
    return state._replace(
        activations=int(headroom * (held * footprint.kept + footprint.scratch + inputs)),
        buffers=state.buffers + int(headroom * messages * footprint.message) + cache + sampling,
    )


def least_bytes(workload: Workload, layout: Layout) -> int:
    """A quick bound from below: an even share of weights and gradients, or the first stage's activations."""
    zero, shards = workload.zero(layout), workload.shards(layout)
    model = workload.model(layout)
    parameters, trained = workload.cached("counts", lambda: (model.parameter_count, model.trained_parameter_count))
    weights = parameters * workload.weight_size // (shards if zero == 3 else 1)
    gradients = trained * workload.sum_size // (shards if zero >= 2 else 1)
    state = (weights + gradients) // (layout.tp * layout.pp * layout.ep)
    return max(state, in_flight(workload, layout)[0] * footprints(workload, layout)[0].kept)


def with_companion(workload: Workload, layout: Layout, own: Memory, stage: int) -> Memory:
    """Adds a teacher's or a reference's pass. A teacher's last hidden states are kept for the whole step."""
    if not (companion := workload.companion):
        return own
    layout = layout_beside(layout, companion.config)
    theirs = stage_memory(companion, layout, companion.stages(layout)[stage], footprints(companion, layout)[stage], 1)
    if not workload.has_second_model:  # It shares all but the two arenas in which its units take turns.
        traces = companion.traces(layout, workload.fullest_micro_batch(layout))
        return own._replace(activations=own.activations + 2 * max(trace.forward.kept_bytes for trace in traces))
    rows = workload.lengths.rows(workload.replica_examples(layout)).labelled / layout.cp
    hidden = rows * workload.teacher.width * workload.weight_size if workload.teacher and stage == layout.pp - 1 else 0
    return own._replace(
        weights=own.weights + theirs.weights,
        activations=own.activations + theirs.activations + int(hidden),
        buffers=own.buffers + theirs.buffers,
        neighbours=own.neighbours + theirs.neighbours,
    )


def memory_of(workload: Workload, layout: Layout) -> Memory:
    """What the fullest rank needs. The layout must name its micro-batches."""
    of_stages = zip(workload.stages(layout), footprints(workload, layout), in_flight(workload, layout), strict=True)
    memories = (stage_memory(workload, layout, stage, footprint, held) for stage, footprint, held in of_stages)
    return max(
        (with_companion(workload, layout, memory, stage) for stage, memory in enumerate(memories)),
        key=lambda memory: memory.total,
    )
