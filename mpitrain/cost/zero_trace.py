"""What ZeRO-2 and ZeRO-3 gather, scatter and hold, found by walking the trainer's own pools over meta arrays."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from mpitrain.config import Layout
from mpitrain.cost.workload import Stage, Workload
from mpitrain.kernels.work import bytes_of
from mpitrain.parallel.data_parallel import ParameterBuffers
from mpitrain.parallel.dry_run import PASSES
from mpitrain.parallel.schedules import last_kind
from mpitrain.parallel.tracing import BucketUse, Collective, TracingGroup, TracingKernels, meta_array
from mpitrain.parallel.zero import Sharding

SAMPLED = 3
"""The pools stop growing after a few layers, so they are sized on this many of a kind at each end of a stage."""


class MetaBuffers(ParameterBuffers):
    """A stage's sharded buffers, with only what lending them needs."""

    def __init__(self, workload: Workload, layout: Layout, stage: Stage) -> None:
        self.workload = workload
        self.layout = layout
        self.zero = workload.zero(layout)
        tracing: Any = TracingKernels(workload.kernels)
        self.tracing = tracing
        shards = workload.shards(layout), workload.expert_shards(layout)
        groups: list[Any] = [TracingGroup(tracing, "shard", size, is_spread=bool(i)) for i, size in enumerate(shards)]
        self.shardings = [Sharding(group, group, layout.zero, tracing, workload.accumulator) for group in groups]
        self.flat_of = {bucket: flat for flat in stage.flats for bucket in flat.offsets}
        self.flat_weights = {flat: meta_array(flat.size // flat.shards, tracing.dtype) for flat in stage.flats}
        self.flat_gradients = {
            flat: meta_array(flat.size // flat.shards, workload.accumulator) for flat in stage.trained
        }

    def run_micro_batch(self, chunks: Sequence[Sequence[int]]) -> None:
        """Through the units with these indices, as the executor would."""
        units = self.workload.model(self.layout).units
        traces = self.workload.traces(self.layout, examples=1)
        passes = PASSES[: PASSES.index(last_kind(self.layout)) + 1] if self.workload.train else PASSES[:1]
        for name in passes:
            direction = 1 if name == "forward" else -1
            for chunk in chunks[::direction]:
                indices = chunk[::direction]
                walk = self.walk([units[at] for at in indices], weights=name != "weights", gradients=name != "forward")
                for unit, at in zip(walk, indices, strict=True):
                    if unit.shared:
                        self._repeat([use for use in getattr(traces[at], name).uses if use.bucket in unit.shared])

    def _repeat(self, uses: list[BucketUse]) -> None:
        blocks: dict[Any, AbstractContextManager[Any]] = {}
        for part, bucket, enters in uses:
            if part == "weights" and self.zero < 3:
                continue
            if enters:
                blocks[part, bucket] = self.weights(bucket) if part == "weights" else self.gradients(bucket)
                blocks[part, bucket].__enter__()
            else:
                blocks.pop((part, bucket)).__exit__(None, None, None)


def zero_collectives(workload: Workload, layout: Layout, stage: Stage) -> list[Collective]:
    """What one micro-batch gathers and scatters."""
    if workload.zero(layout) < 2:
        return []
    buffers = MetaBuffers(workload, layout, stage)
    buffers.run_micro_batch(stage.chunks)
    return buffers.tracing.trace.collectives


def pool_bytes(workload: Workload, layout: Layout, stage: Stage) -> int:
    """What the pools of unsharded buffers end up holding."""
    if workload.zero(layout) < 2:
        return 0
    units = workload.model(layout).units
    _, kinds = workload.model(layout).kinds
    flat_of = {bucket: flat for flat in stage.flats for bucket in flat.offsets}

    of_kind = defaultdict(list)
    for at in itertools.chain(*stage.chunks):
        of_kind[kinds[at]].append(at)
    sample = sorted({at for indices in of_kind.values() for at in indices[:SAMPLED] + indices[-SAMPLED:]})

    def run() -> int:
        buffers = MetaBuffers(workload, layout, stage)
        for _ in range(2):
            buffers.run_micro_batch([sample])
        for sharding in buffers.shardings:
            sharding.scattered.drain()
        return bytes_of(*(memory for pool in buffers.pools for memory in pool.spare))

    sizes = tuple((kinds[at], *(flat_of[bucket].size for bucket in units[at].buckets)) for at in sample)
    return workload.cached(
        ("pools", layout.tp, workload.expert_shards(layout) > 1, layout.tiles, layout.zero, last_kind(layout), sizes),
        run,
    )
