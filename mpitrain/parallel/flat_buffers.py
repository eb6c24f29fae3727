"""Fuses buckets into flat buffers, the unit of every data-parallel collective. Planning needs no arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from mpitrain.config import Layout
from mpitrain.kernels import Accum, Float
from mpitrain.model import Bucket, Unit
from mpitrain.model.parameters import ALIGNMENT, round_up

FUSED_ELEMENTS = 1 << 22
"""Buckets are fused up to this size, at which latency no longer counts."""
SHARD_ELEMENTS = 1 << 14
"""In a large group they are fused further, until each rank's shard has this size."""
FEWEST_BUFFERS = 8
"""A stage keeps about this many, so that all but the last can travel while the backward pass goes on."""


@dataclass(eq=False)
class FlatBuffer:
    """Buckets that lie side by side, and are gathered and reduced as one."""

    shards: int
    stages: frozenset[int]
    """The pipeline stages that hold it. There are several for a tied embedding."""
    frozen: bool
    is_spread: bool = False
    """Whether it holds this rank's share of a layer's experts."""
    offsets: dict[Bucket, int] = field(default_factory=dict)
    filled: int = 0

    def append(self, bucket: Bucket) -> None:
        self.offsets[bucket] = self.filled
        self.filled += bucket.size

    @property
    def size(self) -> int:
        """Padded to equal shards."""
        return round_up(self.filled, ALIGNMENT * self.shards)


@dataclass(frozen=True)
class BucketShard:
    """What this rank owns of one bucket. Ranges count from the bucket's start, and may be empty."""

    bucket: Bucket
    owned: slice
    """The range that this rank updates. The replicas of its shard own the same."""
    unique: slice
    """The part of that which it counts in the gradient norm and saves: over all ranks, every parameter once."""
    weights: Float
    """The owned range's weights."""
    gradient: Accum
    """The owned range's gradient; None if the bucket is not trained."""

    def local(self, span: slice) -> slice:
        """Where a range of the bucket lies in `weights` and `gradient`."""
        return slice(span.start - self.owned.start, span.stop - self.owned.start)


def clipped(span: slice, start: int, stop: int) -> slice:
    """The part of a range that lies between two bounds."""
    first = min(max(span.start, start), stop)
    return slice(first, max(min(span.stop, stop), first))


def holders(chunks: Sequence[Sequence[Unit]], stages: int) -> dict[Bucket, frozenset[int]]:
    """The stages that hold each bucket."""
    found: dict[Bucket, frozenset[int]] = {}
    for index, chunk in enumerate(chunks):
        for bucket in (bucket for unit in chunk for bucket in unit.buckets):
            found[bucket] = found.get(bucket, frozenset()) | {index % stages}
    return found


def fuse(
    chunks: Sequence[Sequence[Unit]], layout: Layout, stage: int, shards: int, expert_shards: int = 1
) -> list[FlatBuffer]:
    """A stage's buffers. Neighbouring units' own buckets are fused, the frozen apart from the trained.

    A shared table stays alone, since other units and stages use it at other times. So does a share of the
    experts: its size differs between ranks, and all must start their collectives in one order.
    """
    stages_of = holders(chunks, layout.pp)
    totals: Counter[bool] = Counter()
    for bucket, stages in stages_of.items():
        if stage in stages and not bucket.is_spread:
            totals[bucket.frozen] += bucket.size
    largest = max(FUSED_ELEMENTS, SHARD_ELEMENTS * shards)
    buffer_of: dict[Bucket, FlatBuffer] = {}
    for chunk in chunks[stage :: layout.pp]:
        filling: dict[bool, FlatBuffer] = {}
        for unit in chunk:
            for bucket in (bucket for bucket in unit.buckets if bucket not in buffer_of):
                frozen = bucket.frozen
                flat = FlatBuffer(
                    expert_shards if bucket.is_spread else shards, stages_of[bucket], frozen, bucket.is_spread
                )
                if bucket not in unit.shared and not bucket.is_spread:
                    limit = min(largest, totals[frozen] // FEWEST_BUFFERS)
                    if frozen in filling and filling[frozen].filled + bucket.size <= limit:
                        flat = filling[frozen]
                    filling[frozen] = flat
                flat.append(bucket)
                buffer_of[bucket] = flat
    return list(dict.fromkeys(buffer_of.values()))
