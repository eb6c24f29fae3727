"""Stand-ins that take notes instead of working: meta arrays, and kernels, buffers and groups that trace their calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from mpitrain.kernels import Array, Attention, Kernels, Segments
from mpitrain.model import Bucket
from mpitrain.model.parameters import Views

Axis = Literal["tensor", "context", "shard", "replicate", "loaders", "tie", "copy", "stage", "world"]
"""A group of the mesh. ZeRO shards over `shard`, and the ranks with the same shard make up `replicate`. The ranks of
a `copy` together hold their stage's weights once."""
Part = Literal["weights", "gradients"]
MATMULS_OF_ATTENTION = {"attend": 2, "attend_backward": 5}


class KernelCall(NamedTuple):
    kernel: str
    flops: float
    nbytes: float
    """Of its operands."""


class Collective(NamedTuple):
    axis: Axis
    name: str
    nbytes: int
    """Of the whole buffer."""
    blocking: bool = True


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


def _itemsize(dtype: np.dtype) -> int:
    return (dtype[0].base if dtype.names else dtype).itemsize


def meta_array(count: int, dtype: Any) -> Array:
    no_elements_of = [("of", f"u{_itemsize(np.dtype(dtype))}", (0,))]
    return np.empty(count, no_elements_of).view(MetaArray)


def bytes_of(*values: Any) -> int:
    """Of the arrays among these, real or meta."""
    return sum(value.size * _itemsize(value.dtype) for value in values if getattr(value, "ndim", 0))


def attended_pairs(segments: Segments, attention: Attention, download: Callable[[Array], np.ndarray]) -> float:
    if not attention.causal:
        _, queries, _, keys = download(segments.table).astype(np.int64).T
        return float(queries @ keys)
    keys = download(segments.positions).astype(np.int64) + 1
    return float((np.minimum(keys, attention.window) if attention.window else keys).sum())


def describe_call(
    kernel: str, arguments: tuple[Any, ...], download: Callable[[Array], np.ndarray] = np.asarray
) -> KernelCall:
    """The work in a kernel's call, on real or meta arrays."""
    flops = 0.0
    nbytes = bytes_of(*arguments)
    if kernel == "matmul":
        out, left = arguments[:2]
        flops = 2.0 * out.size * left.shape[1]
    elif kernel in MATMULS_OF_ATTENTION:
        segments, attention = arguments[-2:]
        width = arguments[0].shape[1]
        flops = 2.0 * MATMULS_OF_ATTENTION[kernel] * width * attended_pairs(segments, attention, download)
    elif kernel in ("embed", "embed_backward"):  # The table's other rows are not touched.
        rows = arguments[0] if kernel == "embed" else arguments[1]
        nbytes = 2 * bytes_of(rows)
    return KernelCall(kernel, flops, nbytes)


class TracingKernels:
    """Notes each call in `trace`. Of the real `kernels` it takes only types and sizes."""

    empty = staticmethod(meta_array)
    # A fused kernel is priced as the plain ones that it stands for.
    adamw_ranges = Kernels.adamw_ranges
    cross_entropy = Kernels.cross_entropy
    bias_activate_backward = Kernels.bias_activate_backward

    def __init__(self, kernels: Kernels) -> None:
        self.dtype = kernels.dtype
        self.sum_dtype = kernels.sum_dtype
        self.on_device = kernels.on_device
        self.head_elements = kernels.head_elements
        self.capacity = kernels.capacity
        self.row_stride = kernels.row_stride
        self.trace = PassTrace()

    def __getattr__(self, kernel: str) -> Callable[..., None]:
        def note(*arguments: Any, **options: Any) -> None:
            self.trace.calls.append(describe_call(kernel, (*arguments, *options.values())))

        return note


class TracingBuffers:
    """Lends meta arrays, and notes the outermost block of each use."""

    def __init__(self, kernels: TracingKernels) -> None:
        self.kernels = kernels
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
        self.kernels.trace.uses.append(BucketUse(part, bucket, enters=False))
        del self.lent[part, bucket]


@dataclass
class TracingGroup:
    """Stands in for a communicator, as its first rank sees it."""

    kernels: TracingKernels
    axis: Axis
    size: int
    rank: int = 0

    def __getattr__(self, collective: str) -> Callable[..., TracingGroup]:
        def note(*arrays: Array, wait: bool = True, **_: Any) -> TracingGroup:
            nbytes = max(map(bytes_of, arrays))
            self.kernels.trace.collectives.append(Collective(self.axis, collective, nbytes, blocking=wait))
            return self

        return note

    def allocate(self, count: int, dtype: Any) -> Array:
        return meta_array(count, dtype)

    def wait(self) -> None:
        """A collective returns the group as its handle."""
