"""Compiles and launches kernels, and lends them a workspace."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from mpitrain.kernels import random
from mpitrain.kernels.cuda import sources
from mpitrain.kernels.cuda.device import Device, Launch
from mpitrain.kernels.cuda.graphs import GraphCache
from mpitrain.kernels.interface import Array, Dropout

THREADS = 256
LARGE_BYTES = 1 << 28


def blocks(count: int, each: int = THREADS) -> int:
    return -(-count // each)


def type_name(x: Array) -> str:
    return x.dtype.type.__name__  # dtype.name takes as long as a launch


class Matrix(tuple):
    """The C struct of that name: columns of a wider matrix. All other arrays must be contiguous."""

    def __new__(cls, x: Array) -> Matrix:
        if x.size and x.shape[1] > 1 and x.strides[1] != x.itemsize:
            raise ValueError(f"a row's elements must be neighbours, but the strides are {x.strides}")
        return super().__new__(cls, (x, x.strides[0] // x.itemsize))


def dropout_struct(dropout: Dropout | None) -> tuple:
    if dropout is None:
        return None, None, 0, 0, 0, 1.0
    numbers = map(np.uint32, (dropout.site, dropout.first_column, random.threshold(dropout.rate)))
    return dropout.key, dropout.token_indices, *numbers, 1 / (1 - float(dropout.rate))


class Launcher:
    def __init__(self, device: Device, dtype: np.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.real = dtype.name
        self.modules: dict[Hashable, Callable[[str], Launch]] = {}
        self.kernels: dict[Hashable, Launch] = {}
        self.scratch = device.empty(0, np.dtype(np.uint8))
        self.array_type = type(self.scratch)
        self.graphs = GraphCache(device)

    def __call__(
        self,
        name: str,
        grid: int | tuple[int, int],
        *arguments: Any,
        threads: int = THREADS,
        shared: int = 0,
        **settings: str | int,
    ) -> None:
        """`name` is source.kernel; `settings` are the source's macros. An empty grid does nothing."""
        grid = grid if isinstance(grid, tuple) else (grid, 1)
        if 0 in grid:
            return
        for argument in arguments:
            if type(argument) is self.array_type and not argument.flags.c_contiguous:
                raise ValueError(f"{name} needs contiguous arrays, but one has strides {argument.strides}")
        if (key := (name, *settings.items())) not in self.kernels:
            source, kernel = name.split(".")
            if (module := (source, *key[1:])) not in self.modules:
                self.modules[module] = self.device.compile(sources.assemble(source, {"Real": self.real} | settings))
            self.kernels[key] = self.modules[module](kernel)
        self.graphs.count_launch()
        self.kernels[key](grid, threads, shared, arguments)

    def aligned(self, *arrays: Array | None) -> bool:
        """Whether every row starts at a multiple of 16 bytes."""
        return not any(
            self.device.address(x) % 16 or (x.ndim == 2 and x.strides[0] % 16) for x in arrays if x is not None
        )

    def vector(self, width: int, *arrays: Array | None) -> int:
        """How many neighbouring columns a thread can move at once."""
        return 8 if width % 8 == 0 and self.aligned(*arrays) else 1

    def empty(self, count: int, dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        if count * dtype.itemsize >= LARGE_BYTES and not self.graphs.capturing:
            self.device.trim()  # It replaces smaller arrays, whose memory would otherwise lie idle in the pool.
        array = self.device.empty(count, dtype)
        self.graphs.keep_alive(array)
        return array

    def workspace(self, *shape: int, dtype: Any = np.float32) -> Array:
        """Valid until the next call."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self.scratch):
            self.scratch = self.empty(1 << (size - 1).bit_length(), np.uint8)
        self.graphs.keep_alive(self.scratch)
        return self.scratch[:size].view(dtype).reshape(shape)
