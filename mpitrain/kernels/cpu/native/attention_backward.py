"""Attention's backward pass, which makes each tile of scores again from the queries, the keys and the log-sum-exp."""

import numpy as np

from mpitrain.kernels.cpu.native.arrays import (
    Indices,
    Matrix,
    Row,
    block,
    flipped,
    load_whole,
    matrix_at,
    part_of,
    store_whole,
)
from mpitrain.kernels.cpu.native.attention import (
    FACTOR,
    KEY_BLOCK,
    LAST_SEEN,
    LSE,
    QUERY_BLOCK,
    Tiles,
    TileSpan,
    clear,
    dot_products,
    fetch_after,
    head_task,
    kept,
    key_block,
    masked,
    move_keys,
    prepare,
    product,
    read_block,
    span_of,
    tiles,
    within,
)
from mpitrain.kernels.cpu.native.dropout import Mask
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.maths import exp
from mpitrain.kernels.cpu.native.rows import add_scaled, dot
from mpitrain.kernels.cpu.native.segments import (
    Pattern,
    begins,
    bucket,
    key_row,
    own_rows,
    own_share,
    segment_of,
    tasks_of,
)
from mpitrain.kernels.cpu.native.simd import LANES, inline, splat
from mpitrain.kernels.cpu.native.threads import Thread, split


@inline
def softmax_backward(t: Tiles, pattern: Pattern, mask: Mask, span: TileSpan) -> None:
    """Turns scores into weights, and the weights' gradients into the scores'. FACTOR is dout . out."""
    for c in range(0, span.queries, LANES):
        last, lse = load_whole(t.per_query[LAST_SEEN], c), load_whole(t.per_query[LSE], c)
        mean, key = load_whole(t.per_query[FACTOR], c), splat(0.0)
        scale, before_first = pattern.scale, last - np.float32(pattern.window)
        for j in range(span.keys):
            weight = exp(masked(load_whole(t.scores[j], c), scale, key, last, before_first) - lse)
            factor = kept(t, mask, j, c) if mask.threshold else splat(1.0)
            store_whole(t.scores[j], c, weight * factor)
            store_whole(t.dscores[j], c, (load_whole(t.dscores[j], c) * factor - mean) * scale * weight)
            key += 1.0


@inline
def add_bias_gradient(dbias: Row, t: Tiles, pattern: Pattern, span: TileSpan) -> None:
    for i in range(span.queries):
        position = pattern.positions[span.row + i] - span.key
        for j in range(span.keys):
            dbias[bucket(pattern, j - position) * pattern.bias.width + span.head] += t.dscores[j][i] / pattern.scale


@Kernel
def attend_backward(
    thread: Thread,
    dq: Matrix,
    dk: Matrix,
    dv: Matrix,
    bias_sums: Matrix,
    spills: Matrix,
    spilled_tasks: Indices,
    dout: Matrix,
    out: Matrix,
    lse: Matrix,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    pattern: Pattern,
    mask: Mask,
    pairs: bool,
) -> None:
    """A thread that begins inside a task leaves its part of that task's dk and dv in its row of `spills`."""
    width, t = pattern.head_width, tiles(thread.scratch, pattern.head_width)
    key_heads, group = k.width // width, q.width // k.width
    share = own_share(thread, pattern, key_heads, group)
    spilled_tasks[thread.id] = share.first_task if share.start else -1
    for number in tasks_of(share):
        task = head_task(pattern, number, key_heads, group, pairs)
        if task.keys == 0 and begins(share, number):
            clear(block(dq, task.first_query, task.queries, task.first_head * width, group * width))
        for key in range(0, task.keys, KEY_BLOCK):
            keys, values = read_block(t, 0, k, pattern, task, key), read_block(t, 1, v, pattern, task, key)
            dkeys, dvalues = key_block(t, 2, dk, task, key), key_block(t, 3, dv, task, key)
            if not begins(share, number):
                dkeys = matrix_at(spills[thread.id], key * width, keys.rows, width, width)
                dvalues = matrix_at(spills[thread.id], (task.keys + key) * width, keys.rows, width, width)
            clear(dkeys)
            clear(dvalues)
            for head in range(task.first_head, task.first_head + group):
                start, stop = own_rows(share, number, head - task.first_head, task.first_query, task.queries)
                for row in range(start, stop, QUERY_BLOCK):
                    span = span_of(pattern, task, row, stop, key, head)
                    if span.keys <= 0:
                        continue
                    seen_keys, seen_dkeys = within(span, keys, key), within(span, dkeys, key)
                    seen_values, seen_dvalues = within(span, values, key), within(span, dvalues, key)
                    query = block(q, row, span.queries, head * width, width)
                    dquery = block(dq, row, span.queries, head * width, width)
                    dmixed = block(dout, row, span.queries, head * width, width)
                    fetch_after(q, task.first_query, task.queries, head, lse.width)
                    dot_products(t, t.scores, seen_keys, query, span)
                    fetch_after(k, task.first_key, task.keys, head, lse.width)
                    dot_products(t, t.dscores, seen_values, dmixed, span)
                    fetch_after(v, task.first_key, task.keys, head, lse.width)
                    prepare(t, pattern, mask, span)
                    for i in range(span.queries):
                        t.per_query[LSE][i] = lse[row + i][head]
                        t.per_query[FACTOR][i] = dot(dmixed[i], part_of(out[row + i], head * width, width))
                    fetch_after(out, task.first_query, task.queries, head, lse.width)
                    softmax_backward(t, pattern, mask, span)
                    if bias_sums.rows:
                        add_bias_gradient(bias_sums[thread.id], t, pattern, span)
                    dscores = block(t.dscores, 0, span.keys, 0, span.queries)
                    weights = block(t.scores, 0, span.keys, 0, span.queries)
                    product(t.rounded, span.pairs, seen_dvalues, seen_dvalues, weights, dmixed)
                    fetch_after(dout, task.first_query, task.queries, head, lse.width)
                    product(t.rounded, span.pairs, seen_dkeys, seen_dkeys, dscores, query)
                    earlier = block(dquery, 0, span.continues, 0, width)
                    product(t.rounded, span.pairs, dquery, earlier, flipped(dscores), seen_keys)
            if task.gathers and begins(share, number):
                move_keys(dkeys, dk, pattern, task.first_key + key, task.column, True)
                move_keys(dvalues, dv, pattern, task.first_key + key, task.column, True)


@Kernel
def add_spills(
    thread: Thread, dk: Matrix, dv: Matrix, spills: Matrix, spilled_tasks: Indices, pattern: Pattern
) -> None:
    """Each key has one writer, which adds its spills in the order of the threads."""
    width = pattern.head_width
    key_heads = dk.width // width
    for part in range(spilled_tasks.size):
        task = spilled_tasks[part]
        if task >= 0:
            _, _, first_key, keys = segment_of(pattern, task // key_heads)
            spill, column = matrix_at(spills[part], 0, 2 * keys, width, width), task % key_heads * width
            start, stop = split(keys, thread.id, thread.pool_size, 1)
            for key in range(start, stop):
                row = key_row(pattern, first_key + key)
                add_scaled(part_of(dk[row], column, width), spill[key], np.float32(1))
                add_scaled(part_of(dv[row], column, width), spill[keys + key], np.float32(1))
