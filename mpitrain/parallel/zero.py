"""ZeRO-2 and ZeRO-3 (FSDP): buffers that are sharded at rest, and whole only while units use them.

ZeRO-3 all-gathers weights before a unit's pass, and both stages reduce-scatter gradients after it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from mpitrain.comm import Communicator, Pending
from mpitrain.kernels import Array, Kernels

SMALL = 1 << 16


def allocate(group: Communicator | None, kernels: Kernels, count: int, dtype: Any) -> Array:
    """Zeros. Host buffers that a group exchanges come from its communicator, which has a fast path for them."""
    if group is not None and group.size > 1 and not kernels.on_device:
        return group.allocate(count, dtype)
    flat = kernels.empty(count, dtype)
    kernels.copy(flat, None)
    return flat


@dataclass
class UnshardedBuffer:
    memory: Array
    whole: Annotated[Array, "size"]
    own: Annotated[Array, "size/shards"]
    """This rank's part of `whole`."""
    shard: Annotated[Array, "size/shards"]
    """The same part, at rest."""
    pending: Pending | None = None
    users: int = 0

    def wait(self) -> None:
        if self.pending is not None:
            self.pending.wait()
            self.pending = None


class BufferPool(ABC):
    """Every rank of the group unshards the same buffers in the same order, so their memory corresponds."""

    def __init__(self, group: Communicator, kernels: Kernels, dtype: Any) -> None:
        self.group = group
        self.kernels = kernels
        self.dtype = dtype
        self.spare: list[Array] = []
        self.unsharded: dict[Hashable, UnshardedBuffer] = {}

    @abstractmethod
    def start(self, key: Hashable, shard: Array) -> UnshardedBuffer:
        """Begins to unshard, unless that has begun."""

    @abstractmethod
    def reshard(self, buffer: UnshardedBuffer) -> None: ...

    @contextmanager
    def lend(self, key: Hashable, shard: Array) -> Iterator[Array]:
        """The whole buffer. Blocks may nest, and it is resharded when the last one ends."""
        buffer = self.start(key, shard)
        buffer.wait()
        buffer.users += 1
        yield buffer.whole
        buffer.users -= 1
        if not buffer.users:
            self.reshard(self.unsharded.pop(key))

    def _take(self, key: Hashable, shard: Array) -> UnshardedBuffer:
        size = len(shard) * self.group.size
        self.spare.sort(key=len)
        # A lone norm must not occupy memory that a matrix needs.
        alike = [index for index, spare in enumerate(self.spare) if (len(spare) < SMALL) == (size < SMALL)]
        fitting = [index for index in alike if len(self.spare[index]) >= size]
        if fitting:
            memory = self.spare.pop(fitting[0])
        else:
            if alike:  # an outgrown one goes first, so that there are never more than are in use at one time
                del self.spare[alike[-1]]
            memory = allocate(self.group, self.kernels, size, self.dtype)
        first = self.group.rank * len(shard)
        self.unsharded[key] = UnshardedBuffer(memory, memory[:size], memory[first : first + len(shard)], shard)
        return self.unsharded[key]


class GatheredWeights(BufferPool):
    def start(self, key: Hashable, shard: Array) -> UnshardedBuffer:
        if key not in self.unsharded:
            buffer = self._take(key, shard)
            self.kernels.copy(buffer.own, shard)
            buffer.pending = self.group.all_gather(buffer.whole, buffer.own, wait=False)
        return self.unsharded[key]

    def reshard(self, buffer: UnshardedBuffer) -> None:
        self.spare.append(buffer.memory)


class ScatteredGradients(BufferPool):
    """One buffer travels while the next units compute."""

    travelling: UnshardedBuffer | None = None

    def start(self, key: Hashable, shard: Array) -> UnshardedBuffer:
        if key not in self.unsharded:
            self.kernels.copy(self._take(key, shard).whole, None)
        return self.unsharded[key]

    def reshard(self, buffer: UnshardedBuffer) -> None:
        self.drain()
        buffer.pending = self.group.reduce_scatter(buffer.own, buffer.whole, wait=False)
        self.travelling = buffer

    def is_travelling(self, shard: Array) -> bool:
        return self.travelling is not None and self.travelling.shard is shard

    def drain(self) -> None:
        """Adds the travelling buffer's sum to its shard."""
        if (buffer := self.travelling) is not None:
            buffer.wait()
            self.kernels.add(buffer.shard, buffer.own)
            self.spare.append(buffer.memory)
            self.travelling = None


class Sharding:
    """ZeRO among the ranks that hold the same buffers."""

    def __init__(
        self, shard_group: Communicator, replicate_group: Communicator, zero: int, kernels: Kernels, accumulator: Any
    ) -> None:
        self.shard_group = shard_group
        self.replicate_group = replicate_group
        self.zero = zero if shard_group.size > 1 else 0
        self.gathered = GatheredWeights(shard_group, kernels, kernels.dtype)
        self.scattered = ScatteredGradients(shard_group, kernels, accumulator)
        self.scattering: list[tuple[Array, Pending | None]] = []
        self.reducing: list[Pending] = []

    def start_gradient_sync(self, shard: Array, gradient: Array) -> None:
        pending = self.shard_group.reduce_scatter(shard, gradient, wait=False) if self.zero == 1 else None
        self.scattering.append((shard, pending))
        if self.replicate_group.size > 1:
            # The newest reduce-scatter is left to travel, so that the backward pass need not wait for it.
            self.all_reduce_shards(leaving=1 if self.zero else 0)

    def all_reduce_shards(self, leaving: int) -> None:
        while len(self.scattering) > leaving:
            shard, pending = self.scattering.pop(0)
            if pending is not None:
                pending.wait()
            if self.scattered.is_travelling(shard):
                self.scattered.drain()
            if self.replicate_group.size > 1:
                self.reducing.append(self.replicate_group.all_reduce(shard, wait=False))
