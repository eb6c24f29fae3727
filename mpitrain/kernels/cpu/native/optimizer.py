"""The gradient's norm and AdamW, on flat arrays."""

from mpitrain.kernels.cpu.native.arrays import Doubles, Row, load, store
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.simd import LANES, lane_numbers, lane_sum, splat, sqrt, where
from mpitrain.kernels.cpu.native.threads import Thread, split

RUN = 16 * LANES
"""Squares that are added in float32 before their sum moves to float64."""


@Kernel
def sum_squares(thread: Thread, sums: Doubles, x: Row) -> None:
    start, stop = split(x.size, thread.id, thread.pool_size, RUN)
    total = 0.0
    for run in range(start, stop, RUN):
        squares = splat(0.0)
        for c in range(run, run + RUN, LANES):
            value = load(x, c)
            squares += value * value
        total += lane_sum(squares)
    sums[thread.id] = total


@Kernel
def adamw(
    thread: Thread,
    master: Row,
    rounded: Row,
    first_moment: Row,
    second_moment: Row,
    gradient: Row,
    first_share: float,
    second_share: float,
    epsilon: float,
    gradient_scale: float,
    step_size: float,
    correction: float,
    decay: float,
    decay_from: int,
) -> None:
    """The shares are 1 - beta; `step_size` and `correction` hold the two bias corrections."""
    start, stop = split(master.size, thread.id, thread.pool_size, LANES)
    for c in range(start, stop, LANES):
        scaled = load(gradient, c) * gradient_scale
        first, second, weights = load(first_moment, c), load(second_moment, c), load(master, c)
        first += (scaled - first) * first_share
        second += (scaled * scaled - second) * second_share
        weights -= weights * where(lane_numbers() < min(max(decay_from - c, 0), LANES), 0.0, decay)
        weights -= step_size * first / (sqrt(second) * correction + epsilon)
        store(first_moment, c, first)
        store(second_moment, c, second)
        store(master, c, weights)
        store(rounded, c, weights)
