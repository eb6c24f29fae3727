"""Where optimizer state lives between updates: on the device, in host memory, or on a local disk."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mpitrain.config import Layout
from mpitrain.errors import InputError, MpitrainError
from mpitrain.kernels import Array, Kernels
from mpitrain.parallel.loading import PIECE


class Resident:
    """`arrays` arrays of `length` zeros, opened a piece at a time."""

    offloaded = False

    def __init__(self, kernels: Kernels, arrays: int, length: int) -> None:
        self.most = max(length, 1)
        """The longest piece."""
        self.arrays = [kernels.empty(length, kernels.sum_dtype) for _ in range(arrays)]
        for array in self.arrays:
            kernels.copy(array, None)

    @contextmanager
    def open(self, start: int, count: int, write: bool) -> Iterator[list[Array]]:
        yield [array[start : start + count] for array in self.arrays]

    def close(self) -> None:
        self.arrays = []


class OnHost(Resident):
    """Pieces pass through a small buffer on the device, where the same kernel updates them."""

    offloaded = True

    def __init__(self, kernels: Kernels, arrays: int, length: int) -> None:
        super().__init__(kernels, arrays, min(length, PIECE))
        self.kernels = kernels
        self.length = length
        self.reserve(arrays * length)

    def reserve(self, count: int) -> None:
        self.host = np.zeros(count, self.kernels.sum_dtype)

    def read(self, at: int, count: int) -> np.ndarray:
        return self.host[at : at + count]

    def write(self, at: int, values: np.ndarray) -> None:
        self.host[at : at + len(values)] = values

    @contextmanager
    def open(self, start: int, count: int, write: bool) -> Iterator[list[Array]]:
        staged = [array[:count] for array in self.arrays]
        for index, array in enumerate(staged):
            self.kernels.upload(array, self.read(index * self.length + start, count))
        yield staged
        for index, array in enumerate(staged if write else []):
            self.write(index * self.length + start, self.kernels.download(array))


class OnDisk(OnHost):
    """The file has no name, so it goes with the process, however that ends."""

    def __init__(self, kernels: Kernels, arrays: int, length: int, folder: str) -> None:
        self.folder = folder or tempfile.gettempdir()
        self.itemsize = kernels.sum_dtype.itemsize
        super().__init__(kernels, arrays, length)

    def reserve(self, count: int) -> None:
        try:
            self.file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
            os.posix_fallocate(self.file.fileno(), 0, max(count * self.itemsize, 1))
        except OSError as error:
            raise InputError(
                f"cannot offload {count * self.itemsize:,} bytes to {self.folder}: {error.strerror}; "
                "name a local disk with room as layout.offload_folder"
            ) from None

    def read(self, at: int, count: int) -> np.ndarray:
        data = os.pread(self.file.fileno(), count * self.itemsize, at * self.itemsize)
        return np.frombuffer(data, self.kernels.sum_dtype, count)

    def write(self, at: int, values: np.ndarray) -> None:
        if os.pwrite(self.file.fileno(), values.data, at * self.itemsize) < values.nbytes:
            raise MpitrainError(f"the disk of {self.folder} is full; the last checkpoint is unharmed")

    def close(self) -> None:
        super().close()
        self.file.close()


def state_arrays(kernels: Kernels, layout: Layout, arrays: int, length: int) -> Resident:
    if layout.offload == "disk":
        return OnDisk(kernels, arrays, length, layout.offload_folder)
    if layout.offload == "host" and kernels.on_device:
        return OnHost(kernels, arrays, length)
    return Resident(kernels, arrays, length)
