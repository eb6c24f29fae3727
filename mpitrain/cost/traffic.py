"""The collectives of a step that lie outside the units, and the messages and bytes that a whole step sends."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from mpitrain.config import Layout
from mpitrain.cost import muon
from mpitrain.cost.collectives import traffic_of, transfer
from mpitrain.cost.network import Topology
from mpitrain.cost.workload import Stage, Workload
from mpitrain.cost.zero_trace import zero_collectives
from mpitrain.parallel.bitwise import BINS
from mpitrain.parallel.dry_run import PASSES
from mpitrain.parallel.flat_buffers import FlatBuffer
from mpitrain.parallel.tracing import Collective
from mpitrain.stopping.monitor import REASONS

AGREEMENTS = (
    Collective("world", "all_reduce", 16),  # The loss and the gradient norm.
    Collective("world", "all_reduce", 4 * (len(REASONS) + 1)),  # Whether to stop.
    Collective("world", "all_reduce", 8),  # Whether a save has ended.
)
EXACT_SUMS = Collective("world", "all_reduce", 2 * BINS * 3 * 8)
"""Under `--bitwise`, the bins of the loss and the norm, which mostly take three digits."""
LOADER_BYTES = 24
"""What each replica tells the others of the next batch."""


class StepTraffic(NamedTuple):
    """In a step without validation or saving. What passes through a node's shared memory is no message."""

    messages: int
    """Sent by the busiest rank. A call into one of MPI's or NCCL's own collectives counts as one."""
    bytes: int
    """Sent by the busiest rank."""
    link_bytes: int
    """Sent by the busiest node to other nodes."""


def gradient_sync(workload: Workload, layout: Layout, flat: FlatBuffer) -> list[Collective]:
    """What starts once a buffer's gradient is complete. From ZeRO-2 on, its reduce-scatters lie in the passes."""
    nbytes = flat.size * workload.accumulator.itemsize
    all_reduce = Collective("replicate", "all_reduce", nbytes // flat.shards, False, flat.is_spread)
    if workload.zero(layout) == 1:
        return [Collective("shard", "reduce_scatter", nbytes, False, flat.is_spread), all_reduce]
    return [all_reduce]


def after_the_passes(workload: Workload, layout: Layout, stage: Stage) -> list[Collective]:
    """What no computing hides, from the end of the gradient sync to the next step's first pass."""
    collectives = [*AGREEMENTS, Collective("loaders", "all_gather", LOADER_BYTES * workload.replicas(layout))]
    if workload.pieces:
        collectives.append(EXACT_SUMS)
    if mixtures := workload.model(layout).mixtures:
        collectives.append(Collective("world", "all_reduce", 8 * len(mixtures) * workload.config.experts))
    if layout.tp > 1:
        replicated = sum(bucket.replicated_until for flat in stage.trained for bucket in flat.offsets)
        collectives.append(Collective("tensor", "all_reduce", replicated * workload.sum_size))
    for flat in stage.trained:
        if len(flat.stages) > 1:
            collectives.append(
                Collective("tie", "all_reduce", flat.size // flat.shards * workload.accumulator.itemsize)
            )
        if workload.zero(layout) in (1, 2):
            collectives.append(
                Collective("shard", "all_gather", flat.size * workload.weight_size, False, flat.is_spread)
            )
    return collectives + muon.collectives(workload, layout, stage)


def _stage_traffic(workload: Workload, layout: Layout, topology: Topology, number: int) -> StepTraffic:
    stage, chunks = workload.stages(layout)[number], workload.chunks(layout)
    collectives = Counter(after_the_passes(workload, layout, stage))
    for flat in stage.trained:
        collectives.update(gradient_sync(workload, layout, flat))
    for collective in zero_collectives(workload, layout, stage):
        collectives[collective] += layout.micro_batches

    messages = sent = link_bytes = 0
    for examples, count in Counter(workload.micro_batch_sizes(layout)).items():
        traces = workload.traces(layout, examples)
        for at in (at for chunk in stage.chunks for at in chunk):
            for collective in (each for name in PASSES for each in getattr(traces[at], name).collectives):
                collectives[collective] += count
        # A chunk sends activations to the next one, and their gradient to the one before.
        for chunk in range(number, layout.chunks, layout.pp):
            for neighbour in {chunk - 1, chunk + 1} - {-1, layout.chunks}:
                message = transfer(traces[chunks[max(chunk, neighbour)].start].input_bytes)
                messages += count * message.messages
                sent += count * message.bytes
                link_bytes += count * message.bytes * topology.crossing_ranks(number, neighbour % layout.pp)

    for collective, count in collectives.items():
        parts = topology.phases(collective)
        traffic = traffic_of(parts)
        messages += count * traffic.messages
        sent += count * traffic.bytes
        link_bytes += count * topology.ranks_per_node * sum(part.bytes for part in parts if part.between_nodes)
    return StepTraffic(messages, sent, link_bytes)


def step_traffic(workload: Workload, layout: Layout, oversubscribed: bool = False) -> StepTraffic:
    """The layout must name its micro-batches. With `oversubscribed`, a node has more ranks than cores."""
    topology = Topology(workload, layout, oversubscribed)
    of_stages = [_stage_traffic(workload, layout, topology, number) for number in range(layout.pp)]
    return StepTraffic(*map(max, zip(*of_stages, strict=True)))
