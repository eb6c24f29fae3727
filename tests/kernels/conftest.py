import functools
import os
from contextlib import nullcontext

import numpy as np
import pytest

from mpitrain.kernels.cpu import CpuKernels
from mpitrain.kernels.cpu.target import Target
from mpitrain.kernels.reference import ReferenceKernels
from tests.kernels.bench import Bench
from tests.kernels.foreign import arm_kernels

OTHER_LANES = sorted({4, 8, 16} - {Target.host().lanes})
BACK_ENDS = [
    pytest.param(("cpu", 1), id="cpu"),
    pytest.param(("cpu", 3), id="cpu-3-threads"),
    pytest.param(("bitwise", 3), id="cpu-bitwise", marks=pytest.mark.slow),
    *(pytest.param(("lanes", n), id=f"cpu-{n}-lanes", marks=pytest.mark.slow) for n in OTHER_LANES),
    *[pytest.param(("arm", 2), id="arm", marks=pytest.mark.slow)] * ("MPITRAIN_ARM" in os.environ),
    *(
        pytest.param(("cuda", precision), id=f"cuda-{precision}", marks=pytest.mark.gpu)
        for precision in ("float32", "bfloat16", "float16")
    ),
    *(
        pytest.param(("emulated", precision), id=f"emulated-{precision}", marks=pytest.mark.slow)
        for precision in os.environ.get("MPITRAIN_EMULATE", "float16").split()
    ),
]


@functools.cache
def bitwise_kernels(threads):
    kernels = CpuKernels(threads)
    kernels.bitwise = True
    return kernels


def is_off_diagonals(item):
    """The diagonals of a test's table of cases have every value of each parameter."""
    places, lengths = [], []
    for mark in item.iter_markers("parametrize"):
        names, cases = [name.strip() for name in mark.args[0].split(",")], list(mark.args[1])
        own = tuple(item.callspec.params[name] for name in names)
        places.append([tuple(case) if names[1:] else (case,) for case in cases].index(own))
        lengths.append(len(cases))
    return len(places) > 1 and sum(places) % min(lengths) > 0


def pytest_collection_modifyitems(config, items):
    """The emulator is slow, so it runs whole tables only where MPITRAIN_EMULATE asks for it."""
    if "MPITRAIN_EMULATE" not in os.environ:
        spared = {item for item in items if "test_contract" in item.nodeid and "[emulated-" in item.name}
        spared = set(filter(is_off_diagonals, spared))
        config.hook.pytest_deselected(items=list(spared))
        items[:] = [item for item in items if item not in spared]


@pytest.fixture(scope="session", params=BACK_ENDS)
def kernels(request, tmp_path_factory):
    device, setting = request.param
    with arm_kernels(tmp_path_factory.mktemp("arm"), setting, False) if device == "arm" else nullcontext() as arm:
        yield arm or back_end(device, setting)


def back_end(device, setting):
    if device == "cpu":
        return CpuKernels(setting)
    if device == "bitwise":
        return bitwise_kernels(setting)
    if device == "lanes":  # the vector shapes of NEON, AVX2 and AVX-512, which LLVM maps onto this processor
        return CpuKernels(2, Target.host()._replace(lanes=setting, registers=16 if setting == 8 else 32))
    if device == "emulated":
        from tests.kernels.emulator import emulated_kernels

        return emulated_kernels(setting)
    from mpitrain.kernels.cuda import CudaKernels, gpu_count

    if not gpu_count():
        pytest.skip("needs CuPy and a GPU")
    return CudaKernels(setting)


@pytest.fixture
def agree(kernels):
    """Runs a scenario on the reference and on the back end, and compares every array it made."""
    repeater = bitwise_kernels(1) if kernels.bitwise else kernels

    def run(scenario, *arguments):
        expected, found, again = Bench(ReferenceKernels(kernels.dtype)), Bench(kernels), Bench(repeater)
        with np.errstate(all="ignore"):
            scenario(expected.kernels, expected, *arguments)
        scenario(kernels, found, *arguments)
        found.assert_close(expected)
        scenario(repeater, again, *arguments)
        again.assert_same_bits(found)

    return run
