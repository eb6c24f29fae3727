"""Memory, copies, and the order of a device's work. The defaults suit the host."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Hashable
from typing import Annotated, Any

import numpy as np

from mpitrain.kernels.interface.operands import (
    Accum,
    Array,
    Float,
    Index,
    Mark,
    T,
)

MAPPED_FROM = 1 << 18


class MemoryInterface:
    def empty(self, count: int, dtype: Any) -> Array:
        """A flat array, aligned to 64 bytes or more."""
        size = count * np.dtype(dtype).itemsize
        if size >= MAPPED_FROM:  # unlike the heap, a mapping goes back to the system when it is dropped
            try:
                pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise MemoryError(f"cannot map {size:,} bytes") from error
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            return np.frombuffer(pages, dtype)
        raw = np.empty(size + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return raw[start : start + size].view(dtype)

    def upload(self, out: Array, values: np.ndarray) -> None:
        """Converts to `out`'s type. The caller may reuse `values` at once."""
        out[...] = values

    def download(self, x: Array) -> np.ndarray:
        """Waits for `x`. The result may share its memory."""
        return x

    def download_all(self, *arrays: Array) -> list[np.ndarray]:
        """As `download`, with one wait for all."""
        return [self.download(x) for x in arrays]

    def pinned(self, count: int, dtype: Any) -> np.ndarray:
        """Zeros on the host, which `transfer` reaches without the host's help."""
        return np.zeros(count, dtype)

    def transfer(self, x: Array, pinned: np.ndarray, to_host: bool, after: Mark) -> Mark:
        """Queues a copy between flat arrays of one type, and gives its mark.

        It overlaps the kernels, and follows only `after` and the earlier transfers in its direction.
        """
        self.copy(*((pinned, x) if to_host else (x, pinned)))

    def mark(self) -> Mark:
        """Stands for the kernels that have been queued so far."""

    def follow(self, mark: Mark) -> None:
        """Later kernels wait for it. The host does not."""

    def address(self, x: Array) -> int:
        return x.ctypes.data

    def capacity(self, rows: int) -> int:
        """How many rows to allot for this many real ones; a few fixed shapes let a device replay its work."""
        return rows

    def row_stride(self, width: int) -> int:
        """How far apart the rows of a wide matrix are best kept."""
        return width

    def replay(self, key: Hashable, work: Callable[[], T]) -> T:
        """Runs `work`, or a recording of it. Equal keys promise the same calls on the same buffers, and one result."""
        return work()

    def between_graphs(self, call: Callable[[], object]) -> None:
        """Runs what no graph can hold, such as a collective. Inside `replay`, it runs again at every replay."""
        call()

    def drop_graphs(self) -> None:
        """Forgets what `replay` has captured, and with it the results that keep their buffers alive."""

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def copy(self, out: Array, x: Array | None) -> None:
        """out = x, converting its type; or zeros, for None."""
        out[...] = 0 if x is None else x

    def add(self, out: Float | Accum, x: Float | Accum) -> None:
        """out += x"""
        out += x

    def scale(self, x: Float | Accum, factor: float) -> None:
        """x *= factor"""
        x *= factor

    def place_rows(
        self,
        out: Annotated[Float, "all_rows width"],
        x: Annotated[Float, "rows width"],
        places: Annotated[Index, "rows"],
    ) -> None:
        """out[places[r]] = x[r], for places that differ. `x` may be a range of columns."""
        out[places] = x
