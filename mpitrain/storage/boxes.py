"""Cuts parts of a dataset into rectangles, and checksums them so that the cut does not matter."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpitrain.system.hashing import splitmix64

Box = tuple[slice, ...]
Shape = tuple[int, ...]
FOLD = 4096
"""A one-dimensional dataset counts as rows of this many elements."""
MASK = 2**64 - 1


def _computed_keys(first: int, count: int, axis: int) -> np.ndarray:
    """Rows (axis 0) take SplitMix64's even outputs, and columns its odd ones."""
    outputs = np.arange(2 * first + axis, 2 * (first + count), 2, dtype=np.uint64)
    return splitmix64(0, outputs + np.uint64(1)) | np.uint64(1)


FIRST_KEYS = (_computed_keys(0, 4 * FOLD, 0), _computed_keys(0, 4 * FOLD, 1))


def _keys(first: int, count: int, axis: int) -> np.ndarray:
    known = FIRST_KEYS[axis][first : first + count]
    return known if len(known) == count else _computed_keys(first, count, axis)


class Rectangle(NamedTuple):
    row: int
    column: int
    rows: int
    columns: int
    pitch: int
    """Elements in a whole row of the dataset."""

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def runs(self) -> tuple[np.ndarray, int]:
        """The flat index at which each unbroken run of elements starts, and their common length."""
        first = self.row * self.pitch + self.column
        if self.columns == self.pitch:
            return np.array([first]), self.size
        return first + self.pitch * np.arange(self.rows), self.columns

    def checksum(self, data: np.ndarray) -> int:
        """The sum of word x row key x column key, modulo 2^64, over the flat, contiguous `data`.

        Words have at most 32 bits, so that even a change to their top bits leaves 33 bits of evidence.
        """
        words = data.view(f"<u{min(data.itemsize, 4)}").reshape(self.rows, -1)
        column_keys = _keys(self.column * words.shape[1] // self.columns, words.shape[1], 1)
        return int(np.einsum("ij,j->i", words, column_keys) @ _keys(self.row, self.rows, 0))


def bounds(shape: Shape, box: Box) -> list[range]:
    """The indices that the box takes on each axis. Axes that it leaves out are taken whole."""
    whole = (slice(None),) * (len(shape) - len(box))
    axes = [range(length)[part] for length, part in zip(shape, (*box, *whole), strict=True)]
    if any(axis.step != 1 for axis in axes) or len(axes) not in (1, 2):
        raise ValueError(f"{box} of {shape} is not an unbroken box of one or two dimensions")
    return axes


def rectangles(shape: Shape, box: Box, start: int, count: int, limit: int) -> Iterator[Rectangle]:
    """Covers `count` elements of the box from its flat index `start`, in order, `limit` at most at a time."""
    axes = bounds(shape, box)
    if not 0 <= start <= start + count <= len(axes[0]) * (len(axes[1]) if axes[1:] else 1):
        raise ValueError(f"{count} values from {start} do not fit in {box} of {shape}")
    if len(shape) == 1:
        top = left = 0
        width = pitch = FOLD
        start += axes[0].start
    else:
        top, left = axes[0].start, axes[1].start
        width, pitch = len(axes[1]), shape[1]
    stop = start + count
    while start < stop:
        row, column = divmod(start, width)
        most = min(stop - start, limit)
        if column or most < width:
            rows, columns = 1, min(most, width - column)
        else:
            rows, columns = most // width, width
        yield Rectangle(top + row, left + column, rows, columns, pitch)
        start += rows * columns
