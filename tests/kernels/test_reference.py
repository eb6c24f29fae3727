"""Holds the reference's newer formulas to PyTorch. The model's tests cover the others, through Transformers."""

import numpy as np
import pytest

from mpitrain.kernels import Adam, AdamRange, Attention, Segments
from mpitrain.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="oracle: needs PyTorch")


def assert_equal(found, tensors):
    for ours, theirs in zip(found, tensors, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy().reshape(ours.shape), atol=1e-12)


def test_head_norm(torch):
    kernels, random = ReferenceKernels(), np.random.default_rng(0)
    (x, dy), weight = random.normal(size=(2, 5, 12)), random.normal(size=4)
    out, dx, dweight, inverse_rms = np.empty_like(x), np.empty_like(x), np.zeros(4), np.empty((5, 3))
    kernels.head_norm(out, inverse_rms, x, weight, 1e-3)
    kernels.head_norm_backward(dx, dweight, dy, x, inverse_rms, weight)
    inputs = [torch.tensor(values, requires_grad=True) for values in (x, weight)]
    normed = torch.nn.functional.rms_norm(inputs[0].view(5, 3, 4), [4], inputs[1], 1e-3).view(5, 12)
    assert_equal([out, dx, dweight], [normed, *torch.autograd.grad(normed, inputs, torch.tensor(dy))])


def test_sliding_window(torch):
    kernels, (q, k, v, dout) = ReferenceKernels(), np.random.default_rng(0).normal(size=(4, 9, 4))
    segments, attention = Segments(np.array([[0, 9, 0, 9]]), np.arange(9), 9, 9), Attention(4, 0.5, True, window=3)
    (out, dq, dk, dv), lse = np.empty((4, 9, 4)), np.empty((9, 1))
    kernels.attend(out, lse, q, k, v, segments, attention)
    kernels.attend_backward(dq, dk, dv, None, dout, out, lse, q, k, v, segments, attention)
    inputs = [torch.tensor(values, requires_grad=True) for values in (q, k, v)]
    three_diagonals = torch.ones(9, 9, dtype=torch.bool).tril().triu(-2)
    mixed = torch.nn.functional.scaled_dot_product_attention(*inputs, three_diagonals)
    assert_equal([out, dq, dk, dv], [mixed, *torch.autograd.grad(mixed, inputs, torch.tensor(dout))])


def test_a_range_of_adamw_scales_its_learning_rate(torch):
    weights, gradient = np.random.default_rng(0).normal(size=(2, 6))
    theirs = torch.tensor(weights, requires_grad=True)
    theirs.grad = torch.tensor(gradient)
    torch.optim.AdamW([theirs], lr=0.3 * 0.1, betas=(0.9, 0.98), eps=1e-9, weight_decay=0.5 * 2).step()
    only = AdamRange(weights, None, np.zeros(6), np.zeros(6), gradient, decay_from=0, lr_scale=0.3, decay_scale=2)
    ReferenceKernels().adamw_ranges((only,), Adam(0.1, 0.9, 0.98, 1e-9, 0.5, 1, 1.0))
    assert_equal([weights], [theirs])
