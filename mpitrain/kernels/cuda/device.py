"""All that the back end needs of a GPU. `cupy_device.py` provides it, and so does the tests' emulator."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpitrain.kernels.interface import Array, Mark

SCALARS = {bool: np.int32, int: np.int32, float: np.float32, np.bool_: np.int32, np.int64: np.int64}
FORMATS = {bool: "i", int: "i", float: "f", np.uint32: "I", np.int64: "q"}

Launch = Callable[[tuple[int, int], int, int, Sequence[Any]], None]
"""Takes the grid, threads in a block, bytes of dynamic shared memory, and the arguments."""


class MatrixLayout(NamedTuple):
    """A matrix as BLAS sees it: `rows` neighbours in each of `columns`, which start `stride` elements apart."""

    dtype: np.dtype
    rows: int
    columns: int
    stride: int
    alignment: int
    transposed: bool
    """Whether the matmul uses its transpose."""


class Gemm(NamedTuple):
    """out = a b, plus with `biased` a column of out's type."""

    out: MatrixLayout
    a: MatrixLayout
    b: MatrixLayout
    biased: bool


class Device(ABC):
    """Work runs in the order in which it was given, except for transfers."""

    name: str
    memory_bytes: int
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block can have."""

    @abstractmethod
    def empty(self, count: int, dtype: np.dtype) -> Array:
        """Aligned to 256 bytes. Raises MemoryError."""

    def trim(self) -> None:  # noqa: B027
        """Gives freed memory back to the driver."""

    @abstractmethod
    def address(self, x: Array) -> int: ...

    @abstractmethod
    def write(self, out: Array, raw: np.ndarray) -> None:
        """From host bytes, which the caller may reuse at once, to a contiguous array."""

    @abstractmethod
    def read(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """Copies of contiguous arrays, after all earlier work."""

    def pin(self, host: np.ndarray) -> np.ndarray:
        """Locks the array's pages for as long as it lives."""
        return host

    @abstractmethod
    def transfer(self, x: Array, pinned: np.ndarray, to_host: bool, after: Mark) -> Mark:
        """This and the next two are as in `Kernels`."""

    @abstractmethod
    def mark(self) -> Mark: ...

    @abstractmethod
    def follow(self, mark: Mark) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def compile(self, source: str) -> Callable[[str], Launch]:
        """Puts `hardware.cuh`, or its like, in front of `source`. The result finds kernels by name."""

    @abstractmethod
    def gemm(self, gemm: Gemm, out: int, a: int, b: int, bias: int, add: bool) -> bool:
        """On addresses. False, with nothing done, if there is no algorithm for this gemm."""

    @abstractmethod
    def begin_capture(self) -> None:
        """From here on, launches and matmuls go into a graph and do not run."""

    @abstractmethod
    def end_capture(self) -> Callable[[], None]:
        """The result runs the graph."""

    def encode(self, argument: Any) -> Any:
        """A kernel's argument as NumPy holds it: a scalar, or for a C struct an array of one element.

        Arrays and None become pointers, int and float have 32 bits, and np.int64 has 64.
        A tuple is a struct, which must be aligned to 8 bytes.
        """
        if scalar := SCALARS.get(type(argument)):
            return scalar(argument)
        if not isinstance(argument, tuple):
            return np.uint64(0 if argument is None else self.address(argument))
        values: list[Any] = []
        raw = struct.pack(self.layout(argument, values), *values)
        return np.frombuffer(raw, (np.void, len(raw)))

    def layout(self, members: tuple, values: list[Any]) -> str:
        """A struct's format for `struct`, in which 0P aligns to 8 bytes. Appends to `values`."""
        codes = "0P"
        for member in members:
            if code := FORMATS.get(type(member)):
                codes += code
                values.append(member)
            elif isinstance(member, tuple):
                codes += self.layout(member, values)
            else:
                codes += "P"
                values.append(0 if member is None else self.address(member))
        return codes + "0P"
