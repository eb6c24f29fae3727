"""Calls of every kernel on random arrays, which any back end must answer as the reference does.

A GPU's start runs a few of them (`cuda/check.py`), and the contract suite runs them at many sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpitrain.kernels.drawing import Drawing
from mpitrain.kernels.fixed_point import BLOCK, LIMIT
from mpitrain.kernels.interface import (
    CHUNK,
    NO_LABEL,
    Adam,
    AdamRange,
    Array,
    Attention,
    DeltaRule,
    Draws,
    Dropout,
    Kernels,
    Segments,
    Spans,
)

TOLERANCE = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}
"""As a share of an array's largest value."""


class RandomArrays:
    """Makes the same arrays on any back end, and remembers them. With a `margin`, one is a range of columns."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.random = np.random.default_rng(0)
        self.made: list[tuple[Array, np.ndarray]] = []
        """Each array, and where it may hold NaN."""

    def empty(self, count: int, dtype: np.dtype) -> Array:
        return self.kernels.empty(count, dtype)

    def array(self, values: Any, dtype: Any = None, margin: int = 0, is_output: bool = False) -> Array:
        values = np.pad(values, ((0, 0), (margin, margin))) if margin else np.asarray(values)
        whole = self.empty(values.size, np.dtype(dtype or self.kernels.dtype)).reshape(values.shape)
        self.kernels.upload(whole, values)
        self.made.append((whole, np.isnan(values) & (not is_output)))
        return whole[:, margin:-margin] if margin else whole

    def values(self, *shape: int, scale: float = 1.0, mean: float = 0.0, margin: int = 0) -> Array:
        return self.array(self.random.normal(mean, scale, shape), margin=margin)

    def sums(self, *shape: int) -> Array:
        return self.array(self.random.normal(size=shape), self.kernels.sum_dtype)

    def blank(self, *shape: int, margin: int = 0) -> Array:
        """An output: whatever is left unwritten, or is read before it is written, shows as NaN."""
        return self.array(np.full(shape, np.nan), margin=margin, is_output=True)

    def blank_sums(self, *shape: int) -> Array:
        return self.array(np.full(shape, np.nan), self.kernels.sum_dtype, is_output=True)

    def indices(self, values: Any) -> Array:
        return self.array(values, np.int32)

    def dropout(self, rate: float, rows: int, first_column: int = 0) -> Dropout | None:
        if not rate:
            return None
        key = self.array(np.array([0xF123456789ABCDEF], np.uint64), np.uint64)
        return Dropout(rate, key, 37, self.indices(self.random.permutation(rows) + 70_000), first_column)

    def difference(self, reference: RandomArrays) -> str | None:
        """Describes the first array that is not the reference's. NaN equals nothing but an input's own NaN."""
        for number, ((mine, may_be_nan), (theirs, _)) in enumerate(zip(self.made, reference.made, strict=True)):
            found = self.kernels.download(mine).astype(np.float64)
            expected = reference.kernels.download(theirs).astype(np.float64)
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
            allowed = 0 if theirs.dtype.kind in "iu" else TOLERANCE[self.kernels.dtype.name] * largest
            close = np.isclose(found, expected, rtol=0, atol=allowed) | (may_be_nan & np.isnan(found))
            if not close.all():
                return f"array {number} has {found[~close][0]:.6g} where the reference has {expected[~close][0]:.6g}"
        return None


def matmul(kernels: Kernels, make: RandomArrays, m: int, n: int, k: int, flip_a: bool, flip_b: bool) -> None:
    for margin in 0, 8:
        a = make.values(k, m, margin=margin).T if flip_a else make.values(m, k, margin=margin)
        b = make.values(n, k, margin=margin).T if flip_b else make.values(k, n, margin=margin)
        kernels.matmul(make.blank(m, n, margin=margin), a, b)
        kernels.matmul(make.blank(m, n), a, b, bias=make.values(n))
        kernels.matmul(make.values(m, n, margin=margin), a, b, add=True)
        kernels.matmul(make.sums(m, n), a, b, add=True)


def replay(kernels: Kernels, make: RandomArrays, rows: int, width: int) -> None:
    x = make.values(rows, width)
    y = make.blank(rows, width)
    weight = make.values(width, width)
    dbias = make.sums(width)

    def work() -> None:
        kernels.matmul(y, x, weight.T)
        kernels.between_graphs(lambda: kernels.scale(y, 0.5))
        kernels.sum_rows(dbias, y)

    for _ in range(3):  # It is run, recorded, and replayed.
        kernels.upload(x, make.random.normal(size=x.shape))
        kernels.replay(make, work)


def sums_and_copies(kernels: Kernels, make: RandomArrays, rows: int, width: int) -> None:
    kernels.sum_rows(make.sums(width), make.values(rows, width))
    kernels.add(make.values(rows, width), make.values(rows, width))
    kernels.scale(make.values(rows, width), 0.3)
    kernels.scale(make.sums(rows, width), 0.3)
    kernels.copy(make.blank(rows, width), make.sums(rows, width))
    kernels.copy(make.blank(rows, width), None)
    kernels.copy(make.blank(rows, width, margin=8), None)
    places = make.indices(make.random.permutation(rows + 3)[:rows])
    kernels.place_rows(make.values(rows + 3, width), make.values(rows, width, margin=8), places)


def norm(kernels: Kernels, make: RandomArrays, rows: int, width: int, center: bool, biased: bool) -> None:
    x, dy = make.values(rows, width, mean=2), make.values(rows, width)
    weight, dweight = make.values(width), make.sums(width)
    bias, dbias = (make.values(width), make.sums(width)) if biased else (None, None)
    stats = make.blank_sums(rows, 2)
    kernels.norm(make.blank(rows, width), stats, x, weight, bias, 1e-2, center)
    for dx, add in (make.values(rows, width), True), (make.blank(rows, width), False), (dy, False):
        kernels.norm_backward(dx, dweight, dbias, dy, x, stats, weight, center, add)
    kernels.norm_backward(make.blank(rows, width), None, dbias, dy, x, stats, weight, center, False)


def head_norm(kernels: Kernels, make: RandomArrays, rows: int, heads: int, head_width: int) -> None:
    x, dy = (make.values(rows, heads * head_width, margin=head_width) for _ in range(2))
    weight = make.values(head_width)
    inverse_rms = make.blank_sums(rows, heads)
    kernels.head_norm(make.blank(*x.shape, margin=head_width), inverse_rms, x, weight, 1e-2)
    kernels.head_norm_backward(make.blank(*x.shape, margin=head_width), None, dy, x, inverse_rms, weight)
    kernels.head_norm_backward(dy, make.sums(head_width), dy, x, inverse_rms, weight)
    kernels.head_norm(x, inverse_rms, x, weight, 1e-2)


def residual(kernels: Kernels, make: RandomArrays, rows: int, width: int, rate: float, biased: bool) -> None:
    dropout = make.dropout(rate, rows, 5)
    bias = make.values(width) if biased else None
    x, branch, dy = (make.values(rows, width) for _ in range(3))
    kernels.residual(make.blank(rows, width), None, branch, bias, dropout)
    kernels.residual(branch, x, branch, bias, dropout)
    for dbranch in make.blank(rows, width), dy:
        kernels.residual_backward(dbranch, make.sums(width) if biased else None, dy, dropout)


def activate(kernels: Kernels, make: RandomArrays, rows: int, width: int, kind: str, gated: bool, rate: float) -> None:
    dropout = make.dropout(rate, rows, 3)
    for scale in 2, 60:
        x = make.values(rows, 2 * width if gated else width, scale=scale)
        dy = make.values(rows, width)
        kernels.activate(x if kind == "relu" and not gated else make.blank(rows, width), x, kind, dropout)
        kernels.activate_backward(make.blank(*x.shape), dy, x, kind, dropout)
        kernels.activate_backward(make.blank(*x.shape) if gated else dy, dy, x, kind, dropout)
        kernels.bias_activate_backward(
            make.blank(*x.shape) if gated else dy, make.sums(x.shape[1]), dy, x, kind, dropout
        )


def embed(kernels: Kernels, make: RandomArrays, rows: int, width: int) -> None:
    ids = make.indices(make.random.integers(-1, 30, rows))
    for first in 0, 10:
        kernels.embed(make.values(rows, width), make.values(12, width), ids, first, 1.5)
        kernels.embed_backward(make.sums(12, width), make.values(rows, width), ids, first, 1.5)


def rotate(kernels: Kernels, make: RandomArrays, rows: int, heads: int, head_width: int, inverse: bool) -> None:
    x = make.values(rows, heads * head_width, margin=head_width)
    positions = make.indices(make.random.integers(0, 50, rows))
    for turned in head_width, max(head_width // 8 * 2, 2):
        kernels.rotate(x, positions, make.sums(50, turned), inverse, head_width)


class AttentionCase(NamedTuple):
    sizes: Sequence[tuple[int, int]]
    """Each segment's queries and keys."""
    heads: int = 4
    key_heads: int = 4
    head_width: int = 32
    causal: bool = False
    scattered: bool = False
    """The queries are a sample of the keys' positions, as under context parallelism."""
    shuffled: bool = False
    """The keys are found through `key_rows`."""
    spread: float = 1.0
    window: int = 0


def attention(kernels: Kernels, make: RandomArrays, case: AttentionCase, extra: str) -> None:
    """`extra` is plain, dropout or bias."""
    queries, keys = np.array(case.sizes, int).reshape(-1, 2).T
    rows, key_rows = int(queries.sum()), int(keys.sum())
    positions = [
        np.sort(make.random.choice(k, q, replace=False)) if case.scattered else np.arange(q) + max(k - q, 0)
        for q, k in case.sizes
    ]
    segments = Segments(
        table=make.indices(np.stack([queries.cumsum() - queries, queries, keys.cumsum() - keys, keys], axis=1)),
        positions=make.indices(np.concatenate([[], *positions])),
        most_queries=int(queries.max(initial=0)),
        most_keys=int(keys.max(initial=0)),
        key_rows=make.indices(make.random.permutation(key_rows)) if case.shuffled else None,
    )
    bias, dbias = (make.values(6, case.heads), make.sums(6, case.heads)) if extra == "bias" else (None, None)
    buckets = make.indices(make.random.integers(0, 6, 21)) if extra == "bias" else None
    dropout = make.dropout(0.25 * (extra == "dropout"), rows, 2)
    settings = Attention(case.head_width, case.head_width**-0.5, case.causal, dropout, bias, buckets, case.window)
    q = make.values(rows, case.heads * case.head_width, scale=case.spread, margin=8)
    k, v = (make.values(key_rows, case.key_heads * case.head_width, margin=8) for _ in range(2))
    out, lse = make.blank(*q.shape), make.blank_sums(rows, case.heads)
    kernels.attend(out, lse, q, k, v, segments, settings)
    dq, dk, dv = (make.blank(*x.shape, margin=8) for x in (q, k, v))
    kernels.attend_backward(dq, dk, dv, dbias, make.values(*q.shape), out, lse, q, k, v, segments, settings)


def routing(kernels: Kernels, make: RandomArrays, rows: int, width: int, experts: int, k: int) -> None:
    logits = make.values(rows, experts, scale=3)
    chosen = make.indices(make.random.random((rows, experts)).argsort(axis=1)[:, :k])
    gates = make.blank_sums(rows, k)
    for sum_to_one, pressure in (True, make.sums(experts)), (False, None), (False, make.sums(experts)):
        kernels.gate(gates, logits, chosen, sum_to_one)
        dgates = make.sums(rows, k)
        kernels.gate_backward(make.blank(rows, experts), dgates, gates, logits, chosen, sum_to_one, pressure)
    x, dout = make.values(rows * k, width), make.values(rows, width)
    places = make.indices(make.random.permutation(rows * k).reshape(rows, k))
    for weights in gates, None:
        kernels.mix_rows(make.blank(rows, width), x, places, weights)
    kernels.mix_rows_backward(make.blank(*x.shape), make.blank_sums(rows, k), dout, x, places, gates)


def grouped_matmul(kernels: Kernels, make: RandomArrays, sizes: Sequence[int], outputs: int, inputs: int) -> None:
    x, dy = make.values(sum(sizes), inputs), make.values(sum(sizes), outputs)
    weights = make.values(len(sizes) * outputs, inputs)
    kernels.grouped_matmul(make.blank(*dy.shape), x, weights, sizes, transposed=True)
    kernels.grouped_matmul(make.values(*x.shape), dy, weights, sizes, transposed=False, add=True)
    kernels.grouped_weight_gradient(make.sums(*weights.shape), dy, x, sizes)


def spans_of(make: RandomArrays, lengths: Sequence[int], shuffled: bool) -> Spans:
    counts = np.array(lengths, int)
    table = make.array(np.stack([counts.cumsum() - counts, counts], axis=1), np.int32, margin=1)
    return Spans(table, make.indices(make.random.permutation(sum(lengths))) if shuffled else None)


def states_of(make: RandomArrays, lengths: Sequence[int], width: int) -> Array:
    """The last sequence stands for filler, and has none."""
    return make.array(make.random.normal(size=(len(lengths[:-1]), width)), make.kernels.sum_dtype, margin=3)


def convolve(
    kernels: Kernels, make: RandomArrays, lengths: Sequence[int], width: int, taps: int, shuffled: bool
) -> None:
    spans, weight = spans_of(make, lengths, shuffled), make.values(width, taps)
    x, dy = (make.values(sum(lengths), width, margin=3) for _ in range(2))
    for history in None, states_of(make, lengths, (taps - 1) * width):
        kernels.convolve(make.blank(*x.shape, margin=3), x, weight, spans, history)
    for dweight in None, make.sums(width, taps):
        kernels.convolve_backward(make.blank(*x.shape, margin=3), dweight, dy, x, weight, spans)


def delta_gates(kernels: Kernels, make: RandomArrays, rows: int, heads: int) -> None:
    log_rate, step_bias = make.values(heads), make.values(heads)
    for scale, drate, dbias in (2, make.sums(heads), make.sums(heads)), (60, None, None):
        x = make.values(rows, 2 * heads, scale=scale, margin=3)
        kernels.delta_gates(make.blank_sums(*x.shape), x, log_rate, step_bias)
        dx, dgates = make.blank(*x.shape, margin=3), make.sums(*x.shape)
        kernels.delta_gates_backward(dx, drate, dbias, dgates, x, log_rate, step_bias)


class DeltaCase(NamedTuple):
    lengths: Sequence[int]
    key_heads: int = 2
    heads: int = 2
    key_width: int = 16
    value_width: int = 16
    shuffled: bool = False
    forgetting: float = 0.05
    """The mean of minus the log decays."""


def delta_rule(kernels: Kernels, make: RandomArrays, case: DeltaCase) -> None:
    rows, size = sum(case.lengths), case.heads * case.key_width * case.value_width
    heads = make.random.normal(size=(2, rows, case.key_heads, case.key_width))
    heads /= np.linalg.norm(heads, axis=3, keepdims=True)
    q, k = (make.array(x.reshape(rows, case.key_heads * case.key_width), margin=3) for x in heads)
    v, dout = (make.values(rows, case.heads * case.value_width, margin=3) for _ in range(2))
    gates = [make.random.random((rows, case.heads)), -make.random.exponential(case.forgetting, (rows, case.heads))]
    spans = spans_of(make, case.lengths, case.shuffled)
    rule = DeltaRule(q, k, v, make.array(np.hstack(gates), kernels.sum_dtype), spans, case.key_width)
    checkpoints = make.sums(rows // CHUNK, size)
    kernels.delta_rule(make.blank(*v.shape, margin=3), checkpoints, rule, None)
    dq, dk, dv = (make.blank(*x.shape, margin=3) for x in (q, k, v))
    kernels.delta_rule_backward(dq, dk, dv, make.blank_sums(rows, 2 * case.heads), dout, checkpoints, rule)
    kernels.delta_rule(make.blank(*v.shape), None, rule, states_of(make, case.lengths, size))


def loss(kernels: Kernels, make: RandomArrays, rows: int, vocab: int, parts: int, smoothing: float) -> None:
    labels = make.indices(np.where(np.arange(rows) % 4 == 1, NO_LABEL, make.random.integers(0, vocab, rows)))
    edges = [vocab * part // parts for part in range(parts + 1)]
    logits = [make.values(rows, width, scale=3) for width in np.diff(edges).tolist()]
    stats, lse = make.blank_sums(parts, rows, 4), make.blank_sums(rows)
    scale = make.array([0.7], kernels.sum_dtype)
    for part in range(parts):
        kernels.logit_statistics(stats[part], logits[part], labels, edges[part])
    kernels.loss(make.blank_sums(rows, 2), lse, stats, labels, smoothing, vocab)
    for part in range(parts):
        kernels.loss_backward(logits[part], lse, labels, edges[part], make.sums(rows if part else 1, 3), scale)

    scratch = kernels.empty(rows * 4, kernels.sum_dtype).reshape(1, rows, 4)
    outputs = make.blank_sums(rows, 2), make.blank_sums(rows), scratch, make.values(rows, vocab, scale=3, margin=4)
    kernels.cross_entropy(*outputs, labels, smoothing, make.sums(rows if parts > 1 else 1, 3), scale)


def divergence(kernels: Kernels, make: RandomArrays, rows: int, vocab: int) -> None:
    teacher, student = make.values(rows, vocab, scale=2, margin=4), make.values(rows, vocab, scale=2)
    theirs, own = (make.array(np.log(vocab) + 2 + make.random.random(rows), kernels.sum_dtype) for _ in range(2))
    kernels.divergence(make.blank_sums(rows), teacher, student, theirs, own, 1.5, make.array([0.7], kernels.sum_dtype))


def top(kernels: Kernels, make: RandomArrays, logits: np.ndarray, k: int) -> None:
    kernels.top(make.blank_sums(len(logits), k), make.indices(np.full((len(logits), k), -1)), make.array(logits))


def fixed_point(kernels: Kernels, make: RandomArrays, blocks: int, misfit: float) -> None:
    """Terms of all magnitudes, with ties and runs of zeros. One is `misfit`."""
    count = blocks * BLOCK
    sums = make.array(np.zeros(count), np.int64)
    for scale in 2.0 ** make.random.integers(-60, 12, count), 2.0**-49:
        terms = np.clip(make.random.normal(size=count) * 1000 // 1 * scale, 1 - LIMIT, LIMIT - 1)
        terms[count // 3 : count // 2] = 0
        terms[-1:] = misfit
        largest = make.array([1.0], kernels.sum_dtype)
        kernels.add_as_fixed_point(sums, largest, make.array(terms, kernels.sum_dtype))
    kernels.from_fixed_point(make.blank_sums(count), make.blank_sums(blocks), sums)


def draw(kernels: Kernels, make: RandomArrays, count: int, width: int, drawing: Drawing) -> None:
    """Two draws share each row, and many logits tie."""
    logits = make.array(np.round(8 * make.random.normal(size=(count // 2 + 1, width))) / 4, margin=3)
    chances = make.array(make.random.random(count), kernels.sum_dtype)
    seen, banned = (make.indices(make.random.integers(-1, width, (count, most))) for most in (width, width // 3))
    draws = Draws(drawing, 1.25, make.indices(np.arange(count) // 2), chances, seen, banned)
    kernels.draw(make.indices(np.full(count, -1)), make.blank_sums(count), logits, draws)


def optimizer(kernels: Kernels, make: RandomArrays, sizes: Sequence[int]) -> None:
    """Every other range has a rounded copy, and a third of the gradients are 0."""
    ranges = []
    for number, size in enumerate(sizes):
        first, second = (make.array(np.zeros(size), kernels.sum_dtype) for _ in range(2))
        gradient = make.array(make.random.normal(size=size) * (np.arange(size) % 3 > 0), kernels.sum_dtype)
        rounded = None if number % 2 else make.blank(size)
        ranges.append(AdamRange(make.sums(size), rounded, first, second, gradient, size // 3, 0.5**number, 1.5**number))
        kernels.sum_squares(make.array([2.0], np.float64), gradient)
        kernels.adamw(ranges[-1]._replace(decay_from=size * (number % 2)), Adam(0.1, 0.9, 0.98, 1e-9, 0.5, 1, 0.7))
    same_each_step = tuple(ranges)
    for step in 2, 3:
        kernels.adamw_ranges(same_each_step, Adam(0.1 * step, 0.9, 0.98, 1e-9, 0.5, step, -0.7))
