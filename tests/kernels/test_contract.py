"""Holds every back end to the reference. Each scenario also checks for stray writes and repeatable bits."""

import numpy as np
import pytest

from mpitrain.kernels import Attention, Segments, random, scenarios
from mpitrain.kernels.drawing import Drawing
from mpitrain.kernels.reference import ReferenceKernels
from mpitrain.kernels.scenarios import AttentionCase, DeltaCase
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
    agree(scenarios.matmul, m, n, k, flip_a, flip_b)


@cases("rows, width", SHAPES)
def test_sums_and_copies(agree, rows, width):
    agree(scenarios.sums_and_copies, rows, width)


@cases("rows, width", SHAPES)
@cases("center, biased", [(True, True), (True, False), (False, False)])
def test_norm(agree, rows, width, center, biased):
    agree(scenarios.norm, rows, width, center, biased)


@cases("rows, heads, head_width", [(0, 2, 64), (1, 1, 1), (5, 3, 10), (9, 2, 24), (300, 3, 64), (7, 2, 264)])
def test_head_norm(agree, rows, heads, head_width):
    agree(scenarios.head_norm, rows, heads, head_width)


@cases("rows, width", SHAPES)
@cases("rate", [0, 0.3])
@cases("biased", FLAGS)
def test_residual(agree, rows, width, rate, biased):
    agree(scenarios.residual, rows, width, rate, biased)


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
    for gated in FLAGS:
        agree(scenarios.activate, rows, width, kind, gated, rate)


@cases("kind, gated", [("relu", False), ("gelu_tanh", False), ("silu", True), ("sigmoid", True)])
def test_activate_sums_a_bias_over_many_rows(agree, kind, gated):
    agree(scenarios.activate, *SHAPES[-1], kind, gated, 0.3)


@cases("rows, width", SHAPES)
def test_embed(agree, rows, width):
    agree(scenarios.embed, rows, width)


@cases("rows, heads, head_width", [(0, 2, 8), (5, 3, 6), (900, 2, 64)])
@cases("inverse", FLAGS)
def test_rotate(agree, rows, heads, head_width, inverse):
    agree(scenarios.rotate, rows, heads, head_width, inverse)


@cases("rows, width, experts, k", [(0, 8, 4, 2), (1, 1, 1, 1), (5, 7, 2, 1), (9, 264, 70, 35), (150, 128, 8, 2)])
def test_routing(agree, rows, width, experts, k):
    agree(scenarios.routing, rows, width, experts, k)


@cases("sizes", [[0, 0], [3, 0, 1, 170, 9]])
def test_grouped_matmul(agree, sizes):
    agree(scenarios.grouped_matmul, sizes, 37, 24)


SENTENCES = [(n, n) for n in (13, 1, 8, 16, 17, 5, 33, 12, 24)]
LAYOUTS = {
    "no rows": AttentionCase([]),
    "sentences": AttentionCase(SENTENCES),
    "many sentences": AttentionCase(SENTENCES * 12, causal=True),
    "one long among short": AttentionCase([(5, 5)] * 9 + [(300, 300)] + [(3, 3)] * 290, 2, 1, causal=True),
    "cross": AttentionCase([(13, 9), (1, 20), (30, 1), (4, 14)], head_width=64),
    "empty segments": AttentionCase([(0, 3), (4, 0), (0, 0), (5, 6), (2, 0)]),
    "odd width": AttentionCase(SENTENCES, heads=3, key_heads=3, head_width=10, causal=True),
    "grouped heads": AttentionCase(SENTENCES, heads=6, key_heads=2, head_width=16, causal=True),
    "one key head": AttentionCase([(70, 70)], key_heads=1, head_width=128, causal=True),
    "long": AttentionCase([(530, 530), (70, 70)], heads=2, key_heads=2, head_width=64, causal=True),
    "long cross": AttentionCase([(150, 333)], heads=2, key_heads=1, head_width=24),
    "scattered": AttentionCase([(9, 30), (100, 290), (1, 1)], causal=True, scattered=True, shuffled=True),
    "decoding": AttentionCase([(1, n) for n in (1, 2, 7, 8, 9, 17, 40, 300)], causal=True, shuffled=True),
    "cross decoding": AttentionCase([(1, 64), (0, 70), (1, 0), (1, 129)]),
    "grouped decoding": AttentionCase([(1, 5), (1, 19)], key_heads=2, head_width=12, causal=True, shuffled=True),
    "long decoding": AttentionCase(
        [(2, 200), (1, 0), (1, 64), (1, 65), (1, 1100)], 6, 2, 80, causal=True, shuffled=True
    ),
    "long decoding window": AttentionCase([(1, 70), (2, 400)], causal=True, window=129),
    "beams": AttentionCase([(4, n) for n in (3, 13, 16, 35)], head_width=64),
    "sharp": AttentionCase(SENTENCES, causal=True, spread=4.0),
    "window": AttentionCase([*SENTENCES, (4, 0), (0, 3)], key_heads=2, causal=True, window=5),
    "window of two": AttentionCase([(70, 70)], causal=True, window=2),
    "long window": AttentionCase([(450, 450), (70, 70)], heads=2, key_heads=1, head_width=64, causal=True, window=150),
    "scattered window": AttentionCase([(9, 30), (60, 600)], causal=True, scattered=True, shuffled=True, window=17),
    "decoding window": AttentionCase([(1, n) for n in (1, 8, 9, 10, 300)], causal=True, shuffled=True, window=9),
}


@cases("layout", LAYOUTS.values(), ids=LAYOUTS)
@cases("extra", ["plain", "dropout", "bias"])
def test_attention(agree, layout, extra):
    agree(scenarios.attention, layout, extra)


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


@cases("lengths, width, taps", [([], 8, 4), ([1, 0, 2, 70, 3], 7, 4), ([5, 4], 3, 1), ([20, 1, 9], 1100, 3)], ids=str)
@cases("shuffled", FLAGS)
def test_convolve(agree, lengths, width, taps, shuffled):
    agree(scenarios.convolve, lengths, width, taps, shuffled)


@cases("rows, heads", [(0, 2), (1, 1), (300, 19)])
def test_delta_gates(agree, rows, heads):
    agree(scenarios.delta_gates, rows, heads)


DELTA_CASES = {
    "no rows": DeltaCase([]),
    "round a chunk's end": DeltaCase([63, 0, 65, 64, 130], 1, 1, value_width=8),
    "shared keys of odd widths": DeltaCase([5, 70, 1], 3, 6, key_width=10, value_width=7, shuffled=True),
    "decoding at Qwen's widths": DeltaCase([1, 1, 2], 1, 2, key_width=128, value_width=128),
    "no memory": DeltaCase([70], 1, 1, forgetting=30.0),
    "no decay": DeltaCase([200], 1, 1, key_width=8, value_width=8, forgetting=0.0),
}


@cases("case", DELTA_CASES.values(), ids=DELTA_CASES)
def test_delta_rule(agree, case):
    agree(scenarios.delta_rule, case)


@cases("rows, vocab", [(0, 16), (3, 2), (9, 37), (130, 2003), (5, 9001)])
@cases("parts", [1, 2])
@cases("smoothing", [0, 0.1])
def test_loss(agree, rows, vocab, parts, smoothing):
    agree(scenarios.loss, rows, vocab, parts, smoothing)


@cases("rows, vocab", [(0, 16), (3, 2), (130, 2003)])
def test_divergence(agree, rows, vocab):
    agree(scenarios.divergence, rows, vocab)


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
    logits = np.random.default_rng(0).normal(size=(rows, width))
    if kind == "ties":
        logits = logits.round() + 0.0
    elif kind == "banned":  # in some rows, fewer than k are left
        logits[np.random.default_rng(1).random((rows, width)) < np.linspace(0.3, 1, rows)[:, None]] = -np.inf
    elif kind == "rising":
        logits.sort(axis=1)
    agree(scenarios.top, logits, k)


@cases("count, width", [(0, 9), (2, 1), (5, 603)])
@cases("drawing", [(0, 0, 1), (1, 0, 1), (0.7, 20, 1), (1.5, 0, 0.8), (1, 2000, 0.5), (1e-3, 0, 1e-3)], ids=str)
def test_draw(agree, count, width, drawing):
    agree(scenarios.draw, count, width, Drawing(*drawing))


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


@cases("sizes", [[], [0], [5, 0, 1024, 1025, 3], [200_001, 1003]], ids=str)
def test_adamw(agree, sizes):
    agree(scenarios.optimizer, sizes)


def test_nan_in_an_output_agrees_with_nothing():
    found, expected = Bench(ReferenceKernels(np.float32)), Bench(ReferenceKernels(np.float32))
    for make in found, expected:
        make.kernels.copy(make.blank(2), make.array([np.nan, 1]))
    assert "array 0 has nan" in found.difference(expected)


@cases("blocks, misfit", [(0, 0), (1, 0), (9, 2.0**14), (5001, -np.inf)])
def test_fixed_point(agree, kernels, blocks, misfit):
    if kernels.on_device:
        pytest.skip("--bitwise refuses GPUs")
    agree(scenarios.fixed_point, blocks, misfit)
