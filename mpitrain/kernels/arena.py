"""A stack of device memory, so that a step allocates nothing once its largest shapes have been seen."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from mpitrain.kernels.interface import Array, Kernels

ALIGNMENT = 256
HEADROOM = 1.125


class Arena:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.block = kernels.empty(0, np.uint8)
        self.capacity = 0
        """The block's size, once it is needed."""
        self.used = 0
        self.generation = object()
        self.in_graphs = False

    def graph_key(self) -> Hashable:
        """After equal keys, equal requests get the same addresses. From now on, growing drops the device's graphs."""
        self.in_graphs = True
        return self.generation, self.used

    def take(self, *shape: int, dtype: Any = None) -> Array:
        """Uninitialised memory, valid until `clear`; the type of activations unless `dtype` is given."""
        dtype = self.kernels.dtype if dtype is None else np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if len(self.block) < self.capacity:
            self.block = self.kernels.empty(self.capacity, np.uint8)
        start, self.used = self.used, self.used + size + -size % ALIGNMENT
        if self.used > self.capacity:  # It is borrowed this once: `clear` makes the block large enough.
            return self.kernels.empty(math.prod(shape), dtype).reshape(shape)
        return self.block[start : start + size].view(dtype).reshape(shape)

    def zeros(self, *shape: int, dtype: Any = None) -> Array:
        out = self.take(*shape, dtype=dtype)
        self.kernels.copy(out, None)
        return out

    def put(self, values: np.ndarray, dtype: Any = np.int32) -> Array:
        out = self.take(*values.shape, dtype=dtype)
        self.kernels.upload(out, values)
        return out

    def clear(self) -> None:
        if self.used > self.capacity:
            # The new block waits for the next `take`. By then graphs and callers have let go of the old one, and
            # the two never add up.
            if self.in_graphs:
                self.kernels.drop_graphs()
            self.block = self.kernels.empty(0, np.uint8)
            self.capacity = int(self.used * HEADROOM)
            self.generation = object()
        self.used = 0
