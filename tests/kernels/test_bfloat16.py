"""Matmuls in bfloat16 on a CPU. oneMKL emulates the instructions where they are missing, so this runs on any x86."""

import ml_dtypes
import numpy as np
import pytest

from mpitrain.doctor import precision
from mpitrain.kernels.cpu.bfloat16 import Bfloat16Kernels, mkl_path
from tests import tiny
from tests.kernels.bench import Bench

needs_mkl = pytest.mark.skipif(not mkl_path(), reason="needs the extra bfloat16")


@pytest.fixture(scope="module", params=[1, 3], ids="{}-threads".format)
def kernels(request):
    return Bfloat16Kernels(request.param)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


@needs_mkl
@pytest.mark.parametrize(
    ("m", "n", "k"), [(0, 8, 8), (8, 9, 0), (1, 1, 1), (1, 300, 64), (67, 45, 131), (1100, 70, 1030), (40, 3200, 33)]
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
    list(make.contents())  # checks the fences


@needs_mkl
def test_ties_round_to_even_and_nan_stays_nan(kernels):
    column = np.array([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7FFFFFFF, 0xFF800001], np.uint32).view(np.float32)[:, None]
    out = np.empty_like(column)
    kernels.matmul(out, column, np.ones((1, 1), np.float32))
    np.testing.assert_array_equal(out[:, 0], [1, 1 + 2**-6, np.inf, np.nan, np.nan])


@needs_mkl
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


@needs_mkl
def test_the_doctor_times_both_precisions():
    rates = precision.probe()["rates"]
    assert rates["float32"] > 0 and rates["bfloat16"] > 0


def test_without_the_library_a_run_says_how_to_get_it(solo, corpora, tmp_path, without_mkl, capfd):
    tiny.train(solo, corpora, tmp_path, layout={"precision": "bfloat16"}, steps=1)
    assert "pip install 'mpitrain[bfloat16]'" in "".join(capfd.readouterr())
