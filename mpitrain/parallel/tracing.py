"""Stand-ins that take notes instead of working: meta arrays, and kernels, buffers and groups that trace their calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mpitrain.kernels import Array, Kernels
from mpitrain.kernels.work import FUSIONS, KernelCall, bytes_of, describe_call, itemsize
from mpitrain.model import Bucket
from mpitrain.model.parameters import Views

Axis = Literal["tensor", "context", "shard", "replicate", "loaders", "tie", "copy", "stage", "world", "expert"]
"""A group of the mesh. ZeRO shards over `shard`, and the ranks with the same shard make up `replicate`. The ranks of
a `copy` together hold their stage's weights once. An `expert` group shares out the experts."""
Part = Literal["weights", "gradients"]


class Collective(NamedTuple):
    axis: Axis
    name: str
    nbytes: int
    """The size of the whole buffer."""
    blocking: bool = True
    is_spread: bool = False
    """Whether its group is one of ranks with the same experts."""


class BucketUse(NamedTuple):
    """A unit enters a block in which it has a bucket's weights or gradients, or leaves it."""

    part: Part
    bucket: Bucket
    enters: bool


@dataclass(eq=False)
class PassTrace:
    calls: list[KernelCall] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    uses: list[BucketUse] = field(default_factory=list)
    kept_bytes: int = 0
    """They last until the micro-batch leaves the chunk."""
    scratch_bytes: int = 0


class MetaArray(np.ndarray):
    """It has a shape and can be sliced, but its elements take no memory. Its type tells what they would take."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def meta_array(count: int, dtype: Any) -> Array:
    no_elements_of = [("of", f"u{itemsize(np.dtype(dtype))}", (0,))]
    return np.empty(count, no_elements_of).view(MetaArray)


class TracingKernels:
    """Notes each call in `trace`. It takes its types and sizes from real kernels, or else has plain ones."""

    dtype = sum_dtype = np.dtype(np.float32)
    on_device = Kernels.on_device
    head_elements = Kernels.head_elements
    capacity = Kernels.capacity
    row_stride = Kernels.row_stride
    download = Kernels.download
    empty = staticmethod(meta_array)

    def __init__(self, like: Kernels | None = None) -> None:
        self.trace = PassTrace()
        for name in ("dtype", "sum_dtype", "on_device", "head_elements", "capacity", "row_stride") if like else ():
            setattr(self, name, getattr(like, name))

    def __getattr__(self, kernel: str) -> Callable[..., None]:
        def note(*arguments: Any, **options: Any) -> None:
            self.trace.calls.append(describe_call(kernel, (*arguments, *options.values())))

        return partial(getattr(Kernels, kernel), self) if kernel in FUSIONS else note


class TracingBuffers:
    """Lends meta arrays, and notes the outermost block of each use."""

    def __init__(self, kernels: TracingKernels, exact: bool = False) -> None:
        self.kernels = kernels
        self.exact = exact
        self.lent: dict[tuple[Part, Bucket], Views] = {}

    def weights(self, bucket: Bucket) -> Any:
        return self._lend("weights", bucket, self.kernels.dtype)

    def gradients(self, bucket: Bucket) -> Any:
        return self._lend("gradients", bucket, self.kernels.sum_dtype)

    @contextmanager
    def _lend(self, part: Part, bucket: Bucket, dtype: np.dtype) -> Iterator[Views]:
        if (part, bucket) in self.lent:
            yield self.lent[part, bucket]
            return
        self.lent[part, bucket] = bucket.views(meta_array(bucket.size, dtype))
        self.kernels.trace.uses.append(BucketUse(part, bucket, enters=True))
        yield self.lent[part, bucket]
        if self.exact and part == "gradients":
            self.kernels.add_as_fixed_point(meta_array(bucket.size, np.int64), None, meta_array(bucket.size, dtype))
        self.kernels.trace.uses.append(BucketUse(part, bucket, enters=False))
        del self.lent[part, bucket]


@dataclass
class TracingGroup:
    """Stands in for a communicator, as its first rank sees it."""

    kernels: TracingKernels
    axis: Axis
    size: int
    rank: int = 0
    is_spread: bool = False

    def __getattr__(self, collective: str) -> Callable[..., TracingGroup]:
        def note(*arrays: Array, wait: bool = True, **_: Any) -> TracingGroup:
            nbytes = max(map(bytes_of, arrays))
            self.kernels.trace.collectives.append(Collective(self.axis, collective, nbytes, wait, self.is_spread))
            return self

        return note

    def all_to_all(self, out: Array, x: Array, *counts: Any) -> None:
        """Its blocks are uneven."""
        self.exchange(out, x)

    def allocate(self, count: int, dtype: Any) -> Array:
        return meta_array(count, dtype)

    def wait(self) -> None:
        """A collective returns the group as its handle."""
