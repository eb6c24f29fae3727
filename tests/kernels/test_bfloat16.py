"""Products in bfloat16 on a CPU. Where the instructions are missing, their stand-in runs, so this runs anywhere."""

import ml_dtypes
import numpy as np
import pytest

from mpitrain.kernels import Attention, Segments
from mpitrain.kernels.cpu import CpuKernels, bfloat16
from mpitrain.kernels.cpu.target import Target
from tests import tiny
from tests.kernels.bench import Bench

AVX2_SHAPE = Target.host()._replace(lanes=8, registers=16)
"""The instructions exist only for 16 lanes, so this takes the stand-in on every processor."""


@pytest.fixture(
    scope="module",
    params=[(1, None), (3, None), pytest.param((2, AVX2_SHAPE), marks=pytest.mark.slow)],
    ids=["1-thread", "3-threads", "stand-in"],
)
def kernels(request):
    return CpuKernels(*request.param, bfloat16=True)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(0, 8, 8), (8, 9, 0), (1, 1, 1), (3, 300, 67), (67, 45, 131), (170, 70, 1031), (40, 1300, 33), (20, 30, 3001)],
)
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_only_the_operands_are_rounded(kernels, m, n, k, flip_a, flip_b):
    make = Bench(kernels)

    def matrix(rows, columns, flip=False):
        return matrix(columns, rows).T if flip else make.values(rows, columns + 8)[:, 3 : 3 + columns]

    a, b, bias, total = matrix(m, k, flip_a), matrix(k, n, flip_b), make.values(n), matrix(m, n)
    product = rounded(a) @ rounded(b)
    for out, options, expected in [
        (make.blank(m, n), {}, product),
        (make.blank(m, n), {"bias": bias}, product + bias),
        (total, {"add": True}, product + total),
    ]:
        kernels.matmul(out, a, b, **options)
        np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5 * max(k, 1) ** 0.5)
    make.check_fences()


def test_ties_round_to_even_and_nan_stays_nan(kernels):
    column = np.array([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7FFFFFFF, 0xFF800001], np.uint32).view(np.float32)[:, None]
    out = np.empty_like(column)
    kernels.matmul(out, column, np.ones((1, 1), np.float32))
    np.testing.assert_array_equal(out[:, 0], [1, 1 + 2**-6, np.inf, np.nan, np.nan])


@pytest.mark.slow
@pytest.mark.skipif(not Target.host().has_avx512_bfloat16, reason="needs avx512_bf16")
def test_the_stand_in_has_the_instructions_bits():
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in [(50, 201), (201, 70)])
    real, simulated = np.empty((2, 50, 70), np.float32)
    CpuKernels(bfloat16=True).matmul(real, a, b)
    CpuKernels(1, AVX2_SHAPE, bfloat16=True).matmul(simulated, a, b)
    np.testing.assert_array_equal(real, simulated)


@pytest.mark.parametrize(("length", "head_width", "window"), [(431, 64, 0), (201, 10, 0), (300, 128, 77)])
def test_long_attention_is_rounded_and_follows_float32(kernels, length, head_width, window):
    def both_passes(kernels):
        make = Bench(kernels)
        segments = Segments(make.indices([[0, length, 0, length]]), make.indices(range(length)), length, length)
        attention = Attention(head_width, head_width**-0.5, causal=True, window=window)
        q, dout, k, v = (make.values(length, heads * head_width) for heads in (2, 2, 1, 1))
        out, dq, dk, dv = (make.blank(*x.shape) for x in (q, q, k, v))
        lse = make.blank(length, 2)
        kernels.attend(out, lse, q, k, v, segments, attention)
        kernels.attend_backward(dq, dk, dv, None, dout, out, lse, q, k, v, segments, attention)
        make.check_fences()
        return out, dq, dk, dv

    for found, expected in zip(both_passes(kernels), both_passes(CpuKernels()), strict=True):
        assert 2**-12 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 2**-7


def test_training_follows_float32_and_resumes_bit_for_bit(comm, corpora, common_path):
    corpora = comm.broadcast_object(corpora)
    for name, kind, steps in (
        ("plain", "float32", 4),
        ("whole", "bfloat16", 4),
        *(("cut", "bfloat16", n) for n in (2, 4)),
    ):
        tiny.train(comm, corpora, common_path / name, layout={"precision": kind, "zero": 1}, steps=steps)
    plain, whole, cut = (common_path / name for name in ("plain", "whole", "cut"))
    np.testing.assert_allclose(tiny.curve(whole), tiny.curve(plain), rtol=0.01)
    assert not np.allclose(tiny.curve(whole), tiny.curve(plain), rtol=1e-5)
    np.testing.assert_array_equal(tiny.tensors(cut, ""), tiny.tensors(whole, ""))


@pytest.mark.parametrize(
    ("precision", "gain", "better"),
    [("float32", 1.8, "bfloat16"), ("float32", 1.1, None), ("bfloat16", 1.1, None), ("bfloat16", 0.5, "float32")],
)
def test_the_advice_names_the_faster_precision(precision, gain, better):
    sentence = bfloat16.advice(precision, {"float32": 1e11, "bfloat16": gain * 1e11})
    assert f"--precision {better} " in sentence if better else sentence is None


@pytest.mark.slow
def test_the_stand_in_is_measured_as_not_worthwhile():
    assert bfloat16.advice("float32", bfloat16.matmul_rates(CpuKernels(1, AVX2_SHAPE))) is None
