"""Where optimizer state lives between updates: on the device, in host memory, or on a local disk."""

from __future__ import annotations

import os
import tempfile
from abc import ABC, abstractmethod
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


class Offloaded(Resident, ABC):
    """Pieces pass through a small buffer on the device, where the same kernel updates them."""

    offloaded = True

    def __init__(self, kernels: Kernels, arrays: int, length: int) -> None:
        super().__init__(kernels, arrays, min(length, PIECE))
        self.kernels = kernels
        self.length = length

    @abstractmethod
    def move(self, staged: Array, at: int, out: bool) -> None:
        """Fills the buffer from a place in the state, or with `out` writes it there."""

    @contextmanager
    def open(self, start: int, count: int, write: bool) -> Iterator[list[Array]]:
        staged = [array[:count] for array in self.arrays]
        for index, array in enumerate(staged):
            self.move(array, index * self.length + start, out=False)
        yield staged
        for index, array in enumerate(staged if write else []):
            self.move(array, index * self.length + start, out=True)


class OnHost(Offloaded):
    """The state is pinned, so an update queues all its copies and kernels, and waits for none."""

    def __init__(self, kernels: Kernels, arrays: int, length: int) -> None:
        super().__init__(kernels, arrays, length)
        self.host = kernels.pinned(arrays * length, kernels.sum_dtype)

    def move(self, staged: Array, at: int, out: bool) -> None:
        self.kernels.transfer(staged, self.host[at : at + len(staged)], to_host=out)


class OnDisk(Offloaded):
    """The file has no name, so it goes with the process, however that ends."""

    def __init__(self, kernels: Kernels, arrays: int, length: int, folder: str) -> None:
        super().__init__(kernels, arrays, length)
        self.folder = folder or tempfile.gettempdir()
        size = arrays * length * kernels.sum_dtype.itemsize
        try:
            self.file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
            os.posix_fallocate(self.file.fileno(), 0, max(size, 1))
        except OSError as error:
            raise InputError(
                f"cannot offload {size:,} bytes to {self.folder}: {error.strerror}; "
                "name a local disk with room as layout.offload_folder"
            ) from None

    def move(self, staged: Array, at: int, out: bool) -> None:
        offset = at * staged.itemsize
        if not out:
            data = os.pread(self.file.fileno(), staged.nbytes, offset)
            self.kernels.upload(staged, np.frombuffer(data, staged.dtype, len(staged)))
        elif os.pwrite(self.file.fileno(), self.kernels.download(staged).data, offset) < staged.nbytes:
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
