"""AMX, and all of the Arm kernels. `MPITRAIN_ARM=1` also takes the latter through the whole contract, in minutes."""

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from mpitrain.errors import MpitrainError
from mpitrain.kernels import scenarios
from mpitrain.kernels.cpu import CpuKernels, target
from mpitrain.kernels.cpu.check import check_products
from mpitrain.kernels.cuda.check import CHECKS
from mpitrain.kernels.reference import ReferenceKernels
from tests.kernels import test_bfloat16
from tests.kernels.bench import Bench
from tests.kernels.foreign import amx_kernels, arm_kernels


@pytest.fixture(scope="module", params=["AMX", "BFMMLA"])
def unit(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with amx_kernels(folder, 3) if request.param == "AMX" else arm_kernels(folder, 3, bfloat16=True) as kernels:
        assert request.param in kernels.description
        yield kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "n", "k"), [(8, 9, 0), (1, 1, 1), (33, 65, 31), (170, 20, 35), (7, 590, 33), (5, 9, 1031)]
)
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_only_the_operands_are_rounded(unit, m, n, k, flip_a, flip_b):
    test_bfloat16.test_only_the_operands_are_rounded(unit, m, n, k, flip_a, flip_b)


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_narrow_weights_are_right_after_a_product_that_was_nan(unit, order):
    """A tile reads beyond its operands, where the earlier ones still lie."""
    a, b = (np.random.default_rng(0).integers(-8, 9, shape).astype(np.float32) for shape in [(165, 34), (34, 22)])
    out, nan = np.empty((165, 22), np.float32), np.full((165, 165), np.nan, np.float32)
    unit.matmul(out, nan.T, nan[:, :22])
    unit.matmul(out, a.copy(order), b.astype(ml_dtypes.bfloat16, order))
    np.testing.assert_array_equal(out, a @ b)


@pytest.mark.slow
def test_attention_is_rounded_and_follows_float32(unit):
    test_bfloat16.test_long_attention_is_rounded_and_follows_float32(unit, 90, 10, 0)


@pytest.mark.slow
def test_every_kernel_runs_on_arm_in_float32(tmp_path):
    decoding = scenarios.attention, scenarios.AttentionCase([(1, 150), (1, 3)], causal=True), "plain"
    with arm_kernels(tmp_path, 2, bfloat16=False) as kernels:
        for scenario, *arguments in [*CHECKS.values(), decoding]:
            found, expected = Bench(kernels), Bench(ReferenceKernels(kernels.dtype))
            for make in found, expected:
                with np.errstate(all="ignore"):
                    scenario(make.kernels, make, *arguments)
            found.assert_close(expected)


def test_a_unit_that_drops_a_term_is_refused(monkeypatch):
    kernels = CpuKernels(bfloat16=True)
    check_products(kernels)
    right = kernels.matmul
    monkeypatch.setattr(kernels, "matmul", lambda out, a, b: right(out, a[:, :-1], b[:-1]))
    with pytest.raises(MpitrainError, match="--precision float32"):
        check_products(kernels)


@pytest.mark.parametrize(("permitted", "expected"), [(True, "AMX"), (False, "")])
def test_amx_is_used_only_with_the_systems_permission(monkeypatch, permitted, expected):
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap({"avx512f": True, "amx-bf16": True}))
    monkeypatch.setattr(target, "may_use_amx", lambda: permitted)
    assert target.Target.host().matrix_unit == expected
