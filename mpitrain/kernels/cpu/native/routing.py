"""A router's gates, and the moves of rows to experts and back."""

import math

import numpy as np

from mpitrain.kernels.cpu.native.arrays import Matrix, Row, Table, load, store
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.maths import exp
from mpitrain.kernels.cpu.native.rows import add_scaled, dot
from mpitrain.kernels.cpu.native.simd import LANES, function, inline, lane_maximum, lane_sum, maximum, splat
from mpitrain.kernels.cpu.native.threads import Thread, own_range


@function
def softmax(out: Row, x: Row, over: Row) -> None:
    """out = exp(x) / the sum of exp(over)."""
    largest, total = splat(-math.inf), splat(0.0)
    for c in range(0, over.size, LANES):
        largest = maximum(largest, load(over, c, -math.inf))
    peak = lane_maximum(largest)
    for c in range(0, over.size, LANES):
        total += exp(load(over, c, -math.inf) - peak)
    divisor = lane_sum(total)
    for c in range(0, x.size, LANES):
        store(out, c, exp(load(x, c, -math.inf) - peak) / divisor)


@inline
def set_scaled(out: Row, x: Row, scale: float) -> None:
    for c in range(0, out.size, LANES):
        store(out, c, scale * load(x, c))


@Kernel
def gate(thread: Thread, gates: Matrix, logits: Matrix, chosen: Table, sum_to_one: bool) -> None:
    for r in own_range(thread, gates.rows):
        for j in range(gates.width):
            gates[r][j] = logits[r][chosen[r][j]]
        softmax(gates[r], gates[r], gates[r] if sum_to_one else logits[r])


@Kernel
def gate_backward(
    thread: Thread,
    dlogits: Matrix,
    dgates: Matrix,
    gates: Matrix,
    logits: Matrix,
    chosen: Table,
    sum_to_one: bool,
    pressure: Row,
) -> None:
    for r in own_range(thread, gates.rows):
        row, along = dlogits[r], dot(gates[r], dgates[r])
        among_chosen = along if sum_to_one else np.float32(0)
        softmax(row, logits[r], logits[r])
        among_all = dot(row, pressure) + (along - among_chosen)
        for c in range(0, row.size, LANES):
            store(row, c, load(row, c) * (load(pressure, c) - among_all))
        for j in range(gates.width):
            row[chosen[r][j]] += gates[r][j] * (dgates[r][j] - among_chosen)


@Kernel
def mix_rows(thread: Thread, out: Matrix, x: Matrix, places: Table, gates: Matrix) -> None:
    for r in own_range(thread, out.rows):
        for j in range(places.width):
            weight = gates[r][j] if gates.rows else np.float32(1)
            if j:
                add_scaled(out[r], x[places[r][j]], weight)
            else:
                set_scaled(out[r], x[places[r][j]], weight)


@Kernel
def mix_rows_backward(
    thread: Thread, dx: Matrix, dgates: Matrix, dout: Matrix, x: Matrix, places: Table, gates: Matrix
) -> None:
    for r in own_range(thread, dout.rows):
        for j in range(places.width):
            dgates[r][j] = dot(dout[r], x[places[r][j]])
            set_scaled(dx[places[r][j]], dout[r], gates[r][j])
