"""Weights and gradients as flat buffers, under every ZeRO stage.

| Stage | Weights | Gradients | A rank updates |
| 0     | whole   | whole     | everything     |
| 1     | whole   | whole     | its shard      |
| 2     | whole   | shard     | its shard      |
| 3     | shard   | shard     | its shard      |
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Layout
from mpitrain.kernels import Array, Kernels
from mpitrain.model import Bucket, Unit
from mpitrain.model.parameters import ALIGNMENT, Views, cut, round_up
from mpitrain.parallel.mesh import Mesh
from mpitrain.parallel.zero import GatheredWeights, ScatteredGradients, allocate


@dataclass
class BucketBuffer:
    """One bucket on this rank. Ranges count from the bucket's start."""

    bucket: Bucket
    size: int
    """Padded to equal shards."""
    shard: slice
    owned: slice
    """What this rank updates."""
    unique: slice
    """What it counts in the norm and saves: over all ranks, every parameter once."""
    tie: Communicator | None
    """The stages that hold this bucket, if there are several."""
    weights: Array = None
    gradient: Array = None

    def part(self, array: Array, span: slice) -> Array:
        """A range of `weights` or `gradient`, whether that is whole or a shard."""
        first = 0 if len(array) == self.size else self.shard.start
        return array[span.start - first : span.stop - first]


def holders(chunks: Sequence[Sequence[Unit]], stages: int) -> dict[Bucket, frozenset[int]]:
    found: dict[Bucket, frozenset[int]] = {}
    for index, chunk in enumerate(chunks):
        for bucket in (bucket for unit in chunk for bucket in unit.buckets):
            found[bucket] = found.get(bucket, frozenset()) | {index % stages}
    return found


def padded_size(bucket: Bucket, shards: int) -> int:
    return round_up(bucket.size, ALIGNMENT * shards)


class ParameterBuffers:
    def __init__(
        self, chunks: Sequence[Sequence[Unit]], mesh: Mesh, kernels: Kernels, layout: Layout, training: bool
    ) -> None:
        self.mesh, self.kernels, self.layout = mesh, kernels, layout
        self.zero = layout.zero if mesh.data.size > 1 else 0
        stages = holders(chunks, layout.pp)
        ties = {members: mesh.stages(members) for members in dict.fromkeys(stages.values()) if len(members) > 1}
        self.slots = {
            bucket: self._slot(bucket, min(members) == mesh.pipeline.rank, ties.get(members))
            for bucket, members in stages.items()
            if mesh.pipeline.rank in members
        }
        self._lay_out("weights", kernels.dtype, sharded=self.zero == 3)
        if training:
            self.all_gradients = self._lay_out("gradient", kernels.sum_dtype, sharded=self.zero >= 2)
        slots = self.slots.items()
        self.gathered = GatheredWeights(mesh.data, kernels, kernels.dtype)
        self.scattered = ScatteredGradients(mesh.data, kernels, kernels.sum_dtype)
        self.weight_views = {b: b.views(slot.weights) for b, slot in slots if self.zero < 3}
        self.gradient_views = {b: b.views(slot.gradient) for b, slot in slots if self.zero < 2 and training}
        self.reductions: list[Any] = []

    def _slot(self, bucket: Bucket, first_holder: bool, tie: Communicator | None) -> BucketBuffer:
        data = self.mesh.data
        size = padded_size(bucket, data.size)
        shard = cut(size, data.rank, data.size)
        copies_until = size if not first_holder else bucket.replicated_until if self.mesh.tensor.rank else 0
        unique = slice(min(max(shard.start, copies_until), shard.stop), shard.stop)
        return BucketBuffer(bucket, size, shard, shard if self.zero else slice(0, size), unique, tie)

    def _lay_out(self, field: str, dtype: Any, sharded: bool) -> Array:
        sizes = [slot.size // (self.mesh.data.size if sharded else 1) for slot in self.slots.values()]
        exchanged = not sharded and (field == "gradient" or self.zero > 0)
        flat = rest = allocate(self.mesh.data if exchanged else None, self.kernels, sum(sizes), dtype)
        for slot, size in zip(self.slots.values(), sizes, strict=True):
            setattr(slot, field, rest[:size])
            rest = rest[size:]
        return flat

    def weights(self, bucket: Bucket) -> AbstractContextManager[Views]:
        if self.zero < 3:
            return nullcontext(self.weight_views[bucket])
        return self.gathered.lend(bucket, self.slots[bucket].weights)

    def gradients(self, bucket: Bucket) -> AbstractContextManager[Views]:
        if self.zero < 2:
            return nullcontext(self.gradient_views[bucket])
        return self.scattered.lend(bucket, self.slots[bucket].gradient)

    def prefetch(self, bucket: Bucket | None) -> None:
        """Starts to gather a bucket that is certain to be used."""
        if bucket and self.zero == 3:
            self.gathered.start(bucket, self.slots[bucket].weights)

    def drop_buffers(self) -> None:
        """Makes room between steps. Every rank of the data group must call it."""
        self.gathered.spare.clear()
        self.scattered.spare.clear()

    def clear_gradients(self) -> None:
        self.kernels.copy(self.all_gradients, None)

    def start_gradient_sync(self, bucket: Bucket) -> None:
        """This rank has nothing more to add to a gradient, so its reduction can overlap the rest of the step."""
        slot, data = self.slots[bucket], self.mesh.data
        if self.zero == 0 and data.size > 1:
            self.reductions.append(data.all_reduce(slot.gradient, wait=False))
        elif self.zero == 1:
            self.reductions.append(data.reduce_scatter(slot.gradient[slot.shard], slot.gradient, wait=False))

    def finish_gradient_sync(self) -> None:
        """Afterwards each owned range holds the whole batch's gradient, the same bits in every copy."""
        while self.reductions:
            self.reductions.pop(0).wait()
        self.scattered.drain()
        tensor = self.mesh.tensor
        for bucket, slot in self.slots.items():
            replicated = slice(slot.owned.start, min(slot.owned.stop, bucket.replicated_until))
            if tensor.size > 1 and replicated.start < replicated.stop:
                # Without sequence parallelism all have it already, but hosts of two makes would round it apart.
                agree = tensor.all_reduce if self.layout.sequence_parallel else tensor.broadcast
                agree(slot.part(slot.gradient, replicated))
            if slot.tie:
                slot.tie.all_reduce(slot.part(slot.gradient, slot.owned))

    def all_gather_weights(self) -> None:
        """After each rank has changed its owned ranges."""
        if self.zero in (1, 2):
            data, slots = self.mesh.data, self.slots.values()
            for pending in [data.all_gather(slot.weights, slot.weights[slot.shard], wait=False) for slot in slots]:
                pending.wait()
