"""The loss over the vocabulary, and the best tokens. A negative label is no label."""

import math

import numpy as np

from mpitrain.kernels.cpu.native.arrays import Indices, Matrix, Row, Table, load, prefetch, store
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.maths import exp
from mpitrain.kernels.cpu.native.simd import LANES, any_lane, inline, lane_maximum, lane_sum, maximum, splat
from mpitrain.kernels.cpu.native.threads import Thread, own_range


@inline
def peak_and_sum(row: Row) -> tuple[float, float]:
    peaks, total = splat(-math.inf), splat(0.0)
    for c in range(0, row.size, 2 * LANES):
        peaks = maximum(maximum(load(row, c, -math.inf), load(row, c + LANES, -math.inf)), peaks)
        total += load(row, c) + load(row, c + LANES)
    return lane_maximum(peaks), lane_sum(total)


@inline
def set_losses(losses: Row, label: int, lse: float, chosen: float, mean: float, smoothing: float) -> None:
    """The smoothed loss and the plain one, from the label's logit and the mean of all."""
    losses[0] = losses[1] = 0.0
    if label >= 0:
        losses[0], losses[1] = lse - (1 - smoothing) * chosen - smoothing * mean, lse - chosen


@Kernel
def logit_statistics(thread: Thread, stats: Matrix, logits: Matrix, labels: Indices, first: int) -> None:
    for r in own_range(thread, logits.rows):
        row, spread = logits[r], splat(0.0)
        peak, total = peak_and_sum(row)
        for c in range(0, row.size, LANES):
            prefetch(logits[r + 1], c)
            spread += exp(load(row, c, -math.inf) - peak)
        stats[r][0], stats[r][1], stats[r][2], stats[r][3] = peak, lane_sum(spread), total, 0.0
        if labels.size and 0 <= labels[r] - first < row.size:
            stats[r][3] = row[labels[r] - first]


@Kernel
def loss(
    thread: Thread, losses: Matrix, lse: Row, stats: Matrix, labels: Indices, smoothing: float, vocab: int
) -> None:
    """A row of `stats` holds all rows' statistics for one part of the vocabulary."""
    for r in own_range(thread, lse.size):
        peak, spread, total, chosen = -math.inf, 0.0, 0.0, 0.0
        for part in range(stats.rows):
            peak = max(peak, stats[part][4 * r])
        for part in range(stats.rows):
            spread += stats[part][4 * r + 1] * math.exp(stats[part][4 * r] - peak)
            total += stats[part][4 * r + 2]
            chosen += stats[part][4 * r + 3]
        lse[r] = joined = peak + math.log(spread)
        set_losses(losses[r], labels[r], joined, chosen, total / vocab, smoothing)


@inline
def row_coefficients(coefficients: Matrix, r: int, label: int, scale: float) -> tuple[float, float, float]:
    own = coefficients[min(r, coefficients.rows - 1)]
    weight = np.float32(0) if label < 0 else scale
    return weight * own[0], weight * own[1], weight * own[2]


@Kernel
def loss_backward(
    thread: Thread, logits: Matrix, lse: Row, labels: Indices, first: int, coefficients: Matrix, scale: float
) -> None:
    for r in own_range(thread, logits.rows):
        row, joined = logits[r], lse[r]
        of_softmax, of_label, floor = row_coefficients(coefficients, r, labels[r], scale)
        for c in range(0, row.size, LANES):
            prefetch(row, c + 512)
            store(row, c, exp(load(row, c) - joined) * of_softmax + floor)
        if 0 <= labels[r] - first < row.size:
            row[labels[r] - first] += of_label


@Kernel
def cross_entropy(
    thread: Thread,
    losses: Matrix,
    lse: Row,
    logits: Matrix,
    labels: Indices,
    smoothing: float,
    coefficients: Matrix,
    scale: float,
) -> None:
    """The three kernels above in one visit to each row, and with one exponential for each logit."""
    for r in own_range(thread, logits.rows):
        row, label, spread = logits[r], labels[r], splat(0.0)
        peak, total = peak_and_sum(row)
        chosen = row[max(label, 0)]
        for c in range(0, row.size, LANES):
            prefetch(logits[r + 1], c)
            share = exp(load(row, c, -math.inf) - peak)
            store(row, c, share)
            spread += share
        lse[r] = joined = peak + math.log(np.float64(lane_sum(spread)))
        set_losses(losses[r], label, joined, chosen, total / row.size, smoothing)
        of_softmax, of_label, floor = row_coefficients(coefficients, r, label, scale)
        factor = of_softmax / lane_sum(spread)
        for c in range(0, row.size, LANES):
            store(row, c, load(row, c) * factor + floor)
        row[max(label, 0)] += of_label


@Kernel
def divergence(
    thread: Thread, sums: Row, teacher: Matrix, student: Matrix, teacher_lse: Row, student_lse: Row, scale: float
) -> None:
    for r in own_range(thread, student.rows):
        theirs, own, total = teacher[r], student[r], splat(0.0)
        for c in range(0, own.size, LANES):
            log_p, log_q = load(theirs, c, -1e30) - teacher_lse[r], load(own, c) - student_lse[r]
            p = exp(log_p)
            total += p * (log_p - log_q)
            store(theirs, c, (exp(log_q) - p) * scale)
        sums[r] = lane_sum(total)


@inline
def insert(values: Row, columns: Indices, place: int, value: float, column: int) -> None:
    """Into the sorted values before `place`, after its equals."""
    while place > 0 and value > values[place - 1]:
        values[place], columns[place] = values[place - 1], columns[place - 1]
        place -= 1
    values[place], columns[place] = value, column


@Kernel
def top(thread: Thread, values: Matrix, columns: Table, logits: Matrix) -> None:
    last = values.width - 1
    for r in own_range(thread, logits.rows):
        row, best = logits[r], values[r]
        for c in range(last + 1):
            insert(best, columns[r], c, row[c], c)
        for start in range(last + 1, row.size, LANES):
            if any_lane(load(row, start, -math.inf) > best[last]):
                for c in range(start, min(start + LANES, row.size)):
                    if row[c] > best[last]:
                        insert(best, columns[r], last, row[c], c)
