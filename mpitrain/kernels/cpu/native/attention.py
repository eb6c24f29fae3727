"""Attention, one tile of scores at a time.

A tile has a row for each key and a lane for each query, so the softmax needs no sum across lanes, and only
the queries are transposed. Each further block of keys is merged into the result through the log-sum-exp.
"""

import math
from typing import NamedTuple

import numpy as np

from mpitrain.kernels.cpu.native.arrays import (
    LINE,
    Matrix,
    Row,
    as_indices,
    block,
    flipped,
    load,
    load_whole,
    matrix_at,
    part_of,
    prefetch,
    store,
    store_whole,
)
from mpitrain.kernels.cpu.native.bfloat16 import paired
from mpitrain.kernels.cpu.native.dropout import Mask, factors, row_key
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.maths import exp, log
from mpitrain.kernels.cpu.native.segments import (
    Pattern,
    begins,
    bucket,
    first_visible,
    key_row,
    own_rows,
    own_share,
    seen_until,
    segment_of,
    tasks_of,
)
from mpitrain.kernels.cpu.native.simd import (
    LANES,
    TARGET,
    Vector,
    function,
    inline,
    maximum,
    reinterpret,
    splat,
    where,
)
from mpitrain.kernels.cpu.native.threads import Thread, round_up
from mpitrain.kernels.cpu.native.tiles import multiply
from mpitrain.kernels.cpu.native.transpose import transpose
from mpitrain.kernels.random import POSITION_BITS

QUERY_BLOCK, KEY_BLOCK = TARGET.attention_tile
# The rows of `Tiles.per_query`, which have a lane for each query.
LAST_SEEN, LSE, FACTOR, KEY_LOW, KEY_HIGH = range(5)
FEW_KEYS = 64
"""With no more keys than these, rounding to bfloat16 would cost more than it saves."""
NO_SCORE_YET = -1e30
"""Stands for minus infinity, which would give NaN for a query whose window starts after the tile."""


class Tiles(NamedTuple):
    per_query: Matrix
    scores: Matrix
    dscores: Matrix
    turned: Matrix
    """Queries or their gradients, transposed."""
    gathered: Matrix
    """Four blocks: keys, values and their gradients."""
    rounded: Matrix
    """Two rows, each with room for an operand as pairs of bfloat16s."""


class HeadTask(NamedTuple):
    """One key head of one segment."""

    first_query: int
    queries: int
    first_key: int
    keys: int
    first_head: int
    """The first of its query heads."""
    column: int
    """Where its keys lie in their rows."""
    gathers: bool
    """Whether its keys are copied side by side first: they are scattered, or their long stride thrashes the cache."""
    pairs: int
    """1 if its products are of bfloat16s, else 0."""


class TileSpan(NamedTuple):
    """Where a tile lies."""

    row: int
    queries: int
    key: int
    """Its first key's position."""
    keys: int
    head: int
    continues: int
    """1 if an earlier tile has given these queries a result already, else 0."""
    pairs: int


@inline
def head_task(pattern: Pattern, number: int, key_heads: int, group: int, pairs: int) -> HeadTask:
    first_query, queries, first_key, keys = segment_of(pattern, number // key_heads)
    first_head, column = number % key_heads * group, number % key_heads * pattern.head_width
    gathers = pattern.key_rows.size > 0 or queries > QUERY_BLOCK
    return HeadTask(first_query, queries, first_key, keys, first_head, column, gathers, pairs if keys > FEW_KEYS else 0)


@inline
def tiles(scratch: Row, head_width: int) -> Tiles:
    padded = round_up(head_width, 16)
    lanes = matrix_at(scratch, 0, 5 + 2 * KEY_BLOCK + padded, QUERY_BLOCK, QUERY_BLOCK)
    gathered = matrix_at(scratch, lanes.rows * QUERY_BLOCK, 4 * KEY_BLOCK, head_width, padded)
    room = KEY_BLOCK * (padded + QUERY_BLOCK)
    return Tiles(
        block(lanes, 0, 5, 0, QUERY_BLOCK),
        block(lanes, 5, KEY_BLOCK, 0, QUERY_BLOCK),
        block(lanes, 5 + KEY_BLOCK, KEY_BLOCK, 0, QUERY_BLOCK),
        block(lanes, 5 + 2 * KEY_BLOCK, padded, 0, QUERY_BLOCK),
        gathered,
        matrix_at(gathered[gathered.rows], 0, 2, room, room),
    )


@function
def clear(x: Matrix) -> None:
    for r in range(x.rows):
        for c in range(0, x.width, LANES):
            store(x[r], c, splat(0.0))


@function
def move_keys(gathered: Matrix, x: Matrix, pattern: Pattern, first: int, column: int, back: bool) -> None:
    """Copies one head of the keys from `first` on out of `x`, or `back` into it."""
    for j in range(gathered.rows):
        row = part_of(x[key_row(pattern, first + j)], column, gathered.width)
        target, source = (row, gathered[j]) if back else (gathered[j], row)
        for c in range(0, gathered.width, LANES):
            store(target, c, load(source, c))


@function
def fetch_after(x: Matrix, row: int, rows: int, part: int, parts: int) -> None:
    """A sentence ends before the processor sees a pattern, so each head fetches a part of the next."""
    if rows <= QUERY_BLOCK:
        for r in range(row + rows + rows * part // parts, row + rows + rows * (part + 1) // parts):
            for c in range(0, x.width, LINE):
                prefetch(x[r], c)


@inline
def key_block(t: Tiles, number: int, x: Matrix, task: HeadTask, key: int) -> Matrix:
    """Where the task's block of `x` from position `key` on is worked on."""
    count, width = min(KEY_BLOCK, task.keys - key), t.gathered.width
    if task.gathers:
        return block(t.gathered, number * KEY_BLOCK, count, 0, width)
    return block(x, task.first_key + key, count, task.column, width)


@inline
def read_block(t: Tiles, number: int, x: Matrix, pattern: Pattern, task: HeadTask, key: int) -> Matrix:
    rows = key_block(t, number, x, task, key)
    if task.gathers:
        move_keys(rows, x, pattern, task.first_key + key, task.column, False)
    return rows


@inline
def span_of(pattern: Pattern, task: HeadTask, row: int, stop: int, key: int, head: int) -> TileSpan:
    """Narrows a block of keys to those that the next block of queries sees, which may be none."""
    queries, earliest = min(QUERY_BLOCK, stop - row), first_visible(pattern, row)
    start, end = max(key, earliest), seen_until(pattern, row + queries - 1, min(key + KEY_BLOCK, task.keys))
    return TileSpan(row, queries, start, end - start, head, 1 if key > earliest else 0, task.pairs)


@inline
def within(span: TileSpan, keys: Matrix, key: int) -> Matrix:
    """The span's rows of a block whose first key is at position `key`."""
    return block(keys, span.key - key, span.keys, 0, keys.width)


@inline
def masked(score: Vector, scale: float, key: Vector, last: Vector, before_first: Vector) -> Vector:
    """The mask also keeps the scaling from fusing with what follows, so both passes round a score alike."""
    return where(key > last, -math.inf, where(key > before_first, score * scale, -math.inf))


@function
def product(rounded: Matrix, pairs: int, out: Matrix, start: Matrix, a: Matrix, b: Matrix) -> None:
    if pairs:
        a, b = paired(rounded[0], a), flipped(paired(rounded[1], flipped(b)))
    multiply(pairs, out, start, a, b)


@inline
def dot_products(t: Tiles, out: Matrix, keys: Matrix, queries: Matrix, span: TileSpan) -> Matrix:
    """keys @ queries.T, in whole vectors."""
    out = block(out, 0, span.keys, 0, round_up(span.queries, LANES))
    transpose(t.turned, queries)
    product(t.rounded, span.pairs, out, block(out, 0, 0, 0, 0), keys, block(t.turned, 0, keys.width, 0, out.width))
    return out


@inline
def prepare(t: Tiles, pattern: Pattern, mask: Mask, span: TileSpan) -> None:
    """Adds the bias to the unscaled scores, and notes what each query may see."""
    for i in range(span.queries):
        position = pattern.positions[span.row + i] - span.key
        t.per_query[LAST_SEEN][i] = position if pattern.causal else KEY_BLOCK
        if mask.threshold:
            key = row_key(mask, span.row + i)
            as_indices(t.per_query[KEY_LOW])[i] = key + ((mask.first_column + span.head) << POSITION_BITS) + span.key
            as_indices(t.per_query[KEY_HIGH])[i] = key >> 32
        if pattern.bias.rows:
            for j in range(span.keys):
                t.scores[j][i] += pattern.bias[bucket(pattern, j - position)][span.head] / pattern.scale


@inline
def kept(t: Tiles, mask: Mask, j: int, c: int) -> Vector:
    low, high = reinterpret(load_whole(t.per_query[KEY_LOW], c)), reinterpret(load_whole(t.per_query[KEY_HIGH], c))
    return factors(mask, low + j, high)


@inline
def softmax(t: Tiles, pattern: Pattern, mask: Mask, span: TileSpan) -> None:
    """Turns scores into weights, updates LSE, and notes the FACTOR by which earlier weights shrink."""
    for c in range(0, span.queries, LANES):
        last, earlier = load_whole(t.per_query[LAST_SEEN], c), load_whole(t.per_query[LSE], c)
        peak, key, before_first = earlier, splat(0.0), last - np.float32(pattern.window)
        for j in range(span.keys):
            score = masked(load_whole(t.scores[j], c), pattern.scale, key, last, before_first)
            store_whole(t.scores[j], c, score)
            peak, key = maximum(score, peak), key + 1.0
        total = earlier = exp(earlier - peak)
        for j in range(span.keys):
            weight = exp(load_whole(t.scores[j], c) - peak)
            store_whole(t.scores[j], c, weight)
            total += weight
        inverse = 1.0 / total
        for j in range(span.keys):
            weight = load_whole(t.scores[j], c) * inverse
            store_whole(t.scores[j], c, weight * kept(t, mask, j, c) if mask.threshold else weight)
        store_whole(t.per_query[LSE], c, peak + log(total))
        store_whole(t.per_query[FACTOR], c, earlier * inverse)


@inline
def attend_tile(
    t: Tiles,
    out: Matrix,
    lse: Matrix,
    q: Matrix,
    keys: Matrix,
    values: Matrix,
    pattern: Pattern,
    mask: Mask,
    span: TileSpan,
) -> None:
    width = pattern.head_width
    mixed = block(out, span.row, span.queries, span.head * width, width)
    weights = dot_products(t, t.scores, keys, block(q, span.row, span.queries, span.head * width, width), span)
    prepare(t, pattern, mask, span)
    for i in range(span.queries):
        t.per_query[LSE][i] = lse[span.row + i][span.head] if span.continues else NO_SCORE_YET
    softmax(t, pattern, mask, span)
    for i in range(span.queries):
        lse[span.row + i][span.head] = t.per_query[LSE][i]
        if span.continues:
            for c in range(0, width, LANES):
                store(mixed[i], c, load(mixed[i], c) * t.per_query[FACTOR][i])
    product(t.rounded, span.pairs, mixed, block(mixed, 0, span.continues, 0, width), flipped(weights), values)


@Kernel
def attend(
    thread: Thread,
    out: Matrix,
    lse: Matrix,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    pattern: Pattern,
    mask: Mask,
    pairs: bool,
) -> None:
    width, t = pattern.head_width, tiles(thread.scratch, pattern.head_width)
    key_heads, group = k.width // width, q.width // k.width
    share = own_share(thread, pattern, key_heads, group)
    for number in tasks_of(share):
        task = head_task(pattern, number, key_heads, group, pairs)
        if task.keys == 0 and begins(share, number):
            clear(block(out, task.first_query, task.queries, task.first_head * width, group * width))
            clear(block(lse, task.first_query, task.queries, task.first_head, group))
        if not task.gathers:
            fetch_after(q, task.first_query, task.queries, number % key_heads, key_heads)
            fetch_after(k, task.first_key, task.keys, number % key_heads, key_heads)
            fetch_after(v, task.first_key, task.keys, number % key_heads, key_heads)
            fetch_after(out, task.first_query, task.queries, number % key_heads, key_heads)
        for key in range(0, task.keys, KEY_BLOCK):
            keys, values = read_block(t, 0, k, pattern, task, key), read_block(t, 1, v, pattern, task, key)
            for head in range(group):
                start, stop = own_rows(share, number, head, task.first_query, task.queries)
                for row in range(start, stop, QUERY_BLOCK):
                    span = span_of(pattern, task, row, stop, key, task.first_head + head)
                    if span.keys > 0:
                        seen_keys, seen_values = within(span, keys, key), within(span, values, key)
                        attend_tile(t, out, lse, q, seen_keys, seen_values, pattern, mask, span)
