"""A device that runs nothing and touches no memory, so that full-sized models can be counted on any machine."""

import mmap
import weakref
from dataclasses import dataclass

import numpy as np

from mpitrain.kernels.cuda.device import Device

MAP_NORESERVE = 0x4000


@dataclass
class Counts:
    launches: int = 0
    """Kernels and matmuls outside graphs."""
    graph_launches: int = 0
    captures: int = 0
    waits: int = 0
    downloaded: int = 0
    """Bytes."""


class CountingDevice(Device):
    name = "counting GPU"
    memory_bytes = 80 << 30
    multiprocessors = 132
    shared_bytes = 227 << 10

    def __init__(self):
        self.counts = Counts()
        self.live_bytes = self.peak_bytes = 0
        self.capturing = False

    def empty(self, count, dtype):
        size = count * dtype.itemsize
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(pages, self.free, size)
        return np.frombuffer(pages, np.uint8, size).view(dtype)

    def free(self, size):
        self.live_bytes -= size

    def address(self, x):
        return x.ctypes.data

    def write(self, out, raw):
        pass

    def transfer(self, x, pinned, to_host, after):
        pass

    def mark(self):
        pass

    def follow(self, mark):
        pass

    def read(self, arrays):
        self.synchronize()
        self.counts.downloaded += sum(x.nbytes for x in arrays)
        return [np.ones(x.shape, x.dtype) for x in arrays]

    def synchronize(self):
        self.counts.waits += 1

    def compile(self, source):
        return lambda name: self.launch

    def launch(self, *arguments):
        if not self.capturing:
            self.counts.launches += 1

    def gemm(self, *arguments):
        self.launch()
        return True

    def begin_capture(self):
        self.capturing = True

    def end_capture(self):
        self.capturing = False
        self.counts.captures += 1
        return self.launch_graph

    def launch_graph(self):
        self.counts.graph_launches += 1
