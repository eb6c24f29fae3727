"""Attention for a query or two a segment: each key's row is read once, where it lies, for all heads."""

import math

from mpitrain.kernels.cpu.native.arrays import (
    Matrix,
    Row,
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
from mpitrain.kernels.cpu.native.rows import add_scaled, dot
from mpitrain.kernels.cpu.native.segments import (
    Pattern,
    bucket,
    first_visible,
    key_row,
    own_share,
    seen_until,
    segment_of,
    tasks_of,
)
from mpitrain.kernels.cpu.native.simd import LANES, inline, maximum, splat
from mpitrain.kernels.cpu.native.threads import Thread, round_up


@inline
def softmax_columns(scores: Matrix, lse: Row) -> None:
    for c in range(0, scores.width, LANES):
        peak, total = splat(-math.inf), splat(0.0)
        for j in range(scores.rows):
            peak = maximum(load_whole(scores[j], c), peak)
        for j in range(scores.rows):
            weight = exp(load_whole(scores[j], c) - peak)
            store_whole(scores[j], c, weight)
            total += weight
        inverse = 1.0 / total
        for j in range(scores.rows):
            store_whole(scores[j], c, load_whole(scores[j], c) * inverse)
        store(lse, c, peak + log(total) if scores.rows else total)


@Kernel
def attend_by_row(thread: Thread, out: Matrix, lse: Matrix, q: Matrix, k: Matrix, v: Matrix, pattern: Pattern) -> None:
    width, heads = pattern.head_width, lse.width
    key_heads = k.width // width
    group = heads // key_heads
    for segment in tasks_of(own_share(thread, pattern, 1, 1)):  # So few queries are never divided.
        first_query, queries, first_key, keys = segment_of(pattern, segment)
        for r in range(first_query, first_query + queries):
            skipped, end = first_visible(pattern, r), seen_until(pattern, r, keys)
            first, seen = first_key + skipped, max(end - skipped, 0)
            scores = matrix_at(thread.scratch, 0, seen, heads, round_up(heads, LANES))
            for j in range(seen):
                row = key_row(pattern, first + j)
                for c in range(0, v.width, 16):
                    prefetch(v[row], c)
                for key_head in range(key_heads):
                    key = part_of(k[row], key_head * width, width)
                    for head in range(key_head * group, (key_head + 1) * group):
                        scores[j][head] = dot(part_of(q[r], head * width, width), key) * pattern.scale
                if pattern.bias.rows:
                    add_scaled(scores[j], pattern.bias[bucket(pattern, skipped + j - pattern.positions[r])], 1.0)
            softmax_columns(scores, lse[r])
            for key_head in range(key_heads):
                for head in range(key_head * group, (key_head + 1) * group):
                    mixed = part_of(out[r], head * width, width)
                    for c in range(0, width, 2 * LANES):
                        left, right = splat(0.0), splat(0.0)
                        for j in range(seen):
                            value = part_of(v[key_row(pattern, first + j)], key_head * width, width)
                            left += scores[j][head] * load(value, c)
                            right += scores[j][head] * load(value, c + LANES)
                        store(mixed, c, left)
                        store(mixed, c + LANES, right)
