"""Puts the emulator on the lazy streams of the transports' stand-in for CuPy, so that the two can be joined.

A kernel runs only once somebody has waited for it, so a missing wait between it and a collective gives a wrong result.
"""

import ctypes

from tests.comm import fake_cupy
from tests.kernels.emulator import Emulator


class DeviceArray(fake_cupy.Array):
    """Adds what the kernels' launch code asks of an array. The host still cannot read it."""

    def __init__(self, cupy, memory):
        super().__init__(cupy, memory)
        self.ctypes, self.ndim, self.strides = memory.ctypes, memory.ndim, memory.strides

    def __len__(self):
        return len(self.memory)

    def reshape(self, *shape):
        return DeviceArray(self.cupy, self.memory.reshape(*shape))

    @property
    def T(self):
        return DeviceArray(self.cupy, self.memory.T)


class StreamedEmulator(Emulator):
    def __init__(self, cupy, monkeypatch):
        super().__init__()
        monkeypatch.setattr(fake_cupy, "Array", DeviceArray)
        self.cupy, self.stream = cupy, cupy.cuda.Stream()
        self.stream.use()
        self.allocated = []
        """CuPy's pool, too, keeps what is dropped while a queued kernel has its address."""

    def empty(self, count, dtype):
        self.allocated.append(super().empty(count, dtype))
        return DeviceArray(self.cupy, self.allocated[-1])

    def enqueue(self, action):
        self.stream.later(action)

    def write(self, out, raw):
        address, content = self.address(out), raw.tobytes()
        self.enqueue(lambda: ctypes.memmove(address, content, len(content)))

    def read(self, arrays):
        self.synchronize()
        return [x.memory.copy() for x in arrays]

    def synchronize(self):
        self.stream.synchronize()
