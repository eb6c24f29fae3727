"""Attention for a query or two a segment, which reads each key where it lies (flash decoding).

A query's keys are cut into spans, which threads share. The spans' results are then joined through their
log-sum-exps, in order, so that the number of threads changes no bit.
"""

import math

from mpitrain.kernels.cpu.native.arrays import (
    LINE,
    Indices,
    Matrix,
    Row,
    as_indices,
    block,
    load,
    load_whole,
    matrix_at,
    part_of,
    prefetch,
    store,
    store_whole,
)
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.maths import exp, log
from mpitrain.kernels.cpu.native.segments import Pattern, bucket, first_visible, key_row, seen_until, segment_of
from mpitrain.kernels.cpu.native.simd import (
    LANES,
    function,
    inline,
    lane_maximum,
    lane_numbers,
    lane_sum,
    maximum,
    splat,
    where,
)
from mpitrain.kernels.cpu.native.threads import Thread, ceiling, own_range, round_up
from mpitrain.kernels.cpu.native.tiles import listed_dots
from mpitrain.kernels.cpu.target import KEY_SPAN

SET_UP = 8
"""As how many keys the start of a span counts."""


@inline
def keys_seen(pattern: Pattern, row: int, keys: int) -> int:
    return max(seen_until(pattern, row, keys) - first_visible(pattern, row), 0)


@inline
def spans_of(seen: int) -> int:
    """A query without keys has one too, which gives zeros."""
    return max(ceiling(seen, KEY_SPAN), 1)


@inline
def fetch_keys(k: Matrix, v: Matrix, pattern: Pattern, first: int, stop: int) -> None:
    for key in range(first, min(stop, pattern.key_rows.size or k.rows)):
        row = key_row(pattern, key)
        for c in range(0, k.width, LINE):
            prefetch(k[row], c)
            prefetch(v[row], c)


@inline
def softmax(scores: Row) -> tuple[float, float]:
    """Leaves exp(score - peak), and returns the peak and their sum. Lanes beyond the row are overwritten."""
    peaks, total = splat(-math.inf), splat(0.0)
    for j in range(0, scores.size, LANES):
        score = where(lane_numbers() < scores.size - j, load_whole(scores, j), -math.inf)
        store_whole(scores, j, score)
        peaks = maximum(score, peaks)
    peak = lane_maximum(peaks)
    for j in range(0, scores.size, LANES):
        weight = exp(load_whole(scores, j) - peak)
        store_whole(scores, j, weight)
        total += weight
    return peak, lane_sum(total)


@inline
def mix(out: Row, weights: Row, factor: float, values: Matrix, rows: Indices) -> None:
    for c in range(0, out.size, 4 * LANES):
        first = second = third = fourth = splat(0.0)
        for j in range(weights.size):
            value, weight = values[rows[j]], weights[j]
            first += weight * load(value, c)
            second += weight * load(value, c + LANES)
            if c + 2 * LANES < out.size:
                third += weight * load(value, c + 2 * LANES)
                fourth += weight * load(value, c + 3 * LANES)
        store(out, c, first * factor)
        store(out, c + LANES, second * factor)
        store(out, c + 2 * LANES, third * factor)
        store(out, c + 3 * LANES, fourth * factor)


@function
def attend_span(
    scratch: Row, out: Row, lse: Row, q: Row, k: Matrix, v: Matrix, pattern: Pattern, keys: range, distance: int
) -> None:
    """`distance` is the first key's position less the query's. Meanwhile, the keys that follow are fetched."""
    width, heads, count = pattern.head_width, lse.size, len(keys)
    group, rows = q.size // k.width, as_indices(part_of(scratch, 0, KEY_SPAN))
    scores = matrix_at(scratch, KEY_SPAN, heads, count, KEY_SPAN)
    totals, share = part_of(scores[heads], 0, heads), ceiling(count, heads)
    for j in range(round_up(count, LANES)):
        rows[j] = key_row(pattern, keys.start + min(j, count - 1))
    for head in range(heads):
        query, own_keys = part_of(q, head * width, width), block(k, 0, k.rows, head // group * width, width)
        for j in range(0, count, LANES):
            store_whole(scores[head], j, listed_dots(query, own_keys, rows, j) * pattern.scale)
        for j in range(count if pattern.bias.rows else 0):
            scores[head][j] += pattern.bias[bucket(pattern, distance + j)][head]
    for head in range(heads):
        lse[head], totals[head] = softmax(scores[head])
    for head in range(heads):
        fetch_keys(k, v, pattern, keys.stop + head * share, keys.stop + (head + 1) * share)
        values = block(v, 0, v.rows, head // group * width, width)
        mix(part_of(out, head * width, width), scores[head], 1 / totals[head] if count else 0, values, rows)
    for c in range(0, heads, LANES):
        store(lse, c, load(lse, c) + log(load(totals, c, 1.0)) if count else splat(0.0))


@Kernel
def attend_by_span(thread: Thread, out: Matrix, lse: Matrix, q: Matrix, k: Matrix, v: Matrix, pattern: Pattern) -> None:
    """`out` and `lse` have equally many rows for each query: one for each span that it may have."""
    most_spans, total, spent = out.rows // max(q.rows, 1), 0, 0
    for segment in range(pattern.table.rows):
        first_query, queries, _, keys = segment_of(pattern, segment)
        for r in range(first_query, first_query + queries):
            total += keys_seen(pattern, r, keys) + SET_UP * spans_of(keys_seen(pattern, r, keys))
    own = own_range(thread, total)
    for segment in range(pattern.table.rows):
        first_query, queries, first_key, keys = segment_of(pattern, segment)
        for r in range(first_query, first_query + queries):
            seen = keys_seen(pattern, r, keys)
            for span in range(spans_of(seen)):
                count, position = min(KEY_SPAN, seen - span * KEY_SPAN), first_visible(pattern, r) + span * KEY_SPAN
                if own.start <= spent + (count + SET_UP) // 2 < own.stop:
                    place, span_keys = r * most_spans + span, range(first_key + position, first_key + position + count)
                    distance = position - pattern.positions[r]
                    attend_span(thread.scratch, out[place], lse[place], q[r], k, v, pattern, span_keys, distance)
                spent += count + SET_UP


@Kernel
def join_spans(thread: Thread, out: Matrix, lse: Matrix, span_out: Matrix, span_lse: Matrix, pattern: Pattern) -> None:
    width, heads, most_spans = pattern.head_width, lse.width, span_out.rows // max(out.rows, 1)
    own, rows = own_range(thread, out.rows * heads), as_indices(part_of(thread.scratch, 0, most_spans))
    for segment in range(pattern.table.rows):
        first_query, queries, _, keys = segment_of(pattern, segment)
        for r in range(first_query, first_query + queries):
            weights = part_of(thread.scratch, most_spans, spans_of(keys_seen(pattern, r, keys)))
            for head in range(max(own.start - r * heads, 0), min(own.stop - r * heads, heads)):
                for span in range(weights.size):
                    rows[span] = r * most_spans + span
                    weights[span] = span_lse[rows[span]][head]
                peak, total = softmax(weights)
                results = block(span_out, 0, span_out.rows, head * width, width)
                mix(part_of(out[r], head * width, width), weights, 1 / total, results, rows)
                store(part_of(lse[r], head, 1), 0, peak + log(splat(total)))
