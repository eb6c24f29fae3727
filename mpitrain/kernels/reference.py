"""Every kernel in plain float64 NumPy: the specification that the fast back ends are tested against."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erf, expit, logsumexp, softmax

from mpitrain.kernels import random
from mpitrain.kernels.interface import (
    CHUNK,
    NO_LABEL,
    Adam,
    AdamRange,
    Array,
    Attention,
    DeltaRule,
    Dropout,
    Kernels,
    Segments,
    Spans,
)


def wide(x: Array) -> np.ndarray:
    return np.asarray(x, np.float64)


def mask(dropout: Dropout, rows: slice, columns: np.ndarray) -> np.ndarray:
    key = int(dropout.key[0])
    return random.kept(dropout.rate, key, dropout.site, dropout.token_indices[rows], columns) / (1 - dropout.rate)


def dropped(x: np.ndarray, dropout: Dropout | None) -> np.ndarray:
    return x if dropout is None else x * mask(dropout, slice(None), dropout.first_column + np.arange(x.shape[1]))


def activation(kind: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the slope. Each function but the first is x times a gate."""
    if kind == "sigmoid":
        return expit(x), expit(x) * expit(-x)
    if kind == "relu":
        gate, gate_slope = (x > 0) * 1.0, np.zeros_like(x)
    elif kind == "gelu":
        gate, gate_slope = (1 + erf(x / np.sqrt(2))) / 2, np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    elif kind == "gelu_tanh":
        steepness = 2 * np.sqrt(2 / np.pi)
        gate = expit(steepness * (x + 0.044715 * x**3))
        gate_slope = gate * (1 - gate) * steepness * (1 + 3 * 0.044715 * x * x)
    else:
        gate = expit(x)
        gate_slope = gate * (1 - gate)
    return x * gate, gate + x * gate_slope


def held(ids: Array, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose id lies in a part of the vocabulary, and those ids within the part."""
    rows = np.flatnonzero((ids >= first) & (ids < first + count))
    return rows, ids[rows] - first


class Scores(NamedTuple):
    """One segment's scores for all heads, as [heads, queries, keys]."""

    query_rows: slice
    key_rows: np.ndarray
    values: np.ndarray
    mask: Any
    buckets: Any


def by_head(x: Array, attention: Attention, heads: int) -> np.ndarray:
    """[heads, rows, head width], with shared key heads repeated."""
    own = x.shape[1] // attention.head_width
    return wide(x).reshape(len(x), own, attention.head_width).transpose(1, 0, 2).repeat(heads // own, axis=0)


def by_row(x: np.ndarray, width: int) -> np.ndarray:
    """The adjoint of `by_head`."""
    _, rows, head_width = x.shape
    return x.reshape(width // head_width, -1, rows, head_width).sum(1).transpose(1, 0, 2).reshape(rows, width)


def segment_scores(q: Array, k: Array, segments: Segments, attention: Attention) -> Iterator[Scores]:
    heads, dropout = q.shape[1] // attention.head_width, attention.dropout
    for first_query, queries, first_key, keys in segments.table:
        if queries == 0 or keys == 0:
            continue
        rows, key_rows = slice(first_query, first_query + queries), first_key + np.arange(keys)
        if segments.key_rows is not None:
            key_rows = segments.key_rows[key_rows]
        values = by_head(q[rows], attention, heads) @ by_head(k[key_rows], attention, heads).mT * attention.scale
        distance = np.arange(keys) - segments.positions[rows, None]
        buckets, kept = None, np.ones(1)
        if attention.bias is not None and attention.buckets is not None:
            reach = len(attention.buckets) // 2
            buckets = attention.buckets[distance.clip(-reach, reach) + reach]
            values += wide(attention.bias).T[:, buckets]
        if attention.causal:
            values[:, distance > 0] = -np.inf
        if attention.window:
            values[:, distance <= -attention.window] = -np.inf
        if dropout is not None:
            starts = (dropout.first_column + np.arange(heads)) << random.POSITION_BITS
            kept = np.stack([mask(dropout, rows, start + np.arange(keys)) for start in starts])
        yield Scores(rows, key_rows, values, kept, buckets)


def rows_of(spans: Spans) -> Iterator[np.ndarray]:
    """Each sequence's, in order."""
    for first, count in spans.table:
        yield first + np.arange(count) if spans.rows is None else spans.rows[first : first + count]


class DeltaStep(NamedTuple):
    """One token's values for all heads. A vector is a column, and a number a matrix of one element."""

    q: np.ndarray
    k: np.ndarray
    strength: np.ndarray
    decay: np.ndarray
    decayed: np.ndarray
    error: np.ndarray
    state: np.ndarray


def delta_steps(rule: DeltaRule, rows: np.ndarray, state: Array | None = None) -> Iterator[DeltaStep]:
    shape = rule.heads, rule.key_width, rule.value_width
    state = np.zeros(shape) if state is None else wide(state).reshape(shape)
    group = rule.heads // rule.key_heads
    for row in rows:
        q, k = (wide(x[row]).reshape(rule.key_heads, -1, 1).repeat(group, axis=0) for x in (rule.q, rule.k))
        strength, log_decay = wide(rule.gates[row]).reshape(2, -1, 1, 1)
        decayed = np.exp(log_decay) * state
        error = wide(rule.v[row]).reshape(rule.heads, -1, 1) - decayed.mT @ k
        state = decayed + strength * k * error.mT
        yield DeltaStep(q, k, strength, np.exp(log_decay), decayed, error, state)


class ReferenceKernels(Kernels):
    """With a narrower `dtype`, results are rounded to it: mixed precision, emulated without a GPU."""

    def __init__(self, dtype: Any = np.float64) -> None:
        self.dtype = np.dtype(dtype)
        self.sum_dtype = np.dtype(np.float64 if self.dtype == np.float64 else np.float32)
        self.description = f"NumPy reference kernels (slow), {self.dtype.name}"

    def matmul(self, out: Array, a: Array, b: Array, bias: Array | None = None, add: bool = False) -> None:
        out[...] = wide(a) @ wide(b) + wide(out if add else 0 if bias is None else bias)

    def sum_rows(self, dbias: Array, dy: Array) -> None:
        dbias += wide(dy).sum(0)

    def norm(
        self, out: Array, stats: Array, x: Array, weight: Array, bias: Array | None, epsilon: float, center: bool
    ) -> None:
        mean = wide(x).mean(1, keepdims=True) * center
        inverse = (((wide(x) - mean) ** 2).mean(1, keepdims=True) + epsilon) ** -0.5
        stats[...] = np.hstack([mean, inverse])
        out[...] = (wide(x) - mean) * inverse * wide(weight) + wide(0 if bias is None else bias)

    def norm_backward(
        self,
        dx: Array,
        dweight: Array | None,
        dbias: Array | None,
        dy: Array,
        x: Array,
        stats: Array,
        weight: Array,
        center: bool,
        add: bool,
    ) -> None:
        mean, inverse = stats[:, :1], stats[:, 1:]
        normed, dnormed = (wide(x) - mean) * inverse, wide(dy) * wide(weight)
        if dweight is not None:
            dweight += (wide(dy) * normed).sum(0)
        if dbias is not None:
            self.sum_rows(dbias, dy)
        along = normed * (dnormed * normed).mean(1, keepdims=True) + dnormed.mean(1, keepdims=True) * center
        dx[...] = (dnormed - along) * inverse + wide(dx if add else 0)

    def residual(self, out: Array, x: Array | None, branch: Array, bias: Array | None, dropout: Dropout | None) -> None:
        out[...] = wide(0 if x is None else x) + dropped(wide(branch) + wide(0 if bias is None else bias), dropout)

    def residual_backward(self, dbranch: Array, dbias: Array | None, dy: Array, dropout: Dropout | None) -> None:
        dbranch[...] = dropped(wide(dy), dropout)
        if dbias is not None:
            self.sum_rows(dbias, dbranch)

    def activate(self, out: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        width = out.shape[1]
        value, _ = activation(kind, wide(x[:, :width]))
        out[...] = dropped(value * wide(x[:, width:] if x.shape[1] > width else 1), dropout)

    def activate_backward(self, dx: Array, dy: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        width = dy.shape[1]
        value, slope = activation(kind, wide(x[:, :width]))
        dy = dropped(wide(dy), dropout)
        dx[...] = np.hstack([dy * slope * wide(x[:, width:]), dy * value]) if x.shape[1] > width else dy * slope

    def embed(self, out: Array, table: Array, ids: Array, first: int, scale: float) -> None:
        rows, local = held(ids, first, len(table))
        out[rows] = wide(out[rows]) + scale * wide(table[local])

    def embed_backward(self, dtable: Array, dy: Array, ids: Array, first: int, scale: float) -> None:
        rows, local = held(ids, first, len(dtable))
        np.add.at(dtable, local, scale * wide(dy[rows]))

    def head_norm(self, out: Array, inverse_rms: Array, x: Array, weight: Array, epsilon: float) -> None:
        heads = wide(x).reshape(*inverse_rms.shape, len(weight))
        inverse = ((heads**2).mean(2, keepdims=True) + epsilon) ** -0.5
        inverse_rms[...] = inverse[:, :, 0]
        out[...] = (heads * inverse * wide(weight)).reshape(x.shape)

    def head_norm_backward(
        self, dx: Array, dweight: Array | None, dy: Array, x: Array, inverse_rms: Array, weight: Array
    ) -> None:
        inverse = wide(inverse_rms)[:, :, None]
        normed = wide(x).reshape(*inverse_rms.shape, len(weight)) * inverse
        dheads = wide(dy).reshape(normed.shape)
        if dweight is not None:
            dweight += (dheads * normed).sum((0, 1))
        dnormed = dheads * wide(weight)
        along = normed * (dnormed * normed).mean(2, keepdims=True)
        dx[...] = ((dnormed - along) * inverse).reshape(dx.shape)

    def rotate(self, x: Array, positions: Array, table: Array, inverse: bool, head_width: int) -> None:
        sine, cosine = np.split(wide(table[positions])[:, None], 2, axis=2)
        sine = -sine if inverse else sine
        heads = wide(x).reshape(len(x), x.shape[1] // head_width, head_width)
        left, right, rest = np.split(heads, [table.shape[1] // 2, table.shape[1]], axis=2)
        x[...] = np.dstack([left * cosine - right * sine, right * cosine + left * sine, rest]).reshape(x.shape)

    def attend(
        self, out: Array, lse: Array, q: Array, k: Array, v: Array, segments: Segments, attention: Attention
    ) -> None:
        out[...] = lse[...] = 0
        for rows, key_rows, scores, kept, _ in segment_scores(q, k, segments, attention):
            total = np.logaddexp.reduce(scores, axis=2, keepdims=True)
            weights = np.exp(scores - total) * kept
            out[rows] = by_row(weights @ by_head(v[key_rows], attention, len(scores)), q.shape[1])
            lse[rows] = total[:, :, 0].T

    def attend_backward(
        self,
        dq: Array,
        dk: Array,
        dv: Array,
        dbias: Array | None,
        dout: Array,
        out: Array,
        lse: Array,
        q: Array,
        k: Array,
        v: Array,
        segments: Segments,
        attention: Attention,
    ) -> None:
        dq[...] = dk[...] = dv[...] = 0
        for rows, key_rows, scores, kept, buckets in segment_scores(q, k, segments, attention):
            queries, keys, values, dmixed = (
                by_head(x, attention, len(scores)) for x in (q[rows], k[key_rows], v[key_rows], dout[rows])
            )
            weights = np.exp(scores - lse[rows].T[:, :, None])
            dweights = dmixed @ values.mT * kept
            dscores = weights * (dweights - (dweights * weights).sum(2, keepdims=True))
            dq[rows] = by_row(dscores @ keys * attention.scale, q.shape[1])
            dk[key_rows] = by_row(dscores.mT @ queries * attention.scale, k.shape[1])
            dv[key_rows] = by_row((weights * kept).mT @ dmixed, v.shape[1])
            if dbias is not None:
                np.add.at(dbias, buckets, dscores.transpose(1, 2, 0))

    def gate(self, gates: Array, logits: Array, chosen: Array, sum_to_one: bool) -> None:
        own = np.take_along_axis(wide(logits), chosen, axis=1)
        gates[...] = np.exp(own - np.logaddexp.reduce(own if sum_to_one else wide(logits), axis=1, keepdims=True))

    def gate_backward(
        self,
        dlogits: Array,
        dgates: Array,
        gates: Array,
        logits: Array,
        chosen: Array,
        sum_to_one: bool,
        pressure: Array | None,
    ) -> None:
        def through_softmax(values: np.ndarray, gradient: np.ndarray) -> np.ndarray:
            return values * (gradient - (values * gradient).sum(1, keepdims=True))

        probabilities = softmax(wide(logits), axis=1)
        gated, dgated = np.zeros((2, *logits.shape))
        np.put_along_axis(gated, chosen, gates, axis=1)
        np.put_along_axis(dgated, chosen, dgates, axis=1)
        balancing = 0 if pressure is None else through_softmax(probabilities, wide(pressure))
        dlogits[...] = through_softmax(gated if sum_to_one else probabilities, dgated) + balancing

    def mix_rows(self, out: Array, x: Array, places: Array, gates: Array | None) -> None:
        out[...] = (wide(x[places]) * (1 if gates is None else wide(gates)[:, :, None])).sum(1)

    def mix_rows_backward(self, dx: Array, dgates: Array, dout: Array, x: Array, places: Array, gates: Array) -> None:
        dgates[...] = (wide(x[places]) * wide(dout)[:, None]).sum(2)
        dx[places] = wide(gates)[:, :, None] * wide(dout)[:, None]

    def convolve(self, out: Array, x: Array, weight: Array, spans: Spans, history: Array | None) -> None:
        width, taps = weight.shape
        for sequence, rows in enumerate(rows_of(spans)):
            before = np.zeros((taps - 1) * width) if history is None or sequence >= len(history) else history[sequence]
            inputs = np.vstack([before.reshape(taps - 1, width), wide(x[rows])])
            out[rows] = sum(wide(weight[:, tap]) * inputs[tap : tap + len(rows)] for tap in range(taps))
            before[...] = inputs[len(rows) :].ravel()

    def convolve_backward(
        self, dx: Array, dweight: Array | None, dy: Array, x: Array, weight: Array, spans: Spans
    ) -> None:
        taps = weight.shape[1]
        for rows in rows_of(spans):
            padded = np.pad(wide(dy[rows]), ((0, taps - 1), (0, 0)))
            by_tap = np.dstack([padded[lag : lag + len(rows)] for lag in reversed(range(taps))])
            dx[rows] = (by_tap * wide(weight)).sum(2)
            if dweight is not None:
                dweight += (by_tap * wide(x[rows])[:, :, None]).sum(0)

    def delta_gates(self, gates: Array, x: Array, log_rate: Array, step_bias: Array) -> None:
        left, right = np.hsplit(wide(x), 2)
        gates[...] = np.hstack([expit(left), -np.exp(wide(log_rate)) * np.logaddexp(0, right + wide(step_bias))])

    def delta_gates_backward(
        self,
        dx: Array,
        dlog_rate: Array | None,
        dstep_bias: Array | None,
        dgates: Array,
        x: Array,
        log_rate: Array,
        step_bias: Array,
    ) -> None:
        (left, right), (dstrength, dlog_decay) = np.hsplit(wide(x), 2), np.hsplit(wide(dgates), 2)
        step, slope = right + wide(step_bias), -np.exp(wide(log_rate)) * dlog_decay
        dx[...] = np.hstack([dstrength * expit(left) * expit(-left), slope * expit(step)])
        if dlog_rate is not None:
            dlog_rate += (slope * np.logaddexp(0, step)).sum(0)
        if dstep_bias is not None:
            dstep_bias += (slope * expit(step)).sum(0)

    def delta_rule(self, out: Array, checkpoints: Array | None, rule: DeltaRule, states: Array | None) -> None:
        for sequence, rows in enumerate(rows_of(rule.spans)):
            kept = states[sequence] if states is not None and sequence < len(states) else None
            for done, step in enumerate(delta_steps(rule, rows, kept), 1):
                out[rows[done - 1]] = (step.state.mT @ step.q).ravel()
                if checkpoints is not None and done % CHUNK == 0 and done < len(rows):
                    checkpoints[(rule.spans.table[sequence, 0] + done) // CHUNK - 1] = step.state.ravel()
                if kept is not None:
                    kept[...] = step.state.ravel()

    def delta_rule_backward(
        self, dq: Array, dk: Array, dv: Array, dgates: Array, dout: Array, checkpoints: Array, rule: DeltaRule
    ) -> None:
        def by_key_head(x: np.ndarray) -> np.ndarray:
            return x.reshape(rule.key_heads, -1, rule.key_width).sum(1).ravel()

        for rows in rows_of(rule.spans):
            dstate = np.zeros((rule.heads, rule.key_width, rule.value_width))
            for row, step in reversed(list(zip(rows, delta_steps(rule, rows), strict=True))):
                dread = wide(dout[row]).reshape(rule.heads, -1, 1)
                dstate += step.q * dread.mT
                dupdate = dstate.mT @ step.k
                derror = step.strength * dupdate
                dq[row] = by_key_head(step.state @ dread)
                dk[row] = by_key_head(step.strength * dstate @ step.error - step.decayed @ derror)
                dv[row] = derror.ravel()
                dstate -= step.k * derror.mT
                dgates[row] = np.hstack([(dupdate * step.error).sum((1, 2)), (dstate * step.decayed).sum((1, 2))])
                dstate *= step.decay

    def logit_statistics(self, stats: Array, logits: Array, labels: Array | None, first: int) -> None:
        logits = wide(logits)
        largest = logits.max(1)
        spread = np.exp(logits - largest[:, None]).sum(1)
        stats[...] = np.stack([largest, spread, logits.sum(1), np.zeros(len(logits))], axis=1)
        if labels is not None:
            rows, local = held(labels, first, logits.shape[1])
            stats[rows, 3] = logits[rows, local]

    def loss(self, losses: Array, lse: Array, stats: Array, labels: Array, smoothing: float, vocab: int) -> None:
        largest, spread, total, chosen = wide(stats).transpose(2, 0, 1)
        lse[...] = joined = logsumexp(largest + np.log(spread), axis=0)
        plain = joined - chosen.sum(0)
        smoothed = (1 - smoothing) * plain + smoothing * (joined - total.sum(0) / vocab)
        losses[...] = np.stack([smoothed, plain], axis=1) * (labels != NO_LABEL)[:, None]

    def loss_backward(
        self, logits: Array, lse: Array, labels: Array, first: int, coefficients: Array, scale: Array
    ) -> None:
        a, b, c = wide(coefficients).T[:, :, None]
        one_hot = labels[:, None] == first + np.arange(logits.shape[1])
        gradient = a * np.exp(wide(logits) - lse[:, None]) + b * one_hot + c
        logits[...] = gradient * (labels != NO_LABEL)[:, None] * scale[0]

    def divergence(
        self,
        sums: Array,
        teacher: Array,
        student: Array,
        teacher_lse: Array,
        student_lse: Array,
        weight: float,
        scale: Array,
    ) -> None:
        log_p, log_q = wide(teacher) - teacher_lse[:, None], wide(student) - student_lse[:, None]
        sums[...] = (np.exp(log_p) * (log_p - log_q)).sum(axis=1)
        teacher[...] = weight * wide(scale) * (np.exp(log_q) - np.exp(log_p))

    def top(self, values: Array, columns: Array, logits: Array) -> None:
        columns[...] = np.argsort(-wide(logits), axis=1, kind="stable")[:, : columns.shape[1]]
        values[...] = np.take_along_axis(logits, columns, axis=1)

    def sum_squares(self, total: Array, x: Array) -> None:
        total += wide(x) @ wide(x)

    def adamw(self, each: AdamRange, adam: Adam) -> None:
        master, rounded, first_moment, second_moment, gradient, decay_from, lr_scale, decay_scale = each
        lr = adam.lr * lr_scale
        gradient = wide(gradient) * adam.gradient_scale
        first_moment[...] = adam.beta1 * wide(first_moment) + (1 - adam.beta1) * gradient
        second_moment[...] = adam.beta2 * wide(second_moment) + (1 - adam.beta2) * gradient**2
        deviation = np.sqrt(wide(second_moment) / (1 - adam.beta2**adam.step)) + adam.epsilon
        master[decay_from:] *= 1 - lr * adam.weight_decay * decay_scale
        master -= lr * wide(first_moment) / (1 - adam.beta1**adam.step) / deviation
        if rounded is not None:
            rounded[...] = master
