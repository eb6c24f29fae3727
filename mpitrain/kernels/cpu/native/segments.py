"""What the attention kernels know of which query sees which key."""

from typing import NamedTuple

from mpitrain.kernels.cpu.native.arrays import Indices, Matrix, Table
from mpitrain.kernels.cpu.native.simd import function, inline
from mpitrain.kernels.cpu.native.threads import Thread


class Pattern(NamedTuple):
    """The fields of the interface's `Segments` and `Attention`."""

    table: Table
    positions: Indices
    key_rows: Indices
    head_width: int
    scale: float
    causal: bool
    bias: Matrix
    buckets: Indices
    window: int
    """Without a sliding window, more than any sequence's length."""


@inline
def segment_of(pattern: Pattern, segment: int) -> tuple[int, int, int, int]:
    """First query, queries, first key, keys."""
    row = pattern.table[segment]
    return row[0] + 0, row[1] + 0, row[2] + 0, row[3] + 0  # as 64-bit integers


@inline
def key_row(pattern: Pattern, key: int) -> int:
    return pattern.key_rows[key] if pattern.key_rows.size else key


@inline
def first_visible(pattern: Pattern, row: int) -> int:
    """The position of the first key that a query sees."""
    return max(pattern.positions[row] + 1 - pattern.window, 0)


@inline
def bucket(pattern: Pattern, distance: int) -> int:
    reach = pattern.buckets.size // 2
    return pattern.buckets[min(max(distance, -reach), reach) + reach]


@inline
def cost(table: Table, segment: int) -> int:
    return (table[segment][1] + 4) * (table[segment][3] + 4)


@function
def own_tasks(thread: Thread, table: Table, tasks: int) -> range:
    """This thread's run of (segment, task) pairs, numbered in order: about as costly as the others' runs."""
    total = 0
    for segment in range(table.rows):
        total += cost(table, segment) * tasks
    low, high = total * thread.id // thread.pool_size, total * (thread.id + 1) // thread.pool_size
    spent = start = stop = 0
    for segment in range(table.rows):
        for _ in range(tasks):
            middle = spent + cost(table, segment) // 2
            start += middle < low
            stop += middle < high
            spent += cost(table, segment)
    return range(start, stop)
