"""Attention for a query or two a segment: each key's row is read once, where it lies, for a thread's heads."""

import math

from mpitrain.kernels.cpu.native.arrays import (
    LINE,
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
    own_rows,
    own_share,
    seen_until,
    segment_of,
    tasks_of,
)
from mpitrain.kernels.cpu.native.simd import LANES, inline, maximum, splat
from mpitrain.kernels.cpu.native.threads import Thread, ceiling, round_up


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
    group = heads * width // k.width
    share = own_share(thread, pattern, 1, heads)
    for segment in tasks_of(share):
        first_query, queries, first_key, keys = segment_of(pattern, segment)
        # So few queries are never divided, so a share is of whole heads.
        start, stop = own_rows(share, segment, 0, 0, heads * queries)
        for r in range(first_query, first_query + queries):
            own = range(start // queries, stop // queries)
            key_heads = range(own.start // group, ceiling(own.stop, group))
            skipped = first_visible(pattern, r)
            first, seen = first_key + skipped, max(seen_until(pattern, r, keys) - skipped, 0)
            scores = matrix_at(thread.scratch, 0, seen, len(own), round_up(len(own), LANES))
            for j in range(seen):
                row = key_row(pattern, first + j)
                for c in range(key_heads.start * width, key_heads.stop * width, LINE):
                    prefetch(v[row], c)
                for key_head in key_heads:
                    key = part_of(k[row], key_head * width, width)
                    for head in range(max(key_head * group, own.start), min((key_head + 1) * group, own.stop)):
                        scores[j][head - own.start] = dot(part_of(q[r], head * width, width), key) * pattern.scale
                if pattern.bias.rows:
                    bias = pattern.bias[bucket(pattern, skipped + j - pattern.positions[r])]
                    add_scaled(scores[j], part_of(bias, own.start, len(own)), 1.0)
            softmax_columns(scores, part_of(lse[r], own.start, len(own)))
            for head in own:
                mixed, column = part_of(out[r], head * width, width), head // group * width
                for c in range(0, width, 2 * LANES):
                    left, right = splat(0.0), splat(0.0)
                    for j in range(seen):
                        value = part_of(v[key_row(pattern, first + j)], column, width)
                        left += scores[j][head - own.start] * load(value, c)
                        right += scores[j][head - own.start] * load(value, c + LANES)
                    store(mixed, c, left)
                    store(mixed, c + LANES, right)
