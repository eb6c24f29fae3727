"""What the attention kernels know of which query sees which key, and how their threads share the queries."""

from typing import NamedTuple

from mpitrain.kernels.cpu.native.arrays import Indices, Matrix, Table
from mpitrain.kernels.cpu.native.simd import function, inline
from mpitrain.kernels.cpu.native.threads import Thread

PIECE = 16
"""Threads divide a head's queries at multiples of this."""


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
def seen_until(pattern: Pattern, row: int, keys: int) -> int:
    """The position after the last of so many keys that a query sees."""
    return min(keys, pattern.positions[row] + 1) if pattern.causal else keys


class Share(NamedTuple):
    """A thread's work. A task is one key head of one segment, and counts its queries on through its query heads."""

    first_task: int
    start: int
    """The thread's first query in its first task."""
    last_task: int
    stop: int
    """The next thread's first query in the last task."""


@inline
def piece_cost(pattern: Pattern, row: int, stop: int, keys: int) -> int:
    queries = min(PIECE, stop - row)
    seen = seen_until(pattern, row + queries - 1, keys) - first_visible(pattern, row)
    return (queries + 4) * (max(seen, 0) + 4)


@function
def head_cost(pattern: Pattern, segment: int) -> int:
    first_query, queries, _, keys = segment_of(pattern, segment)
    cost = keys + 1
    for row in range(first_query, first_query + queries, PIECE):
        cost += piece_cost(pattern, row, first_query + queries, keys)
    return cost


@function
def cut_at(pattern: Pattern, key_heads: int, group: int, cost: int) -> tuple[int, int]:
    """The task and the query at which about so much has been spent."""
    for segment in range(pattern.table.rows):
        each = head_cost(pattern, segment)
        if cost < each * key_heads * group:
            first_query, queries, _, keys = segment_of(pattern, segment)
            head, cost, query = cost // each, cost % each, 0
            while query < queries:
                piece = piece_cost(pattern, first_query + query, first_query + queries, keys)
                if 2 * cost < piece:
                    break
                cost, query = cost - piece, query + PIECE
            if query >= queries > 0:
                head, query = head + 1, 0
            return segment * key_heads + head // group, head % group * queries + query
        cost -= each * key_heads * group
    return pattern.table.rows * key_heads, 0


@function
def own_share(thread: Thread, pattern: Pattern, key_heads: int, group: int) -> Share:
    """It is about as costly as the other threads' shares."""
    total = 0
    for segment in range(pattern.table.rows):
        total += head_cost(pattern, segment) * key_heads * group
    first_task, start = cut_at(pattern, key_heads, group, total * thread.id // thread.pool_size)
    last_task, stop = cut_at(pattern, key_heads, group, total * (thread.id + 1) // thread.pool_size)
    return Share(first_task, start, last_task, stop)


@inline
def tasks_of(share: Share) -> range:
    return range(share.first_task, share.last_task + min(share.stop, 1))


@inline
def begins(share: Share, task: int) -> bool:
    """Whether no earlier thread has a part of the task."""
    return task > share.first_task or share.start == 0


@inline
def own_rows(share: Share, task: int, head: int, first_query: int, queries: int) -> tuple[int, int]:
    """The first row and the end of the thread's queries, for a task's first, second or later query head."""
    start = max(share.start - head * queries, 0) if task == share.first_task else 0
    stop = min(share.stop - head * queries, queries) if task == share.last_task else queries
    return first_query + start, first_query + stop
