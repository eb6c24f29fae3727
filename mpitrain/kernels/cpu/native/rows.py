"""Kernels that treat each row by itself. Sums over rows go to the thread's own row of a `sums` matrix."""

import math

import numpy as np

from mpitrain.kernels.cpu.native.arrays import Indices, Matrix, Row, load, part_of, store
from mpitrain.kernels.cpu.native.bfloat16 import load_either
from mpitrain.kernels.cpu.native.dropout import Mask, dropped, row_key
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.simd import LANES, inline, lane_sum, splat
from mpitrain.kernels.cpu.native.threads import Thread, own_range, split


@inline
def add_scaled(out: Row, x: Row, scale: float) -> None:
    for c in range(0, out.size, LANES):
        store(out, c, load(out, c) + scale * load(x, c))


@inline
def dot(x: Row, y: Row) -> float:
    total = splat(0.0)
    for c in range(0, x.size, LANES):
        total += load(x, c) * load(y, c)
    return lane_sum(total)


@Kernel
def add(thread: Thread, out: Row, x: Row, y: Row) -> None:
    start, stop = split(out.size, thread.id, thread.pool_size, LANES)
    for c in range(start, stop, LANES):
        store(out, c, load(x, c) + load(y, c) if y.size else load(x, c))


@Kernel
def sum_rows(thread: Thread, sums: Matrix, x: Matrix) -> None:
    for r in own_range(thread, x.rows):
        add_scaled(sums[thread.id], x[r], np.float32(1))


@Kernel
def norm(
    thread: Thread, out: Matrix, stats: Matrix, x: Matrix, weight: Row, bias: Row, epsilon: float, center: bool
) -> None:
    each = np.float32(1 / x.width)
    for r in own_range(thread, x.rows):
        row, total, squares = x[r], splat(0.0), splat(0.0)
        if center:
            for c in range(0, x.width, LANES):
                total += load(row, c)
        mean = lane_sum(total) * each
        for c in range(0, x.width, LANES):
            deviation = load(row, c, mean) - mean
            squares += deviation * deviation
        stats[r][0], stats[r][1] = mean, np.float32(1) / math.sqrt(lane_sum(squares) * each + epsilon)
        inverse = stats[r][1]
        for c in range(0, x.width, LANES):
            store(out[r], c, (load(row, c) - mean) * inverse * load(weight, c) + load(bias, c))


@Kernel
def norm_backward(
    thread: Thread,
    dx: Matrix,
    weight_sums: Matrix,
    bias_sums: Matrix,
    dy: Matrix,
    x: Matrix,
    stats: Matrix,
    weight: Row,
    center: bool,
    add: bool,
) -> None:
    dweight, dbias, each = weight_sums[thread.id], bias_sums[thread.id], np.float32(1 / x.width)
    for r in own_range(thread, x.rows):
        mean, inverse = stats[r][0], stats[r][1]
        total, along = splat(0.0), splat(0.0)
        for c in range(0, x.width, LANES):
            gradient, normed = load(dy[r], c), (load(x[r], c) - mean) * inverse
            dnormed = gradient * load(weight, c)
            total += dnormed
            along += dnormed * normed
            store(dweight, c, load(dweight, c) + gradient * normed)
            store(dbias, c, load(dbias, c) + gradient)
        shift, slope = lane_sum(total) * each if center else np.float32(0), lane_sum(along) * each * inverse
        for c in range(0, x.width, LANES):
            change = (load(dy[r], c) * load(weight, c) - shift - (load(x[r], c) - mean) * slope) * inverse
            store(dx[r], c, load(dx[r], c) + change if add else change)


@Kernel
def head_norm(thread: Thread, out: Matrix, inverse_rms: Matrix, x: Matrix, weight: Row, epsilon: float) -> None:
    width, each = weight.size, np.float32(1 / weight.size)
    for r in own_range(thread, x.rows):
        for head in range(inverse_rms.width):
            values, result = part_of(x[r], head * width, width), part_of(out[r], head * width, width)
            inverse_rms[r][head] = np.float32(1) / math.sqrt(dot(values, values) * each + epsilon)
            inverse = inverse_rms[r][head]
            for c in range(0, width, LANES):
                store(result, c, load(values, c) * inverse * load(weight, c))


@Kernel
def head_norm_backward(
    thread: Thread, dx: Matrix, weight_sums: Matrix, dy: Matrix, x: Matrix, inverse_rms: Matrix, weight: Row
) -> None:
    dweight, width, each = weight_sums[thread.id], weight.size, np.float32(1 / weight.size)
    for r in own_range(thread, x.rows):
        for head in range(inverse_rms.width):
            values, gradient = part_of(x[r], head * width, width), part_of(dy[r], head * width, width)
            inverse, along = inverse_rms[r][head], splat(0.0)
            for c in range(0, width, LANES):
                term = load(gradient, c) * load(values, c) * inverse
                along += term * load(weight, c)
                store(dweight, c, load(dweight, c) + term)
            slope, result = lane_sum(along) * each * inverse, part_of(dx[r], head * width, width)
            for c in range(0, width, LANES):
                store(result, c, (load(gradient, c) * load(weight, c) - load(values, c) * slope) * inverse)


@Kernel
def residual(thread: Thread, out: Matrix, x: Matrix, branch: Matrix, bias: Row, mask: Mask) -> None:
    for r in own_range(thread, out.rows):
        key = row_key(mask, r)
        for c in range(0, out.width, LANES):
            store(out[r], c, load(x[r], c) + dropped(load(branch[r], c) + load(bias, c), mask, key, c))


@Kernel
def residual_backward(thread: Thread, dbranch: Matrix, sums: Matrix, dy: Matrix, mask: Mask) -> None:
    dbias = sums[thread.id]
    for r in own_range(thread, dy.rows):
        key = row_key(mask, r)
        for c in range(0, dy.width, LANES):
            gradient = dropped(load(dy[r], c), mask, key, c)
            store(dbranch[r], c, gradient)
            store(dbias, c, load(dbias, c) + gradient)


@Kernel
def embed(thread: Thread, out: Matrix, table: Matrix, ids: Indices, first: int, scale: float, narrow: bool) -> None:
    for r in own_range(thread, out.rows):
        if 0 <= ids[r] - first < table.rows:
            for c in range(0, out.width, LANES):
                store(out[r], c, load(out[r], c) + scale * load_either(table[ids[r] - first], c, narrow))


@Kernel
def place_rows(thread: Thread, out: Matrix, x: Matrix, places: Indices) -> None:
    for r in own_range(thread, x.rows):
        for c in range(0, x.width, LANES):
            store(out[places[r]], c, load(x[r], c))


@Kernel
def embed_backward(thread: Thread, dtable: Matrix, dy: Matrix, ids: Indices, first: int, scale: float) -> None:
    for r in range(dy.rows):
        entry = ids[r] - first
        if 0 <= entry < dtable.rows and entry % thread.pool_size == thread.id:  # each entry has one writer
            add_scaled(dtable[entry], dy[r], scale)


@Kernel
def rotate(thread: Thread, x: Matrix, positions: Indices, table: Matrix, direction: float, head_width: int) -> None:
    half = table.width // 2
    for r in own_range(thread, x.rows):
        sines, cosines = part_of(table[positions[r]], 0, half), part_of(table[positions[r]], half, half)
        for head in range(0, x.width, head_width):
            left, right = part_of(x[r], head, half), part_of(x[r], head + half, half)
            for c in range(0, half, LANES):
                a, b, sine, cosine = (
                    load(left, c),
                    load(right, c),
                    load(sines, c) * direction,
                    load(cosines, c),
                )
                store(left, c, a * cosine - b * sine)
                store(right, c, b * cosine + a * sine)
