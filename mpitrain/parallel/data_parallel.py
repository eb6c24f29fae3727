"""Data parallelism: this rank's weights and gradients, and the gradient sync, under every ZeRO stage.

| Stage | Weights | Gradients | In the shard group, a step does                      |
| 0     | whole   | whole     | nothing: it is one rank                              |
| 1     | whole   | whole     | a reduce-scatter, and an all-gather after the update |
| 2     | whole   | shard     | the same, with a reduce-scatter for each micro-batch |
| 3     | shard   | shard     | a reduce-scatter and two all-gathers a micro-batch   |

The shard group is the ranks over which ZeRO shards: FSDP's shard dimension. The replicate group is the ranks that hold
the same shard: DDP's dimension. It then all-reduces that shard, which is all of plain data parallelism, and the second
half of hybrid sharding.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np

from mpitrain.comm import Communicator, Pending
from mpitrain.config import Layout
from mpitrain.kernels import Accum, Array, Float, Kernels
from mpitrain.kernels.fixed_point import BLOCK
from mpitrain.model import Bucket, Unit
from mpitrain.model.parameters import ALIGNMENT, Views, cut
from mpitrain.parallel.bitwise import ExactGradients
from mpitrain.parallel.flat_buffers import BucketShard, FlatBuffer, clipped, fuse, holders
from mpitrain.parallel.mesh import Mesh
from mpitrain.parallel.tensor_parallel import ReplicatedGradients
from mpitrain.parallel.zero import BufferPool, GatheredWeights, ScatteredGradients, allocate


class ParameterBuffers:
    exact: ExactGradients | None = None
    """Under `--bitwise`. `flat_gradients` are then integers, and the optimizer reads `rounded_gradients`."""

    def __init__(
        self,
        chunks: Sequence[Sequence[Unit]],
        mesh: Mesh,
        kernels: Kernels,
        layout: Layout,
        training: bool,
        bitwise: bool = False,
    ) -> None:
        self.mesh = mesh
        self.kernels = kernels
        shard_group = mesh.shard_group
        self.zero = layout.zero if shard_group.size > 1 else 0
        self.flats = fuse(chunks, layout, mesh.pipeline.rank, shard_group.size)
        self.trained = [flat for flat in self.flats if training and not flat.frozen]
        self.flat_of = {bucket: flat for flat in self.flats for bucket in flat.offsets}
        tied = {bucket: stages for bucket, stages in holders(chunks, layout.pp).items() if len(stages) > 1}
        groups = {stages: mesh.stages(stages) for stages in dict.fromkeys(tied.values())}
        self.ties = {
            self.flat_of[bucket]: group
            for bucket, stages in tied.items()
            if (group := groups[stages]) is not None and not bucket.frozen
        }
        """The stages that sum each tied gradient, in an order that all of them share."""

        weights_group = shard_group if self.zero in (1, 2) else None
        gradients_group = shard_group if self.zero == 1 else mesh.replicate_group
        self.may_narrow = kernels.reads_bfloat16_weights and not training and self.zero == 0
        self.all_weights, self.flat_weights = self._allocate(
            self.flats, kernels.dtype, weights_group, sharded=self.zero == 3
        )
        accumulator = np.dtype(np.int64) if bitwise else kernels.sum_dtype
        self.all_gradients, self.flat_gradients = self._allocate(
            self.trained, accumulator, gradients_group, sharded=self.zero >= 2
        )
        if bitwise:
            self.exact = ExactGradients(kernels, (unit for chunk in chunks for unit in chunk))
            _, self.rounded_gradients = self._allocate(self.trained, kernels.sum_dtype, None, sharded=True)
            self.squares = {
                flat: kernels.empty(len(own) // BLOCK, own.dtype) for flat, own in self.rounded_gradients.items()
            }
        self.gathered = GatheredWeights(shard_group, kernels, kernels.dtype)
        self.scattered = ScatteredGradients(shard_group, kernels, accumulator)
        self.weight_views = self._views(self.flat_weights) if self.zero < 3 else {}
        self.gradient_views = self._views(self.flat_gradients) if self.zero < 2 else {}

        self.shards = [shard for flat in self.flats for shard in self._bucket_shards(flat)]
        self.trained_shards = [shard for shard in self.shards if shard.gradient is not None]
        self.replicated = ReplicatedGradients(self.trained_shards, mesh.tensor, kernels, layout.sequence_parallel)
        self.scattering: list[tuple[FlatBuffer, Pending | None]] = []
        self.reducing: list[Pending] = []

    # Memory

    def _allocate(
        self, flats: list[FlatBuffer], dtype: Any, group: Communicator | None, sharded: bool
    ) -> tuple[Array, dict[FlatBuffer, Array]]:
        """One array, and each buffer's part of it. `group` exchanges it where it lies."""
        sizes = {flat: flat.size // flat.shards if sharded else flat.size for flat in flats}
        if self.may_narrow:  # Untouched pages cost nothing if the type changes, and loading writes all that is read.
            whole = self.kernels.empty(sum(sizes.values()), dtype)
        else:
            whole = allocate(group if flats else None, self.kernels, sum(sizes.values()), dtype)
        parts, start = {}, 0
        for flat, size in sizes.items():
            parts[flat] = whole[start : start + size]
            start += size
        return whole, parts

    def hold_weights_as(self, dtype: Any) -> None:
        """Where `may_narrow` allows it. The weights must then be loaded."""
        self.all_weights, self.flat_weights = self._allocate(self.flats, dtype, None, sharded=False)
        self.weight_views = self._views(self.flat_weights)
        self.shards = [shard for flat in self.flats for shard in self._bucket_shards(flat)]

    @staticmethod
    def _views(arrays: dict[FlatBuffer, Array]) -> dict[Bucket, Views]:
        return {bucket: bucket.views(arrays[flat][at:]) for flat in arrays for bucket, at in flat.offsets.items()}

    def _own(self, flat: FlatBuffer, array: Array) -> Array:
        """This rank's shard of a buffer's weights or gradient, whether those are whole or sharded at rest."""
        if len(array) < flat.size:
            return array
        return array[cut(flat.size, self.mesh.shard_group.rank, flat.shards)]

    def _bucket_shards(self, flat: FlatBuffer) -> Iterator[BucketShard]:
        mesh = self.mesh
        shard = cut(flat.size, mesh.shard_group.rank, flat.shards)
        blocks = cut(flat.size // flat.shards // ALIGNMENT, mesh.replicate_group.rank, mesh.replicate_group.size)
        weights: Float = self._own(flat, self.flat_weights[flat])
        gradients = self.rounded_gradients if self.exact else self.flat_gradients
        gradient: Accum = self._own(flat, gradients[flat]) if flat in gradients else None
        for bucket, offset in flat.offsets.items():
            first = shard.start - offset
            owned = clipped(slice(first, first + len(weights)), 0, bucket.size)
            # Copies count on their first holder: the first stage of a tie, and tensor rank 0.
            copies_until = bucket.replicated_until if mesh.tensor.rank > 0 else 0
            if mesh.pipeline.rank > min(flat.stages):
                copies_until = bucket.size
            unique = slice(max(first + blocks.start * ALIGNMENT, copies_until), first + blocks.stop * ALIGNMENT)
            local = clipped(slice(-first, bucket.size - first), 0, len(weights))
            yield BucketShard(
                bucket=bucket,
                owned=owned,
                unique=clipped(unique, owned.start, owned.stop),
                weights=weights[local],
                gradient=None if gradient is None else gradient[local],
            )

    def drop_buffers(self) -> None:
        """Makes room between steps. Every rank of the shard group must call it."""
        self.gathered.spare.clear()
        self.scattered.spare.clear()

    # What units borrow

    def weights(self, bucket: Bucket) -> AbstractContextManager[Views]:
        if self.zero < 3:
            return nullcontext(self.weight_views[bucket])
        return self._unsharded(self.gathered, self.flat_weights, bucket)

    def gradients(self, bucket: Bucket) -> AbstractContextManager[Views]:
        if self.exact:
            return self.exact.lend(bucket, self._accumulator(bucket))
        if self.zero < 2:
            return nullcontext(self.gradient_views[bucket])
        return self._unsharded(self.scattered, self.flat_gradients, bucket)

    @contextmanager
    def _accumulator(self, bucket: Bucket) -> Iterator[Array]:
        flat = self.flat_of[bucket]
        at_rest = self.flat_gradients[flat]
        with self.scattered.lend(flat, at_rest) if self.zero >= 2 else nullcontext(at_rest) as whole:
            yield whole[flat.offsets[bucket] :][: bucket.size]

    @contextmanager
    def _unsharded(self, pool: BufferPool, shards: dict[FlatBuffer, Array], bucket: Bucket) -> Iterator[Views]:
        flat = self.flat_of[bucket]
        with pool.lend(flat, shards[flat]) as whole:
            yield bucket.views(whole[flat.offsets[bucket] :])

    def addresses(self, unit: Unit) -> tuple[int, ...]:
        """Where ZeRO has put a unit's own weights and gradients this time. A CUDA graph holds on to addresses."""
        flats = [self.flat_of[bucket] for bucket in unit.own_buckets]
        buffers = (pool.unsharded.get(flat) for pool in (self.gathered, self.scattered) for flat in flats)
        return tuple(0 if buffer is None else self.kernels.address(buffer.whole) for buffer in buffers)

    def walk(
        self, units: Sequence[Unit], weights: bool, gradients: bool, completed: Collection[FlatBuffer] = ()
    ) -> Iterator[Unit]:
        """FSDP's unshard, prefetch and reshard, around each unit that it yields.

        The pass needs the units' weights, their gradients or both.
        Under ZeRO a buffer stays whole from its first unit to its last, and the next one's weights are prefetched.
        The pass completes the gradients of `completed`, so their sync starts as soon as their last unit is done.
        """
        gathers = weights and self.zero == 3
        scatters = gradients and self.zero >= 2
        if not (gathers or scatters or completed):
            yield from units
            return
        last_unit = {self.flat_of[bucket]: unit for unit in units for bucket in unit.buckets}
        needs = {
            unit: dict.fromkeys(self.flat_of[bucket] for bucket in unit.own_buckets)
            for unit in units
            if unit.needs_backward or not gradients
        }
        upcoming = list(dict.fromkeys(flat for flats in needs.values() for flat in flats))
        held: dict[FlatBuffer, ExitStack] = {}
        for unit in units:
            starting = [flat for flat in needs.get(unit, ()) if flat not in held]
            if gathers:
                for flat in upcoming[: len(starting) + 1]:
                    self.gathered.start(flat, self.flat_weights[flat])
            for flat in starting:
                upcoming.remove(flat)
                held[flat] = ExitStack()
                if gathers:
                    held[flat].enter_context(self.gathered.lend(flat, self.flat_weights[flat]))
                if scatters and not flat.frozen:
                    held[flat].enter_context(self.scattered.lend(flat, self.flat_gradients[flat]))
            yield unit
            for flat in dict.fromkeys(self.flat_of[bucket] for bucket in unit.buckets):
                if last_unit[flat] is unit:
                    if flat in held:
                        held.pop(flat).close()
                    if flat in completed:
                        self.start_gradient_sync(flat)

    # The gradient sync

    def zero_gradients(self) -> None:
        self.kernels.copy(self.all_gradients, None)

    def start_gradient_sync(self, flat: FlatBuffer) -> None:
        """This rank has nothing more to add to a gradient, so its reduction can overlap the rest of the step."""
        gradient = self.flat_gradients[flat]
        pending = None
        if self.zero == 1:
            pending = self.mesh.shard_group.reduce_scatter(self._own(flat, gradient), gradient, wait=False)
        self.scattering.append((flat, pending))
        if self.mesh.replicate_group.size > 1:
            # The newest reduce-scatter is left to travel, so that the backward pass need not wait for it.
            self._all_reduce_shards(leaving=1 if self.zero else 0)

    def _all_reduce_shards(self, leaving: int) -> None:
        while len(self.scattering) > leaving:
            flat, pending = self.scattering.pop(0)
            shard = self._own(flat, self.flat_gradients[flat])
            if pending is not None:
                pending.wait()
            if self.scattered.is_travelling(shard):
                self.scattered.drain()
            if self.mesh.replicate_group.size > 1:
                self.reducing.append(self.mesh.replicate_group.all_reduce(shard, wait=False))

    def finish_gradient_sync(self) -> None:
        """Afterwards each owned range holds the whole batch's gradient, with the same bits in every copy."""
        self._all_reduce_shards(leaving=0)
        while self.reducing:
            self.reducing.pop(0).wait()
        self.replicated.all_reduce()
        for flat, stages in self.ties.items():
            stages.all_reduce(self._own(flat, self.flat_gradients[flat]))
        for flat in self.trained if self.exact else ():
            sums = self._own(flat, self.flat_gradients[flat])
            self.kernels.from_fixed_point(self.rounded_gradients[flat], self.squares[flat], sums)

    def unique_squares(self) -> Iterator[Accum]:
        """Under `--bitwise`, the squares that this rank counts in the gradient norm, summed by block."""
        for shard in self.trained_shards:
            flat = self.flat_of[shard.bucket]
            first = flat.offsets[shard.bucket] - cut(flat.size, self.mesh.shard_group.rank, flat.shards).start
            yield self.squares[flat][(first + shard.unique.start) // BLOCK : (first + shard.unique.stop) // BLOCK]

    def all_gather_weights(self, flats: Sequence[FlatBuffer]) -> None:
        """Spreads what each rank has written to its shards, where weights are whole at rest."""
        if self.zero not in (1, 2):
            return
        gathering = []
        for flat in flats:
            weights = self.flat_weights[flat]
            gathering.append(self.mesh.shard_group.all_gather(weights, self._own(flat, weights), wait=False))
        for pending in gathering:
            pending.wait()
