"""Data parallelism: this rank's weights and gradients, and the gradient sync, under every ZeRO stage.

| Stage | Weights | Gradients | In the shard group, a step does                      |
| 0     | whole   | whole     | nothing: it is one rank                              |
| 1     | whole   | whole     | a reduce-scatter, and an all-gather after the update |
| 2     | whole   | shard     | the same, with a reduce-scatter for each micro-batch |
| 3     | shard   | shard     | a reduce-scatter and two all-gathers a micro-batch   |

The shard group is the ranks over which ZeRO shards: FSDP's shard dimension. The replicate group is the ranks that hold
the same shard: DDP's dimension. It then all-reduces that shard, which is all of plain data parallelism, and the second
half of hybrid sharding. Under expert parallelism, the experts have two such groups of their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.config import Layout
from mpitrain.kernels import Accum, Array, Float, Kernels
from mpitrain.kernels.fixed_point import BLOCK
from mpitrain.model import Bucket, Unit
from mpitrain.model.parameters import ALIGNMENT, Views, cut
from mpitrain.parallel.bitwise import ExactGradients
from mpitrain.parallel.flat_buffers import BucketShard, FlatBuffer, clipped, fuse, holders
from mpitrain.parallel.mesh import Mesh
from mpitrain.parallel.tensor_parallel import ReplicatedGradients
from mpitrain.parallel.zero import BufferPool, Sharding, allocate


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
        accumulator = np.dtype(np.int64) if bitwise else kernels.sum_dtype
        self.shardings = [
            Sharding(each.shard_group, each.replicate_group, layout.zero, kernels, accumulator) for each in mesh.holders
        ]
        self.zero = self.shardings[0].zero
        self.flats = fuse(chunks, layout, mesh.pipeline.rank, *(each.shard_group.size for each in mesh.holders))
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

        any_read_only = not training or any(b.frozen for chunk in chunks for unit in chunk for b in unit.buckets)
        self.may_narrow = kernels.reads_bfloat16_weights and any_read_only and self.zero == 0
        """Whether the weights that are not trained may be held in bfloat16. It is the same on all ranks."""
        self.read_only = [flat for flat in self.flats if self.may_narrow and flat not in self.trained]
        _, self.flat_weights = self._allocate(
            [flat for flat in self.flats if flat not in self.read_only],
            kernels.dtype,
            lambda each: (each.shard_group if each.zero in (1, 2) else None, each.zero == 3),
        )
        self.all_gradients, self.flat_gradients = self._allocate(
            self.trained,
            accumulator,
            lambda each: (each.shard_group if each.zero == 1 else each.replicate_group, each.zero >= 2),
        )
        if bitwise:
            self.exact = ExactGradients(kernels, (unit for chunk in chunks for unit in chunk))
            _, self.rounded_gradients = self._allocate(self.trained, kernels.sum_dtype, lambda _: (None, True))
            self.squares = {
                flat: kernels.empty(len(own) // BLOCK, own.dtype) for flat, own in self.rounded_gradients.items()
            }
        self.gradient_views = self._views(self.flat_gradients)
        self.hold_read_only_as(kernels.dtype)
        self.trained_shards = [shard for shard in self.shards if shard.gradient is not None]
        self.replicated = ReplicatedGradients(self.trained_shards, mesh.tensor, kernels, layout.sequence_parallel)

    @property
    def untrained_shards(self) -> list[BucketShard]:
        return [shard for shard in self.shards if shard.gradient is None]

    def sharding_of(self, flat: FlatBuffer) -> Sharding:
        return self.shardings[flat.is_spread]

    def by_holders(self, shards: Sequence[BucketShard]) -> Iterator[tuple[Communicator, list[BucketShard]]]:
        """Each replicate group of this rank, with those of the shards that it holds."""
        for is_spread, sharding in enumerate(self.shardings):
            yield sharding.replicate_group, [shard for shard in shards if shard.bucket.is_spread == is_spread]

    # Memory

    def _allocate(
        self, flats: list[FlatBuffer], dtype: Any, placement: Callable[[Sharding], tuple[Communicator | None, bool]]
    ) -> tuple[list[Array], dict[FlatBuffer, Array]]:
        """An array for each sharding, and each buffer's part of those.

        `placement` gives the group that exchanges the array where it lies, and whether it holds only shards.
        """
        wholes, parts = [], {}
        for sharding in self.shardings:
            group, sharded = placement(sharding)
            own = [flat for flat in flats if self.sharding_of(flat) is sharding]
            sizes = [flat.size // flat.shards if sharded else flat.size for flat in own]
            wholes.append(allocate(group if own else None, self.kernels, sum(sizes), dtype))
            for flat, size, stop in zip(own, sizes, itertools.accumulate(sizes), strict=True):
                parts[flat] = wholes[-1][stop - size : stop]
        return wholes, parts

    def hold_read_only_as(self, dtype: Any) -> None:
        """They must then be loaded, which writes all that is read. Until then, their pages cost nothing."""
        whole = self.kernels.empty(sum(flat.size for flat in self.read_only), dtype)
        for flat in self.read_only:
            self.flat_weights[flat], whole = whole[: flat.size], whole[flat.size :]
        self.weight_views = self._views(self.flat_weights)
        self.shards = [shard for flat in self.flats for shard in self._bucket_shards(flat)]

    @staticmethod
    def _views(arrays: dict[FlatBuffer, Array]) -> dict[Bucket, Views]:
        """Of the buffers that are whole at rest."""
        whole = [flat for flat, array in arrays.items() if len(array) == flat.size]
        return {bucket: bucket.views(arrays[flat][at:]) for flat in whole for bucket, at in flat.offsets.items()}

    def _own(self, flat: FlatBuffer, array: Array) -> Array:
        """This rank's shard of a buffer's weights or gradient, whether those are whole or sharded at rest."""
        if len(array) < flat.size:
            return array
        return array[self._span(flat)]

    def _span(self, flat: FlatBuffer) -> slice:
        return cut(flat.size, self.sharding_of(flat).shard_group.rank, flat.shards)

    def _bucket_shards(self, flat: FlatBuffer) -> Iterator[BucketShard]:
        mesh, replicas = self.mesh, self.sharding_of(flat).replicate_group
        shard = self._span(flat)
        blocks = cut(flat.size // flat.shards // ALIGNMENT, replicas.rank, replicas.size)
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
        for pool in self.pools:
            pool.spare.clear()

    @property
    def pools(self) -> list[BufferPool]:
        return [pool for sharding in self.shardings for pool in (sharding.gathered, sharding.scattered)]

    # What units borrow

    def weights(self, bucket: Bucket) -> AbstractContextManager[Views]:
        if (sharding := self.shardings[bucket.is_spread]).zero < 3:
            return nullcontext(self.weight_views[bucket])
        return self._unsharded(sharding.gathered, self.flat_weights, bucket)

    def gradients(self, bucket: Bucket) -> AbstractContextManager[Views]:
        if self.exact:
            return self.exact.lend(bucket, self._accumulator(bucket))
        if (sharding := self.shardings[bucket.is_spread]).zero < 2:
            return nullcontext(self.gradient_views[bucket])
        return self._unsharded(sharding.scattered, self.flat_gradients, bucket)

    @contextmanager
    def _accumulator(self, bucket: Bucket) -> Iterator[Array]:
        flat = self.flat_of[bucket]
        at_rest, sharding = self.flat_gradients[flat], self.sharding_of(flat)
        with sharding.scattered.lend(flat, at_rest) if sharding.zero >= 2 else nullcontext(at_rest) as whole:
            yield whole[flat.offsets[bucket] :][: bucket.size]

    @contextmanager
    def _unsharded(self, pool: BufferPool, shards: dict[FlatBuffer, Array], bucket: Bucket) -> Iterator[Views]:
        flat = self.flat_of[bucket]
        with pool.lend(flat, shards[flat]) as whole:
            yield bucket.views(whole[flat.offsets[bucket] :])

    def addresses(self, unit: Unit) -> tuple[int, ...]:
        """Where ZeRO has put a unit's own weights and gradients this time. A CUDA graph holds on to addresses."""
        flats = [self.flat_of[bucket] for bucket in unit.own_buckets]
        buffers = (pool.unsharded.get(flat) for pool in self.pools for flat in flats)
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
            unit: dict.fromkeys(flat for bucket in unit.own_buckets if (flat := self.flat_of[bucket]).shards > 1)
            for unit in units
            if unit.needs_backward or not gradients
        }
        upcoming = list(dict.fromkeys(flat for flats in needs.values() for flat in flats))
        held: dict[FlatBuffer, ExitStack] = {}
        for unit in units:
            starting = [flat for flat in needs.get(unit, ()) if flat not in held]
            for sharding in self.shardings if gathers else ():
                later = (flat for flat in upcoming[len(starting) :] if self.sharding_of(flat) is sharding)
                for flat in (*starting, *itertools.islice(later, 1)):
                    self.sharding_of(flat).gathered.start(flat, self.flat_weights[flat])
            for flat in starting:
                upcoming.remove(flat)
                held[flat] = ExitStack()
                if gathers:
                    held[flat].enter_context(self.sharding_of(flat).gathered.lend(flat, self.flat_weights[flat]))
                if scatters and not flat.frozen:
                    held[flat].enter_context(self.sharding_of(flat).scattered.lend(flat, self.flat_gradients[flat]))
            yield unit
            for flat in dict.fromkeys(self.flat_of[bucket] for bucket in unit.buckets):
                if last_unit[flat] is unit:
                    if flat in held:
                        held.pop(flat).close()
                    if flat in completed:
                        self.start_gradient_sync(flat)

    # The gradient sync

    def zero_gradients(self) -> None:
        for gradients in self.all_gradients:
            self.kernels.copy(gradients, None)

    def start_gradient_sync(self, flat: FlatBuffer) -> None:
        """This rank has nothing more to add to a gradient, so its reduction can overlap the rest of the step."""
        gradient = self.flat_gradients[flat]
        self.sharding_of(flat).start_gradient_sync(self._own(flat, gradient), gradient)

    def finish_gradient_sync(self) -> None:
        """Afterwards each owned range holds the whole batch's gradient, with the same bits in every copy."""
        for sharding in self.shardings:
            sharding.all_reduce_shards(leaving=0)
        for sharding in self.shardings:
            while sharding.reducing:
                sharding.reducing.pop(0).wait()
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
            first = flat.offsets[shard.bucket] - self._span(flat).start
            yield self.squares[flat][(first + shard.unique.start) // BLOCK : (first + shard.unique.stop) // BLOCK]

    def all_gather_weights(self, flats: Sequence[FlatBuffer]) -> None:
        """Spreads what each rank has written to its shards, where weights are whole at rest."""
        if self.zero not in (1, 2):
            return
        gathering = []
        for flat in (flat for flat in flats if flat.shards > 1):
            weights = self.flat_weights[flat]
            gathering.append(
                self.sharding_of(flat).shard_group.all_gather(weights, self._own(flat, weights), wait=False)
            )
        for pending in gathering:
            pending.wait()
