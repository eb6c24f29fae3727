"""`--bitwise`: sums over a step's pieces that have no order, so that it does not matter which rank computes which.

A piece is a micro-batch that the data alone decides (`batch.py`). Its gradient is computed from zero, rounded to
fixed point, and added to integers, which the usual gradient sync then sums.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from mpitrain.config import Layout, TrainConfig
from mpitrain.errors import InputError
from mpitrain.kernels import Accum, Array, Kernels
from mpitrain.kernels.fixed_point import LIMIT
from mpitrain.model import Bucket, Unit
from mpitrain.model.parameters import Views
from mpitrain.parallel.zero import allocate

BINS = 256
SPLIT_SUMS = {"tp": "--tp", "cp": "--cp", "ep": "--ep", "tiles": "layout.tiles"}
"""The parts of a layout that cut a sum inside a piece, or join several pieces in one."""


def uncovered(train: TrainConfig | None, layout: Layout, kernels: Kernels) -> list[str]:
    """What would make a run's bits depend on its layout, although it asks that they do not."""
    if not (train and train.bitwise):
        return []
    names = [f"{flag} {getattr(layout, name)}" for name, flag in SPLIT_SUMS.items() if getattr(layout, name) > 1]
    if kernels.on_device:
        names.append("GPUs (--device cpu)")
    elif kernels.dtype != np.float32:
        names.append(f"--precision {kernels.precision}")
    return names


def check_covered(train: TrainConfig | None, layout: Layout, kernels: Kernels) -> None:
    if names := uncovered(train, layout, kernels):
        raise InputError(
            f"--bitwise cannot give equal bits with {' or '.join(names)}. "
            "Do without that, or give up equal bits with --set train.bitwise=false"
        )


def binned(values: np.ndarray) -> np.ndarray:
    """The sums of float32 values by their exponent. In float64 those are exact, for up to 2^29 values in a bin."""
    values = np.ascontiguousarray(values)
    return np.bincount(values.view(np.int32) >> 23 & (BINS - 1), values, BINS).astype(np.float64)


class ExactGradients:
    """Lends zeros for a gradient, and adds them to the step's integers when the unit is done with them.

    So a table that several units use is rounded for each use, whether or not they share a pipeline stage.
    """

    def __init__(self, kernels: Kernels, units: Iterable[Unit]) -> None:
        self.kernels = kernels
        self.most_uses = max(Counter(bucket for unit in units for bucket in unit.buckets).values())
        self.largest: Accum = allocate(None, kernels, 1, kernels.sum_dtype)
        self.limit = LIMIT
        self.spare: list[Accum] = []
        self.lent: dict[Bucket, Views] = {}

    def begin(self, pieces: int) -> None:
        """A step of so many pieces over all ranks, whose sums cannot overflow while every term is below the limit."""
        self.kernels.copy(self.largest, None)
        self.limit = LIMIT / (pieces * self.most_uses)

    @contextmanager
    def lend(self, bucket: Bucket, accumulator: AbstractContextManager[Array]) -> Iterator[Views]:
        """Blocks may nest, and the outermost one adds."""
        if bucket in self.lent:
            yield self.lent[bucket]
            return
        memory = self.spare.pop() if self.spare else ()
        if len(memory) < bucket.size:
            memory = allocate(None, self.kernels, bucket.size, self.kernels.sum_dtype)
        self.lent[bucket] = bucket.views(memory)
        with accumulator as sums:
            yield self.lent[bucket]
            self.kernels.add_as_fixed_point(sums, self.largest, memory[: bucket.size])
        del self.lent[bucket]
        self.spare.append(memory)

    def squared_norm(self, squares: Iterable[Accum]) -> np.ndarray:
        """In bins. Integers cannot hold NaN or overflow, so those are put back here, where the step looks for them."""
        bins = sum(map(binned, squares), start=np.zeros(BINS))
        if not (largest := float(self.largest[0])) < self.limit:
            bins[-1] += largest * math.inf
        return bins
