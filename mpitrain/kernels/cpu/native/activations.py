"""The feed-forward activations, gated or not, with their dropout."""

import math

from mpitrain.kernels.cpu.native.arrays import Matrix, load, part_of, store
from mpitrain.kernels.cpu.native.dropout import Mask, dropped, row_key
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.maths import normal_distribution, sigmoid
from mpitrain.kernels.cpu.native.simd import LANES, Vector, inline, maximum, where
from mpitrain.kernels.cpu.native.threads import Thread, own_range

RELU, GELU, GELU_TANH, SILU, SIGMOID = range(5)
STEEPNESS, CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@inline
def activation(kind: int, x: Vector) -> tuple[Vector, Vector]:
    """The value and the slope."""
    if kind == RELU:
        return maximum(0.0, x), where(x > 0.0, 1.0, 0.0)
    if kind == GELU:
        gate, gate_slope = normal_distribution(x)
    elif kind == GELU_TANH:
        gate = sigmoid(x * (STEEPNESS + STEEPNESS * CUBIC * (x * x)))
        gate_slope = gate * (1.0 - gate) * (STEEPNESS + 3 * STEEPNESS * CUBIC * (x * x))
    else:
        gate = sigmoid(x)
        gate_slope = gate * (1.0 - gate)
        if kind == SIGMOID:
            return gate, gate_slope
    return x * gate, gate + x * gate_slope


@Kernel
def activate(thread: Thread, out: Matrix, x: Matrix, kind: int, mask: Mask) -> None:
    width = out.width
    for r in own_range(thread, out.rows):
        key, left, right = row_key(mask, r), part_of(x[r], 0, width), part_of(x[r], width, width)
        for c in range(0, width, LANES):
            value, _ = activation(kind, load(left, c))
            if x.width > width:
                value *= load(right, c)
            store(out[r], c, dropped(value, mask, key, c))


@Kernel
def activate_backward(thread: Thread, dx: Matrix, dy: Matrix, x: Matrix, kind: int, mask: Mask) -> None:
    width = dy.width
    for r in own_range(thread, dy.rows):
        key, left, right = row_key(mask, r), part_of(x[r], 0, width), part_of(x[r], width, width)
        for c in range(0, width, LANES):
            value, slope = activation(kind, load(left, c))
            gradient = dropped(load(dy[r], c), mask, key, c)
            if x.width > width:
                slope *= load(right, c)
                store(part_of(dx[r], width, width), c, gradient * value)
            store(part_of(dx[r], 0, width), c, gradient * slope)
