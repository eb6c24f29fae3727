"""Descriptions of parameters, and where each lies in its flat bucket. No arrays live here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mpitrain.kernels import Array, random
from mpitrain.system.hashing import stable_hash

ALIGNMENT = 16
Box = tuple[slice, ...]
"""A range along each axis of a logical tensor."""
Views = dict[str, Array]
"""Arrays inside a bucket's buffer, by `Parameter.view`."""


def cut(total: int, part: int, parts: int) -> slice:
    """One of `parts` ranges of near-equal length."""
    return slice(total * part // parts, total * (part + 1) // parts)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class Shard(NamedTuple):
    part: int = 0
    parts: int = 1


class Initializer(NamedTuple):
    distribution: Literal["constant", "uniform", "normal"]
    scale: float
    """The constant, the bound or the standard deviation."""


ZEROS = Initializer("constant", 0.0)
ONES = Initializer("constant", 1.0)


@dataclass(frozen=True)
class Parameter:
    name: str
    """As in a checkpoint."""
    view: str
    """Its key in the unit's views. Neighbours with one key are stacked, so that one matmul serves them all."""
    shape: tuple[int, ...]
    """The shape of the logical tensor, which no layout changes."""
    initializer: Initializer
    axis: int | None = None
    """The axis along which tensor parallelism and tiling cut it. With None, every tensor rank holds it whole."""
    shard: Shard = Shard()  # noqa: RUF009
    is_projection: bool = False
    """It is a layer's matrix [outputs, inputs], and not a table, the head or a vector."""
    in_tensor_parallel_region: bool = False
    """It is replicated, but each tensor rank computes only a partial sum of its gradient."""
    frozen: bool = False
    rate: float = 1.0
    """muP's factor on its learning rate. Its weight decay stays as it is."""

    @property
    def box(self) -> Box:
        """The part of the logical tensor that this rank holds."""
        return tuple(cut(n, *self.shard) if axis == self.axis else slice(0, n) for axis, n in enumerate(self.shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.box)

    @property
    def size(self) -> int:
        return math.prod(self.local_shape)

    @property
    def largest_size(self) -> int:
        """Its size on the tensor rank that holds most of it."""
        return math.prod(-(-n // self.shard.parts) if axis == self.axis else n for axis, n in enumerate(self.shape))

    def initial(self, seed: int, box: Box) -> np.ndarray:
        """A function of the seed, the name and the logical index, so any shard can be made alone."""
        index = np.ravel_multi_index(np.ogrid[box], self.shape)
        distribution, scale = self.initializer
        if distribution == "constant":
            return np.full(index.shape, scale)
        key = stable_hash(seed, self.name)
        if distribution == "normal":
            return scale * random.normal(key, index)
        return scale * (2 * random.uniform(key, index) - 1)


class ParameterRange(NamedTuple):
    """A flat range of a parameter's box."""

    parameter: Parameter
    start: int
    """Where it starts in the box."""
    place: slice
    """Where it lies in the range of the bucket that was asked for."""

    def read(self, read_box: Callable[[Parameter, Box], np.ndarray]) -> np.ndarray:
        """Asks only for the rows that the range touches."""
        rows, *columns = self.parameter.box
        width = math.prod(self.parameter.local_shape[1:])
        count = self.place.stop - self.place.start
        first_row, skipped = divmod(self.start, width)
        end_row = -(-(self.start + count) // width)
        values = read_box(self.parameter, (slice(rows.start + first_row, rows.start + end_row), *columns))
        return values.reshape(-1)[skipped : skipped + count]


class Bucket:
    """Parameters that are gathered, reduced and updated together. Units that name the same bucket are tied.

    Replicated parameters come first, so that they are one range. The size is that of the largest tensor
    rank's, so that all of them cut ZeRO shards at the same places. A bucket is frozen as a whole, or not at all.
    """

    def __init__(self, name: str, parameters: Iterable[Parameter], is_spread: bool = False) -> None:
        self.name = name
        self.is_spread = is_spread
        """Whether it holds experts, of which other data-parallel ranks hold others."""
        self.parameters = sorted(parameters, key=lambda p: (p.axis is not None, len(p.shape)))
        (self.frozen,) = {parameter.frozen for parameter in self.parameters}
        self.offsets: list[int] = []
        self.size = 0
        self.replicated_until = 0
        self._views: dict[str, tuple[slice, tuple[int, ...]]] = {}
        for view, group in itertools.groupby(self.parameters, lambda p: p.view):
            stacked = list(group)
            shape = (sum(p.local_shape[0] for p in stacked), *stacked[0].local_shape[1:])
            self._views[view] = slice(self.size, self.size + math.prod(shape)), shape
            self.offsets += itertools.accumulate([p.size for p in stacked[:-1]], initial=self.size)
            self.size += round_up(sum(p.largest_size for p in stacked), ALIGNMENT)
            if stacked[0].axis is None:
                self.replicated_until = self.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bucket) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def views(self, flat: Array) -> Views:
        return {view: flat[span].reshape(shape) for view, (span, shape) in self._views.items()}

    def pieces(self, span: slice) -> Iterator[ParameterRange]:
        """The parameters' parts that lie in a range of the bucket."""
        for parameter, offset in zip(self.parameters, self.offsets, strict=True):
            start = max(span.start, offset)
            stop = min(span.stop, offset + parameter.size)
            if start < stop:
                yield ParameterRange(parameter, start - offset, slice(start - span.start, stop - span.start))
