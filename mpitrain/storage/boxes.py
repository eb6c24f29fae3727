"""Sees every dataset as a matrix, cuts boxes into rectangles of it, and checksums those so that cuts do not matter."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpitrain.system.hashing import splitmix64

Box = tuple[slice, ...]
Shape = tuple[int, ...]
FOLD = 4096
"""A one-dimensional dataset counts as rows of this many elements."""
MASK = 2**64 - 1


def _computed_keys(indices: np.ndarray, axis: int) -> np.ndarray:
    """Rows (axis 0) take SplitMix64's even outputs, and columns its odd ones."""
    return splitmix64(0, 2 * indices + (axis + 1)) | np.uint64(1)


FIRST_KEYS = [_computed_keys(np.arange(4 * FOLD), axis) for axis in range(2)]


def _keys(ascending: np.ndarray, axis: int) -> np.ndarray:
    known = FIRST_KEYS[axis]
    return known[ascending] if ascending[-1] < len(known) else _computed_keys(ascending, axis)


class Rectangle(NamedTuple):
    """The elements in which some rows of the matrix meet some columns. Both ascend."""

    rows: np.ndarray
    columns: np.ndarray
    pitch: int
    """Elements in a whole row."""

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat index at which each unbroken run of elements starts, and its length."""
        if len(self.columns) == self.pitch:
            firsts, lengths = stretches(self.rows)
            return firsts * self.pitch, lengths * self.pitch
        firsts, lengths = stretches(self.columns)
        return (self.rows[:, None] * self.pitch + firsts).ravel(), np.tile(lengths, len(self.rows))

    def row_sums(self, data: np.ndarray) -> np.ndarray:
        """For each row, the sum of word x row key x column key, modulo 2^64, over the flat, contiguous `data`.

        Words have at most 32 bits, so that even a change to their top bits leaves 33 bits of evidence.
        """
        words = data.view(f"<u{min(data.itemsize, 4)}").reshape(len(self.rows), -1)
        each = words.shape[1] // len(self.columns)
        columns = self.columns if each == 1 else (self.columns[:, None] * each + np.arange(each)).ravel()
        return np.einsum("ij,j->i", words, _keys(columns, 1)) * _keys(self.rows, 0)


def stretches(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first number of each stretch of consecutive ones, and its length."""
    if ascending[-1] - ascending[0] + 1 == len(ascending):
        return ascending[:1], np.array([len(ascending)])
    starts = np.flatnonzero(np.diff(ascending, prepend=-2) != 1)
    return ascending[starts], np.diff(starts, append=len(ascending))


def _row_axes(shape: Shape) -> int:
    """A row takes the last axis, and those before it while they fit in `FOLD` elements, but never the first."""
    return next((axis for axis in range(1, len(shape)) if math.prod(shape[axis:]) <= FOLD), len(shape) - 1)


def pitch_of(shape: Shape) -> int:
    return math.prod(shape[_row_axes(shape) :]) if len(shape) > 1 else FOLD


def bounds(shape: Shape, box: Box) -> list[range]:
    """The indices that the box takes on each axis. Axes that it leaves out are taken whole."""
    whole = (slice(None),) * (len(shape) - len(box))
    return [range(length)[part] for length, part in zip(shape, (*box, *whole), strict=True)]


def _flat_indices(shape: Shape, axes: list[range], start: int, count: int) -> np.ndarray:
    """Where `count` elements of a box, from its own flat index `start`, lie in the flattened shape."""
    within = np.arange(start, start + count)
    if len(axes) == 1:
        return within + axes[0].start
    places = np.unravel_index(within, [len(axis) for axis in axes])
    return np.ravel_multi_index([place + axis.start for place, axis in zip(places, axes, strict=True)], shape)


def rectangles(shape: Shape, box: Box, start: int, count: int, limit: int) -> Iterator[Rectangle]:
    """Covers `count` elements of the box from its flat index `start`, in order, `limit` at most at a time."""
    axes = bounds(shape, box)
    if not 0 <= start <= start + count <= math.prod(map(len, axes)):
        raise ValueError(f"{count} values from {start} do not fit in {box} of {shape}")
    if len(shape) < 2:
        start += axes[0].start if axes else 0
        shape = (-(-math.prod(shape) // FOLD), FOLD)
        axes = bounds(shape, ())
    split = _row_axes(shape)
    width = math.prod(map(len, axes[split:]))
    pitch = pitch_of(shape)
    stop = start + count
    while start < stop:
        row, column = divmod(start, width)
        most = min(stop - start, limit)
        if column or most < width:
            rows, columns = 1, min(most, width - column)
        else:
            rows, columns = most // width, width
        yield Rectangle(
            rows=_flat_indices(shape[:split], axes[:split], row, rows),
            columns=_flat_indices(shape[split:], axes[split:], column, columns),
            pitch=pitch,
        )
        start += rows * columns
