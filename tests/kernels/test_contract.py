"""Holds every back end to the reference. Each scenario also checks for stray writes and repeatable bits."""

from dataclasses import dataclass

import numpy as np
import pytest

from mpitrain.kernels import NO_LABEL, Adam, AdamRange, Attention, Segments, random
from tests.kernels.bench import Bench

cases = pytest.mark.parametrize
SHAPES = [(0, 16), (1, 1), (5, 7), (33, 100), (700, 264)]
FLAGS = [False, True]


@cases(
    "m, n, k",
    [
        (0, 8, 8),
        (8, 9, 0),
        (1, 1, 1),
        (1, 300, 64),
        (4, 37, 19),
        (5, 3, 0),
        (32, 301, 70),
        (67, 45, 131),
        (50, 40, 777),
        (301, 530, 600),
    ],
)
@cases("flip_a", FLAGS)
@cases("flip_b", FLAGS)
def test_matmul(agree, m, n, k, flip_a, flip_b):
    @agree
    def _(kernels, make):
        for margin in (0, 8):

            def matrix(rows, columns, flip, margin=margin):
                stored = (columns, rows) if flip else (rows, columns)
                view = make.values(stored[0], stored[1] + 2 * margin)[:, margin : margin + stored[1]]
                return view.T if flip else view

            a, b = matrix(m, k, flip_a), matrix(k, n, flip_b)
            kernels.matmul(make.blank(m, n + margin)[:, margin:], a, b)
            kernels.matmul(make.blank(m, n), a, b, bias=make.values(n))
            kernels.matmul(matrix(m, n, False), a, b, add=True)
            kernels.matmul(make.sums(m, n), a, b, add=True)


@cases("rows, width", SHAPES)
def test_sums_and_copies(agree, rows, width):
    @agree
    def _(kernels, make):
        kernels.sum_rows(make.sums(width), make.values(rows, width))
        kernels.add(make.values(rows, width), make.values(rows, width))
        kernels.scale(make.values(rows, width), 0.3)
        kernels.scale(make.sums(rows, width), 0.3)
        kernels.copy(make.blank(rows, width), make.sums(rows, width))
        kernels.copy(make.blank(rows, width), None)


@cases("rows, width", SHAPES)
@cases("center, biased", [(True, True), (True, False), (False, False)])
def test_norm(agree, rows, width, center, biased):
    @agree
    def _(kernels, make):
        x, weight, stats = make.values(rows, width, mean=2), make.values(width), make.blank_sums(rows, 2)
        bias = make.values(width) if biased else None
        kernels.norm(make.blank(rows, width), stats, x, weight, bias, 1e-2, center)
        dweight, dbias, dy = make.sums(width), make.sums(width) if biased else None, make.values(rows, width)
        for dx, add in (make.values(rows, width), True), (make.blank(rows, width), False), (dy, False):
            kernels.norm_backward(dx, dweight, dbias, dy, x, stats, weight, center, add)
        kernels.norm_backward(make.blank(rows, width), None, dbias, dy, x, stats, weight, center, False)


@cases("rows, heads, head_width", [(0, 2, 64), (1, 1, 1), (5, 3, 10), (9, 2, 24), (300, 3, 64), (7, 2, 264)])
def test_head_norm(agree, rows, heads, head_width):
    @agree
    def _(kernels, make):
        def columns(matrix):
            return matrix(rows, (heads + 2) * head_width)[:, head_width:-head_width]

        x, dy, weight = columns(make.values), columns(make.values), make.values(head_width)
        inverse_rms = make.blank_sums(rows, heads)
        kernels.head_norm(columns(make.blank), inverse_rms, x, weight, 1e-2)
        kernels.head_norm_backward(columns(make.blank), None, dy, x, inverse_rms, weight)
        kernels.head_norm_backward(dy, make.sums(head_width), dy, x, inverse_rms, weight)
        kernels.head_norm(x, inverse_rms, x, weight, 1e-2)


@cases("rows, width", SHAPES)
@cases("rate", [0, 0.3])
@cases("biased", FLAGS)
def test_residual(agree, rows, width, rate, biased):
    @agree
    def _(kernels, make):
        dropout, bias = make.dropout(rate, rows, 5), make.values(width) if biased else None
        x, branch, dy = (make.values(rows, width) for _ in range(3))
        kernels.residual(make.blank(rows, width), None, branch, bias, dropout)
        kernels.residual(branch, x, branch, bias, dropout)
        for dbranch in make.blank(rows, width), dy:
            kernels.residual_backward(dbranch, make.sums(width) if biased else None, dy, dropout)


@cases("rate", [0.1, 0.5, 0.9])
def test_dropout_masks_are_exact(kernels, rate):
    make, rows, width = Bench(kernels), 200, 203
    dropout, ones = make.dropout(rate, rows, 1001), make.array(np.ones((rows, width)))
    key, token_indices = int(make.read(dropout.key)[0]), make.read(dropout.token_indices)
    kept = random.kept(rate, key, dropout.site, token_indices, 1001 + np.arange(width))
    assert abs(kept.mean() - (1 - rate)) < 0.01
    outs = [make.blank(rows, width) for _ in range(4)]
    kernels.residual(outs[0], None, ones, None, dropout)
    kernels.residual_backward(outs[1], None, ones, dropout)
    kernels.activate(outs[2], ones, "relu", dropout)
    kernels.activate_backward(outs[3], ones, ones, "gelu", dropout)
    for out in outs:
        np.testing.assert_array_equal(make.read(out) != 0, kept)


@cases("rows, width", SHAPES[:4])
@cases("kind", ["relu", "gelu", "gelu_tanh", "silu"])
@cases("rate", [0, 0.3])
def test_activate(agree, rows, width, kind, rate):
    @agree
    def _(kernels, make):
        dropout = make.dropout(rate, rows, 3)
        for scale in 2, 60:
            x, dy = make.values(rows, width, scale=scale), make.values(rows, width)
            gated = make.values(rows, 2 * width, scale=scale)
            kernels.activate(make.blank(rows, width), gated, kind, dropout)
            kernels.activate_backward(make.blank(rows, 2 * width), dy, gated, kind, dropout)
            kernels.activate(x if kind == "relu" else make.blank(rows, width), x, kind, dropout)
            kernels.activate_backward(make.blank(rows, width), dy, x, kind, dropout)
            kernels.activate_backward(dy, dy, x, kind, dropout)


@cases("rows, width", SHAPES)
@cases("kind, gated", [("relu", False), ("gelu_tanh", False), ("silu", True)])
def test_bias_activate_backward(agree, rows, width, kind, gated):
    @agree
    def _(kernels, make):
        x, dy = make.values(rows, 2 * width if gated else width), make.values(rows, width)
        dx = make.blank(*x.shape) if gated else dy
        kernels.bias_activate_backward(dx, make.sums(x.shape[1]), dy, x, kind, make.dropout(0.3, rows, 3))


@cases("rows, width", SHAPES)
def test_embed(agree, rows, width):
    @agree
    def _(kernels, make):
        ids = make.indices(make.random.integers(-1, 30, rows))
        for first in 0, 10:
            kernels.embed(make.values(rows, width), make.values(12, width), ids, first, 1.5)
            kernels.embed_backward(make.sums(12, width), make.values(rows, width), ids, first, 1.5)


@cases("rows, heads, head_width", [(0, 2, 8), (5, 3, 6), (900, 2, 64)])
@cases("inverse", FLAGS)
def test_rotate(agree, rows, heads, head_width, inverse):
    @agree
    def _(kernels, make):
        x = make.values(rows, (heads + 2) * head_width)[:, head_width:-head_width]
        kernels.rotate(x, make.indices(make.random.integers(0, 50, rows)), make.sums(50, head_width), inverse)


@dataclass
class Layout:
    sizes: list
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


SENTENCES = [(n, n) for n in (13, 1, 8, 16, 17, 5, 33, 12, 24)]
LAYOUTS = {
    "no rows": Layout([]),
    "sentences": Layout(SENTENCES),
    "many sentences": Layout(SENTENCES * 12, causal=True),
    "cross": Layout([(13, 9), (1, 20), (30, 1), (4, 14)], head_width=64),
    "empty segments": Layout([(0, 3), (4, 0), (0, 0), (5, 6), (2, 0)]),
    "odd width": Layout(SENTENCES, heads=3, key_heads=3, head_width=10, causal=True),
    "grouped heads": Layout(SENTENCES, heads=6, key_heads=2, head_width=16, causal=True),
    "one key head": Layout([(70, 70)], key_heads=1, head_width=128, causal=True),
    "long": Layout([(530, 530), (70, 70)], heads=2, key_heads=2, head_width=64, causal=True),
    "long cross": Layout([(150, 333)], heads=2, key_heads=1, head_width=24),
    "scattered": Layout([(9, 30), (100, 290), (1, 1)], causal=True, scattered=True, shuffled=True),
    "decoding": Layout([(1, n) for n in (1, 2, 7, 8, 9, 17, 40, 300)], causal=True, shuffled=True),
    "grouped decoding": Layout([(1, 5), (1, 19)], key_heads=2, head_width=12, causal=True, shuffled=True),
    "beams": Layout([(4, n) for n in (3, 13, 16, 35)], head_width=64),
    "sharp": Layout(SENTENCES, causal=True, spread=4.0),
    "window": Layout([*SENTENCES, (4, 0), (0, 3)], key_heads=2, causal=True, window=5),
    "window of two": Layout([(70, 70)], causal=True, window=2),
    "long window": Layout([(450, 450), (70, 70)], heads=2, key_heads=1, head_width=64, causal=True, window=150),
    "scattered window": Layout([(9, 30), (60, 600)], causal=True, scattered=True, shuffled=True, window=17),
    "decoding window": Layout([(1, n) for n in (1, 8, 9, 10, 300)], causal=True, shuffled=True, window=9),
}


def segments_of(layout, make):
    queries, keys = np.array(layout.sizes, int).reshape(-1, 2).T
    table = np.stack([queries.cumsum() - queries, queries, keys.cumsum() - keys, keys], axis=1)
    positions = [
        np.sort(make.random.choice(k, q, replace=False)) if layout.scattered else np.arange(q) + max(k - q, 0)
        for q, k in layout.sizes
    ]
    key_rows = make.indices(make.random.permutation(keys.sum())) if layout.shuffled else None
    positions = make.indices(np.concatenate([[], *positions]))
    bounds = int(queries.max(initial=0)), int(keys.max(initial=0))
    return Segments(make.indices(table), positions, *bounds, key_rows), int(queries.sum()), int(keys.sum())


@cases("layout", LAYOUTS.values(), ids=LAYOUTS)
@cases("extra", ["plain", "dropout", "bias"])
def test_attention(agree, layout, extra):
    @agree
    def _(kernels, make):
        segments, queries, keys = segments_of(layout, make)
        width, key_width = layout.heads * layout.head_width, layout.key_heads * layout.head_width
        bias = buckets = dbias = None
        if extra == "bias":
            bias, dbias = make.values(6, layout.heads), make.sums(6, layout.heads)
            buckets = make.indices(make.random.integers(0, 6, 21))
        dropout = make.dropout(0.25 * (extra == "dropout"), queries, 2)
        attention = Attention(
            layout.head_width, layout.head_width**-0.5, layout.causal, dropout, bias, buckets, layout.window
        )
        q = make.values(queries, width + 8, scale=layout.spread)[:, 8:]
        fused, dfused = make.values(keys, 2 * key_width), make.blank(keys, 2 * key_width)
        k, v, dk, dv = (
            fused[:, :key_width],
            fused[:, key_width:],
            dfused[:, :key_width],
            dfused[:, key_width:],
        )
        out, lse = make.blank(queries, width), make.blank_sums(queries, layout.heads)
        kernels.attend(out, lse, q, k, v, segments, attention)
        dq, dout = make.blank(queries, width + 8)[:, :width], make.values(queries, width)
        kernels.attend_backward(dq, dk, dv, dbias, dout, out, lse, q, k, v, segments, attention)


def test_attention_reads_only_the_keys_it_is_given(agree):
    """Beams share rows of a cache, whose other rows hold anything."""

    @agree
    def _(kernels, make):
        cache = make.random.normal(size=(40, 128))
        cache[1::2] = np.nan
        cache, key_rows = make.array(cache), make.indices(2 * make.random.integers(0, 20, 33))
        table = make.indices([[beam, 1, 11 * beam, 9] for beam in range(3)])
        segments = Segments(table, make.indices([8, 8, 8]), 1, 11, key_rows)
        q, k, v = make.values(3, 64), cache[:, :64], cache[:, 64:]
        kernels.attend(make.blank(3, 64), make.blank_sums(3, 2), q, k, v, segments, Attention(32, 0.2, True))


@cases("queries", [1, 40])
def test_a_window_skips_the_keys_outside_it(kernels, queries):
    """A key that was only masked would still spread its NaN, as zero times NaN."""
    make, keys, window = Bench(kernels), 500, 30
    cache = make.random.normal(size=(keys, 64))
    cache[: keys - queries + 1 - window] = np.nan
    segments = Segments(
        make.indices([[0, queries, 0, keys]]), make.indices(np.arange(keys - queries, keys)), queries, keys
    )
    attention, k = Attention(64, 0.125, True, window=window), make.array(cache)
    q, out, dq, lse = (
        make.values(queries, 64),
        make.blank(queries, 64),
        make.blank(queries, 64),
        make.blank_sums(queries, 1),
    )
    kernels.attend(out, lse, q, k, k, segments, attention)
    kernels.attend_backward(
        dq, make.blank(keys, 64), make.blank(keys, 64), None, q, out, lse, q, k, k, segments, attention
    )
    assert np.isfinite(make.read(out).astype(float)).all() and np.isfinite(make.read(dq).astype(float)).all()


@cases("rows, vocab", [(0, 16), (3, 2), (9, 37), (130, 2003)])
@cases("parts", [1, 2])
@cases("smoothing", [0, 0.1])
def test_loss(agree, rows, vocab, parts, smoothing):
    @agree
    def _(kernels, make):
        labels = make.random.integers(0, vocab, rows)
        labels[1::4] = NO_LABEL
        labels, edges = make.indices(labels), [vocab * part // parts for part in range(parts + 1)]
        logits = [make.values(rows, width, scale=3) for width in np.diff(edges)]
        stats, lse = make.blank_sums(parts, rows, 4), make.blank_sums(rows)
        for part in range(parts):
            kernels.logit_statistics(stats[part], logits[part], labels, edges[part])
        kernels.loss(make.blank_sums(rows, 2), lse, stats, labels, smoothing, vocab)
        scale = make.array([0.7], kernels.sum_dtype)
        for part in range(parts):
            kernels.loss_backward(logits[part], lse, labels, edges[part], make.sums(rows if part else 1, 3), scale)


@cases("rows, vocab", [(0, 16), (3, 2), (5, 9001)])
@cases("for_each_row", FLAGS)
def test_cross_entropy(agree, rows, vocab, for_each_row):
    @agree
    def _(kernels, make):
        labels = make.random.integers(0, vocab, rows)
        labels[1::4] = NO_LABEL
        losses, lse = make.blank_sums(rows, 2), make.blank_sums(rows)
        stats = kernels.empty(rows * 4, kernels.sum_dtype).reshape(1, rows, 4)  # scratch, which a fusion may leave
        logits, scale = make.values(rows, vocab + 8, scale=3)[:, :vocab], make.array([0.7], kernels.sum_dtype)
        coefficients = make.sums(rows if for_each_row else 1, 3)
        kernels.cross_entropy(losses, lse, stats, logits, make.indices(labels), 0.1, coefficients, scale)


@cases("width", [5, 1000])
def test_statistics_pass_over_banned_tokens(agree, width):
    @agree
    def _(kernels, make):
        logits = make.random.normal(-200, 3, size=(6, width))
        logits[:, [0, 3]] = logits[2, 2:] = -np.inf
        kernels.logit_statistics(make.blank_sums(6, 4), make.array(logits), None, 0)


@cases("poison", [np.nan, np.inf])
@cases("column", [0, 50, 100])
def test_a_bad_logit_reaches_the_loss(kernels, poison, column):
    make, logits = Bench(kernels), np.zeros((2, 101))
    logits[0, column] = poison
    labels, stats, losses = make.indices([7, 7]), make.blank_sums(1, 2, 4), make.blank_sums(2, 2)
    kernels.logit_statistics(stats[0], make.array(logits), labels, 0)
    kernels.loss(losses, make.blank_sums(2), stats, labels, 0.0, 101)
    assert np.isfinite(make.read(losses)).tolist() == [[False, False], [True, True]]


@cases("kind", ["relu", "gelu", "gelu_tanh", "silu"])
def test_nan_passes_through_activations(kernels, kind):
    make = Bench(kernels)
    out = make.blank(1, 2)
    kernels.activate(out, make.array([[np.nan, 1]]), kind, None)
    assert np.isnan(make.read(out).astype(float)).tolist() == [[True, False]]


@cases("rows, width, k", [(0, 9, 2), (3, 1, 1), (4, 7, 7), (5, 100, 1), (90, 2003, 8), (3, 500, 70)])
@cases("kind", ["distinct", "ties", "banned", "rising"])
def test_top(agree, rows, width, k, kind):
    @agree
    def _(kernels, make):
        logits = make.random.normal(size=(rows, width))
        if kind == "ties":
            logits = logits.round() + 0.0
        elif kind == "banned":  # in some rows, fewer than k are left
            logits[make.random.random((rows, width)) < np.linspace(0.3, 1, rows)[:, None]] = -np.inf
        elif kind == "rising":
            logits.sort(axis=1)
        kernels.top(make.blank_sums(rows, k), make.indices(np.full((rows, k), -1)), make.array(logits))


def test_top_names_real_columns_among_nan(kernels):
    make = Bench(kernels)
    columns = make.indices(np.full((2, 3), -1))
    kernels.top(make.blank_sums(2, 3), columns, make.blank(2, 50))
    assert set(make.read(columns).ravel()) <= set(range(50))


@cases("count", [0, 1, 1003, 400_001])
def test_sum_squares(kernels, count):
    make = Bench(kernels)
    x, total = make.sums(count), make.array([2.0], np.float64)
    kernels.sum_squares(total, x)
    assert make.read(total)[0] == pytest.approx(2 + (make.read(x).astype(float) ** 2).sum(), rel=1e-6)


@cases("poison", [np.nan, np.inf, -np.inf])
@cases("place", [0, 500, 1002])
def test_a_bad_gradient_reaches_the_norm(kernels, poison, place):
    make, x = Bench(kernels), np.ones(1003)
    x[place] = poison
    total = make.array([0.0], np.float64)
    kernels.sum_squares(total, make.array(x, kernels.sum_dtype))
    assert not np.isfinite(make.read(total)[0])


@cases("count, decay_from", [(0, 0), (5, 5), (1003, 0), (200_001, 70_003)])
@cases("copied", FLAGS)
def test_adamw(agree, count, decay_from, copied):
    @agree
    def _(kernels, make):
        master, rounded = make.sums(count), make.blank(count) if copied else None
        first, second = (make.array(np.zeros(count), kernels.sum_dtype) for _ in range(2))
        for step in 1, 2, 3:
            gradient = make.random.normal(size=count)
            gradient[::3] = 0
            gradient, adam = (
                make.array(gradient, kernels.sum_dtype),
                Adam(0.1, 0.9, 0.98, 1e-9, 0.5, step, 0.7),
            )
            kernels.adamw(master, rounded, first, second, gradient, adam, decay_from)


@cases("sizes", [[], [0], [5, 0, 1024, 1025, 3], [3000]], ids=str)
def test_adamw_ranges(agree, sizes):
    @agree
    def _(kernels, make):
        def one_range(number, size):
            rounded = make.blank(size) if number % 2 == 0 else None
            second = make.array(np.ones(size), kernels.sum_dtype)
            return AdamRange(
                make.sums(size), rounded, make.sums(size), second, make.sums(size), size // 2, 0.5**number, 1.5**number
            )

        ranges = tuple(one_range(number, size) for number, size in enumerate(sizes))
        for step in 1, 2:
            kernels.adamw_ranges(ranges, Adam(0.1 * step, 0.9, 0.98, 1e-9, 0.5, step, 0.7))
