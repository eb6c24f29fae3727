"""How the kernels divide a step over the threads of a large node, counted on the machine code itself.

Each thread's part runs alone, with an input that holds its number. So the output shows who computed what.
"""

import ctypes

import numpy as np
import pytest

from mpitrain.kernels import Attention, Segments
from mpitrain.kernels.cpu import CpuKernels
from mpitrain.kernels.cpu.arguments import pattern

THREADS = 64
ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


@pytest.fixture(scope="module")
def kernels():
    kernels = CpuKernels(1)
    kernels.threads = THREADS
    kernels.pool.threads = THREADS
    kernels.pool.reserve(kernels.pool.scratch_size + 1)
    return kernels


def in_turn(kernels, stamp):
    """From now on, a call's parts run one after another, and `stamp` holds the running one's number."""

    def launch(job, _, parts):
        for part in range(parts):
            stamp[...] = part
            ENTRY(job[0])(job, part)

    kernels.pool.launch = launch


def zeros(*shape):
    return np.zeros(shape, np.float32)


def by_thread(owners, weights=None):
    return np.bincount(np.rint(owners).astype(int).ravel(), weights, THREADS)


def matmul_work(kernels, a, b):
    """The multiplications of each thread. No thread's block depends on the depth, so one term of each sum is enough."""
    out, bias, (rows, depth) = zeros(len(a), b.shape[1]), zeros(b.shape[1]), a.shape
    in_turn(kernels, bias)
    parts = kernels.matmul_parts(rows, depth, b.shape[1])
    kernels.run("matmul", parts, out, a[:, :1], b[:1], bias, False, False, False)
    return by_thread(out) * depth


def linear_work(kernels, rows, inputs, outputs):
    x, weight, dy = zeros(rows, inputs), zeros(outputs, inputs), zeros(rows, outputs)
    return [matmul_work(kernels, a, b) for a, b in [(x, weight.T), (dy, weight), (dy.T, x)]]


def attention_work(kernels, lengths, heads, key_heads, causal):
    """Both passes share the queries alike. Together they have seven products, at a head width of 64."""
    lengths = np.array(lengths, np.int32)
    starts, rows = lengths.cumsum(dtype=np.int32) - lengths, lengths.sum()
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    segments = Segments(np.stack([starts, lengths] * 2, 1), positions, lengths.max(), lengths.max())
    q, out, k, v = (zeros(rows, count * 16) for count in (heads, heads, key_heads, key_heads))
    in_turn(kernels, v)
    kernels.attend(out, zeros(rows, heads), q, k, v, segments, Attention(16, 1.0, causal))
    seen = positions + 1 if causal else lengths.repeat(lengths)
    return by_thread(out[:, ::16], seen.repeat(heads)) * 7 * 64


def imbalance(calls):
    """Threads meet after every call, so each call takes as long as its busiest thread."""
    return sum(work.max() for work in calls) / sum(work.mean() for work in calls)


def test_one_long_sequence_of_smollm2_keeps_64_threads_busy(kernels):
    attention = attention_work(kernels, [2048], heads=9, key_heads=3, causal=True)
    layer = [attention]
    for inputs, outputs in (576, 960), (576, 576), (576, 3072), (1536, 576):
        layer += linear_work(kernels, 2048, inputs, outputs)
    step = 30 * layer + 4 * linear_work(kernels, 512, 576, 49_152)
    print(f"attention {imbalance([attention]):.3f}, a step {imbalance(step):.3f}")
    assert imbalance([attention]) < 1.1 and imbalance(step) < 1.1


def test_sentences_of_base_keep_64_threads_busy(kernels):
    lengths = np.random.default_rng(0).integers(3, 60, 128)
    rows = lengths.sum()
    square, feed = linear_work(kernels, rows, 512, 512), linear_work(kernels, rows, 512, 2048)
    feed += linear_work(kernels, rows, 2048, 512)
    own = [*linear_work(kernels, rows, 512, 1536), *square, *feed]
    cross = [*linear_work(kernels, rows, 512, 1024), *square, *square]
    attention = [attention_work(kernels, lengths, 8, 8, causal) for causal in (False, False, True)]
    step = 6 * (2 * own + cross + attention) + 8 * linear_work(kernels, 512, 512, 32_000)
    print(f"a step {imbalance(step):.3f}")
    assert imbalance(step) < 1.1


def test_one_querys_keys_keep_64_threads_busy(kernels):
    """The values of each thread's keys hold its number, so those of a span show who took it."""
    spans, keys = zeros(128, 16), zeros(8192, 16)
    values = keys.copy()
    segments = Segments(np.int32([[0, 1, 0, 8192]]), np.int32([8191]), 1, 8192)
    in_turn(kernels, values)
    visible = pattern(segments, Attention(16, 1.0, causal=True))
    kernels.run("attend_by_span", THREADS, spans, zeros(128, 1), zeros(1, 16), keys, values, *visible)
    assert (by_thread(spans[:, 0]) == 2).all()


@pytest.mark.parametrize("threads", [2, 7, 64])
def test_threads_that_share_a_head_give_one_threads_attention(threads):
    def both_passes(kernels):
        q, dout, k, v = np.random.default_rng(0).standard_normal((4, 523, 64), np.float32)
        k, v = k[:, :32], v[:, :32]
        table = np.int32([[0, 500, 0, 500], [500, 23, 500, 23]])
        segments = Segments(table, np.int32([*range(500), *range(23)]), 500, 500)
        out, dq, dk, dv = (np.full(x.shape, np.nan, np.float32) for x in (q, q, k, v))
        lse, attention = zeros(523, 4), Attention(16, 0.25, causal=True)
        kernels.attend(out, lse, q, k, v, segments, attention)
        kernels.attend_backward(dq, dk, dv, None, dout, out, lse, q, k, v, segments, attention)
        return np.hstack([out, lse, dq]), np.hstack([dk, dv])

    by_query, by_key = both_passes(CpuKernels(threads))
    expected_by_query, expected_by_key = both_passes(CpuKernels(1))
    np.testing.assert_array_equal(by_query, expected_by_query)
    np.testing.assert_allclose(by_key, expected_by_key, atol=2e-5, equal_nan=False)
