"""An emulated GPU under the real CuPy: the CUDA back end's own sources and launch code, run on the host.

CuPy's arrays, pools, streams, graphs and checks are its own, and so are cuBLASLt's descriptors. The stand-ins for the
runtime, the matmuls and NCCL follow the manuals, so this finds slips, not misreadings. It says nothing of speed.
"""

import functools
import importlib.util
import shutil

import pytest

from mpitrain.comm import launcher


def can_emulate():
    return bool(importlib.util.find_spec("cupy") and shutil.which("g++"))


@functools.cache
def redirected():
    """The card that CuPy talks to from now on. This must come before CuPy's import."""
    from tests.kernels.emulator.bridge import redirect_cupy
    from tests.kernels.emulator.card import Card

    card = Card(f"card {launcher.launch().rank}")
    redirect_cupy(card)
    return card


@functools.cache
def emulated_card():
    """This process's one card. `--device cuda` finds it while `present` is set, as the fixture `card` does."""
    if not can_emulate():
        pytest.skip("oracle: the emulated GPU needs g++ and CuPy, from the cuda13 or cuda12 extra")
    card = redirected()
    from tests.kernels.emulator.device import join_back_end

    join_back_end(card)
    return card


def emulated_kernels(precision):
    from mpitrain.kernels.cuda.kernels import DeviceKernels

    emulated_card()
    from mpitrain.kernels.cuda.cupy_device import CupyDevice

    return DeviceKernels(precision, CupyDevice(0))
