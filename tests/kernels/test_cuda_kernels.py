"""The CUDA kernels' own edges, beyond the contract suite: on the emulator, and with `-m gpu` on a GPU."""

from itertools import pairwise

import numpy as np
import pytest

from mpitrain.kernels import Adam, AdamRange, Attention, Segments, random, scenarios
from mpitrain.kernels.cuda import CudaKernels, gpu_count
from tests.kernels.bench import Bench
from tests.kernels.emulator import emulated_kernels

cases = pytest.mark.parametrize


@pytest.fixture(
    scope="module",
    params=[pytest.param("emulated", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def kernels(request):
    """float16 shares bfloat16's code, and its tolerance is eight times as tight."""
    if request.param == "emulated":
        return emulated_kernels("float16")
    if not gpu_count():
        pytest.skip("needs CuPy and a GPU")
    return CudaKernels("float16")


def test_self_check_passes(kernels):
    kernels.self_check()


@cases("width", [512, 768, 1024, 1001, 8200])
def test_wide_norms(agree, width):
    agree(scenarios.norm, 21, width, True, True)


@cases("head_width, causal", [(64, False), (64, True), (80, True), (136, True)])
def test_attention_around_the_edges_of_tiles(agree, head_width, causal):
    sizes = [(15, 17), (63, 64), (64, 65), (65, 63), (129, 129), (2, 128)]
    agree(scenarios.attention, scenarios.AttentionCase(sizes, 2, 1, head_width, causal), "plain")


@cases("extra", ["plain", "dropout", "bias"])
def test_attention_in_small_tiles(agree, extra):
    sizes = [(32, 32), (0, 0), (17, 31), (16, 16), (3, 0), (0, 9)]
    agree(scenarios.attention, scenarios.AttentionCase(sizes, 2, 2, 64, True), extra)


@cases("extra", ["dropout", "bias"])
def test_attention_with_the_widest_heads(agree, extra):
    agree(scenarios.attention, scenarios.AttentionCase([(70, 70), (3, 9)], 2, 1, 256, True, window=40), extra)


def test_attention_with_heads_too_wide_for_tensor_cores(agree):
    agree(scenarios.attention, scenarios.AttentionCase([(9, 35)], 2, 1, 264, True), "plain")


def test_attention_dropout_masks_are_exact(kernels):
    """With equal scores and an identity for values, the output is the mask."""
    make, size = Bench(kernels), 64
    dropout, zeros = make.dropout(0.25, size, 3), make.array(np.zeros((size, 2 * size)))
    segments = Segments(make.indices([[0, size, 0, size]]), make.indices(np.arange(size)), size, size)
    out, identity = make.blank(size, 2 * size), make.array(np.tile(np.eye(size), 2))
    settings = Attention(size, 1.0, False, dropout)
    kernels.attend(out, make.blank_sums(size, 2), zeros, zeros, identity, segments, settings)
    columns = ((3 + np.arange(2)[:, None]) << random.POSITION_BITS) + np.arange(size)
    kept = random.kept(0.25, int(make.read(dropout.key)[0]), 37, make.read(dropout.token_indices), columns.ravel())
    np.testing.assert_array_equal(make.read(out) != 0, kept)


def test_a_frequent_token(agree):
    @agree
    def _(kernels, make):
        ids = np.where(make.random.random(1500) < 0.7, 5, make.random.integers(0, 70, 1500))
        kernels.embed_backward(make.sums(70, 16), make.values(1500, 16), make.indices(ids), 0, 0.5)


def test_views_at_any_offset_and_stride(agree):
    @agree
    def _(kernels, make):
        kernels.copy(make.values(100)[3:90], make.sums(100)[3:90])
        kernels.add(make.sums(100)[1:50], make.values(100)[6:55])
        kernels.copy(make.values(5, 3, 8)[:, 1:, 2:], make.values(6))
        kernels.copy(make.indices(np.zeros(9)), make.indices(2**31 - 1 - np.arange(9)))
        kernels.upload(part := make.values(4, 9)[:, 2:5], np.arange(3))
        assert make.read(part).tolist() == [[0, 1, 2]] * 4
        kernels.residual(make.values(33)[1:].reshape(4, 8), None, make.values(4, 8), None, None)
        a, b = make.values(4, 16), make.values(16, 8)
        kernels.matmul(make.blank(4, 8), a, b, bias=make.values(9)[1:])
        kernels.matmul(make.blank_sums(4, 8), a, b, bias=make.values(8))
        kernels.logit_statistics(make.blank_sums(3, 4), make.values(3, 64)[:, :57], make.indices([0, 56, 57]), 0)


def test_adamw_gives_a_weight_the_same_bits_in_any_shard(kernels):
    results = []
    for edges in [0, 300], [0, 1, 7, 130, 300]:
        make = Bench(kernels)
        arrays = make.sums(300), make.blank(300), make.sums(300), make.array(np.ones(300), np.float32), make.sums(300)
        for start, stop in pairwise(edges):
            adam = Adam(0.1, 0.9, 0.98, 1e-9, 0.1, 3, 0.7)
            kernels.adamw(AdamRange(*(x[start:stop] for x in arrays), max(0, 100 - start)), adam)
        results.append(make)
    results[0].assert_same_bits(results[1])


def test_a_recording_outlives_the_workspace_that_it_used(kernels):
    make = Bench(kernels)
    total, dy, big = make.array(np.zeros(8), np.float32), make.array(np.ones((40, 8))), make.values(2, 70_000)
    bystanders = []
    for turn in range(4):
        kernels.replay(make, lambda: kernels.sum_rows(total, dy))
        if turn == 1:
            size = len(kernels.launch.scratch)
            kernels.sum_rows(make.sums(70_000), big)
            assert len(kernels.launch.scratch) > size
            bystanders = [kernels.empty(size, np.uint8) for _ in range(3)]  # would get the memory, were it freed
            for x in bystanders:
                kernels.copy(x, None)
    assert make.read(total).tolist() == [160] * 8
    assert not any(make.read(x).any() for x in bystanders)


def test_too_large_an_array_raises_memory_error(kernels):
    with pytest.raises(MemoryError):
        kernels.empty(2 * kernels.memory_bytes, np.uint8)
