"""Joins the CUDA back end, through CuPy, to a card."""

import functools

import cupy

from mpitrain.kernels.cuda import cublaslt, cupy_device
from tests.kernels.emulator.compiler import launching
from tests.kernels.emulator.cublaslt import EmulatedLibrary


class WatchedDevice(cupy_device.CupyDevice):
    """Tells the emulator what a driver cannot know: where an array ends, and that a new one holds nothing."""

    def __init__(self, card, index):
        self.card = card
        super().__init__(index)

    def empty(self, count, dtype):
        x = super().empty(count, dtype)
        if not self.stream.is_capturing():
            self.card.later(self.stream.ptr, self.card.spoil, x.data.ptr, x.nbytes)
        return x

    def compile(self, source):
        find = super().compile(source)
        return lambda name: functools.partial(self.launch, find(name))

    def launch(self, kernel, grid, threads, shared, arguments):
        launching.arguments, launching.values = arguments, list(map(self.encode, arguments))
        try:
            kernel(grid, threads, shared, arguments)
        finally:
            del launching.arguments


def without_cub():
    """CUB's sums are compiled into CuPy, and reach the real runtime directly."""
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])


def load_source(source, *_, **__):
    """Stands for NVRTC: the card compiles for itself."""
    module = cupy.cuda.function.Module()
    module.load(source.encode())
    return module


def join_back_end(card):
    without_cub()
    cupy.cuda.compiler._compile_module_with_cache = load_source
    cublaslt.LtLibrary = functools.partial(EmulatedLibrary, card)
    cupy_device.CupyDevice = functools.partial(WatchedDevice, card)
