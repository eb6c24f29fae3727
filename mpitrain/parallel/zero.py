"""Whole buckets that exist only while a unit uses them: ZeRO-3's weights, and ZeRO-2's gradients."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.kernels import Array, Kernels
from mpitrain.model import Bucket
from mpitrain.model.parameters import Views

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
    buffer: Array
    whole: Array
    own: Array
    """This rank's part of `whole`."""
    shard: Array
    pending: Any = None
    users: int = 0


class BufferPool:
    """Every rank of the group borrows the same buckets in the same order, so their buffers correspond."""

    def __init__(self, group: Communicator, kernels: Kernels, dtype: Any) -> None:
        self.group, self.kernels, self.dtype = group, kernels, dtype
        self.spare: list[Array] = []
        self.loans: dict[Bucket, UnshardedBuffer] = {}

    def borrow(self, bucket: Bucket, shard: Array) -> UnshardedBuffer:
        size = len(shard) * self.group.size
        self.spare.sort(key=len)
        # A lone norm must not occupy a buffer that a matrix needs.
        alike = [index for index, spare in enumerate(self.spare) if (len(spare) < SMALL) == (size < SMALL)]
        fitting = [index for index in alike if len(self.spare[index]) >= size] or alike[-1:]
        buffer: Array = self.spare.pop(fitting[0]) if fitting else ()
        if len(buffer) < size:
            del buffer  # outgrown: there are never more buffers than loans at one time
            buffer = allocate(self.group, self.kernels, size, self.dtype)
        own = buffer[self.group.rank * len(shard) :][: len(shard)]
        self.loans[bucket] = UnshardedBuffer(buffer, buffer[:size], own, shard)
        return self.loans[bucket]

    def start(self, bucket: Bucket, shard: Array) -> UnshardedBuffer:
        raise NotImplementedError

    def end(self, loan: UnshardedBuffer) -> None:
        raise NotImplementedError

    @contextmanager
    def lend(self, bucket: Bucket, shard: Array) -> Iterator[Views]:
        loan = self.start(bucket, shard)
        if loan.pending is not None:
            loan.pending.wait()
            loan.pending = None
        loan.users += 1
        yield bucket.views(loan.whole)
        loan.users -= 1
        if not loan.users:
            self.end(self.loans.pop(bucket))


class GatheredWeights(BufferPool):
    def start(self, bucket: Bucket, shard: Array) -> UnshardedBuffer:
        if bucket not in self.loans:
            loan = self.borrow(bucket, shard)
            self.kernels.copy(loan.own, shard)
            loan.pending = self.group.all_gather(loan.whole, loan.own, wait=False)
        return self.loans[bucket]

    def end(self, loan: UnshardedBuffer) -> None:
        self.spare.append(loan.buffer)


class ScatteredGradients(BufferPool):
    """One bucket travels while the next unit computes."""

    travelling: UnshardedBuffer | None = None

    def start(self, bucket: Bucket, shard: Array) -> UnshardedBuffer:
        if bucket not in self.loans:
            self.kernels.copy(self.borrow(bucket, shard).whole, None)
        return self.loans[bucket]

    def end(self, loan: UnshardedBuffer) -> None:
        self.drain()
        loan.pending = self.group.reduce_scatter(loan.own, loan.whole, wait=False)
        self.travelling = loan

    def drain(self) -> None:
        if (loan := self.travelling) is not None:
            loan.pending.wait()
            self.kernels.add(loan.shard, loan.own)
            self.spare.append(loan.buffer)
            self.travelling = None
