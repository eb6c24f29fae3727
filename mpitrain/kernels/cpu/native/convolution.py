"""A short causal convolution of each column. Threads take blocks of columns, so no sum depends on their number."""

from typing import NamedTuple

from mpitrain.kernels.cpu.native.arrays import Indices, Matrix, Row, Table, block, load, matrix_at, part_of, store
from mpitrain.kernels.cpu.native.attention import clear
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.simd import LANES, function, inline
from mpitrain.kernels.cpu.native.threads import Thread, ceiling, own_range, round_up
from mpitrain.kernels.cpu.native.transpose import transpose

COLUMNS = 512


class Walk(NamedTuple):
    """The fields of the interface's `Spans`."""

    table: Table
    rows: Indices


@inline
def span_at(walk: Walk, sequence: int) -> tuple[int, int]:
    """The first token, and how many there are."""
    return walk.table[sequence][0] + 0, walk.table[sequence][1] + 0  # as 64-bit integers


@inline
def row_at(walk: Walk, token: int) -> int:
    return walk.rows[token] if walk.rows.size else token


@function
def scaled(out: Row, x: Row, factor: float) -> None:
    for c in range(0, out.size, LANES):
        store(out, c, load(x, c) * factor)


@function
def add_products(out: Row, start: Row, x: Row, y: Row) -> None:
    """out = start + x * y. An empty `start` counts as zero."""
    for c in range(0, out.size, LANES):
        store(out, c, load(start, c) + load(x, c) * load(y, c))


@inline
def taps_of(thread: Thread, weight: Matrix, column: int) -> Matrix:
    """A block of columns' weights, with a row for each tap."""
    taps = matrix_at(thread.scratch, 0, weight.width, min(COLUMNS, weight.rows - column), COLUMNS)
    transpose(taps, block(weight, column, taps.width, 0, weight.width))
    return taps


@function
def input_at(x: Matrix, before: Matrix, walk: Walk, first: int, position: int) -> Row:
    """Empty before a sequence's start, unless `before` has those inputs."""
    if position >= 0:
        return x[row_at(walk, first + position)]
    return before[before.rows + position] if before.rows else part_of(x[0], 0, 0)


@Kernel
def convolve(thread: Thread, out: Matrix, x: Matrix, weight: Matrix, walk: Walk, history: Matrix) -> None:
    reach = weight.width - 1
    for number in own_range(thread, ceiling(x.width, COLUMNS)):
        column = number * COLUMNS
        taps = taps_of(thread, weight, column)
        inputs = block(x, 0, x.rows, column, taps.width)
        for sequence in range(walk.table.rows):
            first, count = span_at(walk, sequence)
            before = matrix_at(history[sequence], column, reach if sequence < history.rows else 0, taps.width, x.width)
            for i in range(count):
                result = part_of(out[row_at(walk, first + i)], column, taps.width)
                for tap in range(taps.rows):
                    earlier = input_at(inputs, before, walk, first, i + tap - reach)
                    add_products(result, part_of(result, 0, result.size if tap else 0), taps[tap], earlier)
            for tap in range(before.rows):
                scaled(before[tap], input_at(inputs, before, walk, first, count + tap - reach), 1.0)


@Kernel
def convolve_backward(
    thread: Thread, dx: Matrix, dweight: Matrix, dy: Matrix, x: Matrix, weight: Matrix, walk: Walk
) -> None:
    reach = weight.width - 1
    for number in own_range(thread, ceiling(x.width, COLUMNS)):
        column = number * COLUMNS
        taps = taps_of(thread, weight, column)
        sums = matrix_at(thread.scratch, round_up(taps.rows, LANES) * COLUMNS, taps.rows, taps.width, COLUMNS)
        clear(sums)
        for sequence in range(walk.table.rows):
            first, count = span_at(walk, sequence)
            for i in range(count):
                row = row_at(walk, first + i)
                result, own = part_of(dx[row], column, taps.width), part_of(x[row], column, taps.width)
                for lag in range(min(taps.rows, count - i)):
                    later = part_of(dy[row_at(walk, first + i + lag)], column, taps.width)
                    add_products(result, part_of(result, 0, result.size if lag else 0), taps[reach - lag], later)
                    add_products(sums[reach - lag], sums[reach - lag], own, later)
        for c in range(taps.width if dweight.rows else 0):
            for tap in range(taps.rows):
                dweight[column + c][tap] += sums[tap][c]
