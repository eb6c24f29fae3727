"""The reference kernels under the real cache of graphs: a device's control flow, with float64's accuracy."""

import functools

import numpy as np

from mpitrain.kernels import Kernels
from mpitrain.kernels.cuda.graphs import GraphCache
from mpitrain.kernels.reference import ReferenceKernels


class ReplayingKernels(ReferenceKernels):
    """As in a CUDA graph, a replay repeats the captured calls on the captured buffers, and runs no other Python."""

    on_device = True
    memory_bytes = 1 << 34

    def __init__(self):
        super().__init__()
        self.graphs, self.captured = GraphCache(self), None
        self.replays = 0
        """Of graphs that hold a matmul, and so belong to a unit's pass."""
        self.replay, self.between_graphs, self.drop_graphs = self.graphs.replay, self.graphs.between, self.graphs.clear
        for name in (*Kernels.__abstractmethods__, "copy", "add", "scale", "place_rows"):
            setattr(self, name, self.capturable(getattr(self, name)))

    def capturable(self, kernel):
        def call(*arguments, **options):
            if self.captured is None:
                kernel(*arguments, **options)
            else:
                self.graphs.count_launch()
                self.captured.append(functools.partial(kernel, *arguments, **options))

        return call

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        calls, self.captured = self.captured, None

        def run():
            self.replays += any(call.func.__name__ == "matmul" for call in calls)
            for call in calls:
                call()

        return run

    def empty(self, count, dtype):
        assert self.captured is None, "a step that is captured allocates nothing"
        return np.full(count * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype)  # NaN, until it is written

    def upload(self, out, values):
        self.graphs.refuse_in_capture("an upload")
        super().upload(out, values)

    def download(self, x):
        self.graphs.refuse_in_capture("a download")
        return x

    def capacity(self, rows):
        return rows + -rows % 128
