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
from mpitrain.parallel.loading import HOST_PIECE, PIECE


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
    """The state is pinned, and pieces take turns in two buffers on the device, where the same kernel updates them.

    The host waits for nothing, so the next piece arrives while this one is updated and leaves.
    """

    offloaded = True

    def __init__(self, kernels: Kernels, arrays: int, length: int) -> None:
        most = min(length, HOST_PIECE)
        super().__init__(kernels, arrays, 2 * most)
        self.most = max(most, 1)
        self.kernels = kernels
        self.host = kernels.pinned(arrays * length, kernels.sum_dtype).reshape(arrays, length)
        self.turn = 0
        self.free = [kernels.mark()] * 2
        """For each buffer, the mark after which it may be filled again."""
        self.last = slice(0, 0)

    @contextmanager
    def open(self, start: int, count: int, write: bool) -> Iterator[list[Array]]:
        kernels, span = self.kernels, slice(start, start + count)
        self.turn = 1 - self.turn
        staged = [array[self.turn * self.most :][:count] for array in self.arrays]
        is_leaving = span.start < self.last.stop and self.last.start < span.stop
        if is_leaving:
            self._follow_all()
        mark = kernels.mark() if is_leaving else self.free[self.turn]
        for array, pinned in zip(staged, self.host[:, span], strict=True):
            mark = kernels.transfer(array, pinned, to_host=False, after=mark)
        kernels.follow(mark)
        yield staged
        mark = kernels.mark()
        for array, pinned in zip(staged if write else [], self.host[:, span], strict=False):
            mark = kernels.transfer(array, pinned, to_host=True, after=mark)
        self.free[self.turn], self.last = mark, span

    def close(self) -> None:
        self._follow_all()  # The buffers' memory goes to other kernels.
        super().close()

    def _follow_all(self) -> None:
        for mark in self.free:
            self.kernels.follow(mark)


class OnDisk(Resident):
    """Pieces pass through one small buffer. The file has no name, so it goes with the process, however that ends."""

    offloaded = True

    def __init__(self, kernels: Kernels, arrays: int, length: int, folder: str) -> None:
        super().__init__(kernels, arrays, min(length, PIECE))
        self.kernels = kernels
        self.length = length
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

    @contextmanager
    def open(self, start: int, count: int, write: bool) -> Iterator[list[Array]]:
        staged = [array[:count] for array in self.arrays]
        for index, array in enumerate(staged):
            self.move(array, index * self.length + start, out=False)
        yield staged
        for index, array in enumerate(staged if write else []):
            self.move(array, index * self.length + start, out=True)

    def move(self, staged: Array, at: int, out: bool) -> None:
        """Fills the buffer from a place in the file, or with `out` writes it there."""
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
