"""What the CPU back end promises beyond the contract."""

import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mpitrain.kernels import Attention, Segments
from mpitrain.kernels.cpu import CpuKernels


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(4)


def values(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def product(kernels, a, b):
    out = np.empty((len(a), b.shape[1]), np.float32)
    kernels.matmul(out, a, b)
    return out


@pytest.mark.parametrize("rows, width", [(3, 2000), (40, 2000), (200, 2000), (500, 500), (2000, 20)])
def test_threads_change_no_bit_of_a_product(cpu, rows, width):
    a, b = values(rows, 300), values(width, 300).T
    np.testing.assert_array_equal(product(cpu, a, b), product(CpuKernels(1), a, b))


def test_callers_on_several_threads_do_not_disturb_each_other(cpu):
    pairs = [(values(100 + i, 200), values(200, 150)) for i in range(12)]
    expected = [product(cpu, *pair) for pair in pairs]
    with ThreadPoolExecutor(3) as callers:
        assert all(map(np.array_equal, callers.map(lambda pair: product(cpu, *pair), pairs), expected))


def test_workers_wake_after_sleeping_and_end_with_their_kernels():
    before, kernels, a = set(threading.enumerate()), CpuKernels(3), values(200, 200)
    workers = set(threading.enumerate()) - before
    time.sleep(0.2)
    np.testing.assert_allclose(product(kernels, a, a), a @ a, atol=1e-3)
    del kernels
    gc.collect()
    assert [worker.is_alive() for worker in workers] == [False, False]


def test_arrays_that_native_code_would_misread_are_refused(cpu):
    total = np.zeros(4, np.float32)
    with pytest.raises(TypeError, match="float32"):
        cpu.sum_rows(total, np.ones((3, 4)))
    with pytest.raises(ValueError, match="gaps"):
        cpu.sum_rows(total, values(3, 8)[:, ::2])
    with pytest.raises(ValueError, match="does not give"):
        cpu.matmul(values(3, 4), values(3, 5), values(6, 4))
    assert not total.any()


def test_the_exponential_is_accurate_to_the_last_places(cpu):
    logits = np.linspace(-80, 0, 100_001, dtype=np.float32)[None]
    expected = np.exp(logits.astype(float))
    cpu.loss_backward(
        logits, np.zeros(1, np.float32), np.array([5], np.int32), 6, np.eye(1, 3, dtype=np.float32), np.ones(1)
    )
    np.testing.assert_allclose(logits, expected, rtol=5e-7)


@pytest.mark.parametrize("head_width", [64, 96, 128])
def test_both_passes_of_attention_round_huge_scores_alike(cpu, head_width):
    """Each query then attends to a single key, so the values' gradients add up to the outputs'."""
    q, k, v, dout = values(4, 300, head_width) * np.float32([1000, 1000, 1, 1])[:, None, None]
    out, dq, dk, dv = np.empty((4, 300, head_width), np.float32)
    lse = np.empty((300, 1), np.float32)
    segments = Segments(np.int32([[0, 300, 0, 300]]), np.arange(300, dtype=np.int32), 300, 300)
    attention = Attention(head_width, head_width**-0.5, causal=True)
    cpu.attend(out, lse, q, k, v, segments, attention)
    cpu.attend_backward(dq, dk, dv, None, dout, out, lse, q, k, v, segments, attention)
    np.testing.assert_allclose(dv.sum(0), dout.sum(0), atol=1e-4)


def test_the_callers_arithmetic_keeps_its_denormals(cpu):
    product(cpu, values(4, 4), values(4, 4))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_a_warm_start_needs_no_numba_and_exits_cleanly(cpu):
    script = "import sys, mpitrain.kernels.cpu as c; k = c.CpuKernels(2); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=200).returncode == 0


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_workers_that_wait_for_a_core_change_no_bit():
    a, cores = values(200, 200), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        crowded = CpuKernels(8)
        results = [product(crowded, a, a) for _ in range(50)]
    finally:
        os.sched_setaffinity(0, cores)
    assert (np.stack(results) == product(CpuKernels(1), a, a)).all()
