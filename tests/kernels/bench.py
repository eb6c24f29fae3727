"""A scenario's arrays, each between fences that no kernel may change."""

import numpy as np

from mpitrain.kernels.scenarios import RandomArrays

FENCE = 128


class Bench(RandomArrays):
    def __init__(self, kernels):
        super().__init__(kernels)
        self.fenced = []

    def empty(self, count, dtype):
        self.fenced.append(self.kernels.empty(count + 2 * FENCE, dtype))
        self.kernels.upload(self.fenced[-1], np.full(count + 2 * FENCE, 77, dtype))
        return self.fenced[-1][FENCE : FENCE + count]

    def read(self, x):
        return np.array(self.kernels.download(x))

    def check_fences(self):
        for number, values in enumerate(map(self.read, self.fenced)):
            assert (values[:FENCE] == 77).all(), f"wrote before array {number}"
            assert (values[-FENCE:] == 77).all(), f"wrote after array {number}"

    def assert_close(self, other):
        self.check_fences()
        assert self.difference(other) is None

    def assert_same_bits(self, other):
        for number, (found, expected) in enumerate(zip(self.fenced, other.fenced, strict=True)):
            assert self.read(found).tobytes() == other.read(expected).tobytes(), f"array {number} is not repeatable"
