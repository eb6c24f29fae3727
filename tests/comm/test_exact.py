"""`all_reduce(exact=True)`, against Python's fractions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from mpitrain.comm import CommError
from mpitrain.comm.algorithms import exact


def terms_of(ranks, dtype, count=120):
    """[ranks, count]: any finite bits, then terms that cancel, terms of like size, and sums just off a tie."""
    chance, info = np.random.default_rng(ranks), ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        wild = chance.integers(0, 256, (ranks, count * info.bits // 8), np.uint8).view(dtype).astype(np.float64)
    wild[~np.isfinite(wild)] = 0
    cancelling = np.vstack([wild[:-1], -wild[:1]])
    ties = np.zeros((ranks + 2, 4))
    ties[:3] = np.outer([1, info.eps / 2, info.smallest_subnormal], np.ones(4))
    ties *= np.resize([[1, -1, 1, -1], [1, -1, 1, -1], [1, -1, -1, 1]], ties.shape)
    return np.hstack([wild, cancelling, chance.normal(size=wild.shape), ties[:ranks]]).astype(dtype)


def rounded(total, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = abs(total.numerator).bit_length() - total.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    nearest = round(total / unit) * unit
    return float(nearest) if abs(nearest) <= float(info.max) else np.inf if total > 0 else -np.inf


def true_sums(terms):
    totals = (sum(map(Fraction, column)) for column in terms.astype(np.float64).T.tolist())
    return np.array([rounded(total, terms.dtype) for total in totals]).astype(terms.dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_sum_is_the_true_one_rounded_once(comm, dtype, monkeypatch):
    monkeypatch.setattr(exact, "PIECE", 120)
    terms = terms_of(comm.size, dtype)
    for rank in comm.rank, -1 - comm.rank:
        comm.all_reduce(x := terms[rank].copy(), exact=True)
        np.testing.assert_array_equal(x.astype(np.float64), true_sums(terms).astype(np.float64))


def test_with_every_algorithm_and_in_a_list(each):
    terms = terms_of(each.size, np.float32, 10)
    arrays = [terms[each.rank].copy(), terms[each.rank].copy().view(np.complex64), np.arange(3), np.empty(0)]
    each.all_reduce(arrays, exact=True, wait=False).wait()
    for x in arrays[:2]:
        np.testing.assert_array_equal(x.view(np.float32), true_sums(terms))
    np.testing.assert_array_equal(arrays[2], each.size * np.arange(3))


def test_infinities_nan_zeros_and_the_mean(several):
    first, last = several.rank == 0, several.rank == several.size - 1
    x = np.array([np.inf if first else 1e308, np.inf if first else -np.inf, np.nan if last else 1, 0, 3 * first])
    several.all_reduce(x, "mean", exact=True)
    np.testing.assert_array_equal(x, [np.inf, np.nan, np.nan, 0, 3 / several.size])
    several.all_reduce(zeros := np.zeros(2), exact=True)
    assert not zeros.any()


def test_on_a_gpu(several, cupy):
    terms = terms_of(several.size, np.float32, 10)
    several.all_reduce(x := cupy.asarray(terms[several.rank]), exact=True)
    np.testing.assert_array_equal(x.get(), true_sums(terms))


def test_what_cannot_be_exact_is_refused(several):
    with pytest.raises(CommError, match="exact sum"):
        several.all_reduce(np.ones(3), exact=several.rank == 0)
    with pytest.raises(CommError, match="convert the array to float64"):
        several.all_reduce(np.ones(3, np.longdouble), exact=True)
