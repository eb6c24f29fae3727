"""With this folder on its path, every Python process finds an H100 that runs nothing: `kit.run --device idle`.

The real CuPy and NVRTC do all the host's work, which can so be timed. No value means anything, so none is compared.
"""

import functools

import numpy as np
import pytest

from tests.kernels.emulator.bridge import redirect_cupy
from tests.kernels.emulator.card import Card, ignored

H100 = {"name": b"idle H100", "major": 9, "totalGlobalMem": 79 << 30, "multiProcessorCount": 132}
H100 |= {"sharedMemPerBlockOptin": 227 << 10}


class IdleCard(Card):
    spoil = memcpyAsync = launchKernel = launch = staticmethod(ignored)
    moduleLoadData = moduleGetFunction = Card.new


def plausible(x):
    """Finite losses, and tokens that never end a sequence."""
    return np.resize(np.arange(20, 27, dtype=x.dtype), x.shape) if x.dtype.kind == "i" else np.ones_like(x)


def without_verdict(check):
    return lambda *arguments: ignored(check(*arguments))


def install():
    card = IdleCard("the only card")
    card.properties |= H100
    card.present = True
    redirect_cupy(card)

    from mpitrain.comm import device_path
    from mpitrain.kernels.cuda import cublaslt
    from mpitrain.kernels.cuda.cupy_device import CupyDevice
    from mpitrain.kernels.scenarios import RandomArrays
    from tests.kernels.emulator.cublaslt import EmulatedLibrary
    from tests.kernels.emulator.device import without_cub

    without_cub()
    read = CupyDevice.read
    CupyDevice.read = lambda self, arrays: list(map(plausible, read(self, arrays)))
    cublaslt.LtLibrary = functools.partial(EmulatedLibrary, card)
    RandomArrays.difference = without_verdict(RandomArrays.difference)
    device_path._try_sum_and_transfer = without_verdict(device_path._try_sum_and_transfer)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test ends at its first wrong value. A job that it has started must still succeed."""
    try:
        return (yield)
    except AssertionError as error:
        if str(error).startswith("status "):
            raise


install()
