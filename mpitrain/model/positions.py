"""The fixed tables behind sinusoidal, rotary and relative positions."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from mpitrain.config import ModelConfig
from mpitrain.kernels import Array, Kernels


def sinusoids(length: int, width: int, base: float = 10000.0) -> np.ndarray:
    """All sines, then all cosines."""
    angles = np.arange(length)[:, None] / base ** (np.arange(0, width, 2) / width)
    return np.hstack([np.sin(angles), np.cos(angles)])


def relative_buckets(buckets: int, reach: int, causal: bool) -> np.ndarray:
    """T5's bucket for each key position - query position: exact when near, logarithmic when far."""
    offsets = np.arange(-reach, reach + 1)
    each_way = buckets if causal else buckets // 2
    distance = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = each_way // 2
    far = np.log(np.maximum(distance, 1) / exact) / np.log(reach / exact) * (each_way - exact)
    # Whole numbers come out a rounding error short at distances such as 16 and 64.
    bucket = np.where(distance < exact, distance, np.minimum(exact + (far + 1e-9).astype(int), each_way - 1))
    return bucket if causal else bucket + each_way * (offsets > 0)


class PositionTables:
    """Made on first use, and kept on the device."""

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        self.config, self.kernels = config, kernels
        self.made: dict[Hashable, Array] = {}

    def sinusoidal(self, length: int) -> Array:
        return self._table(sinusoids, self.kernels.dtype, 1 << length.bit_length(), self.config.width)

    def rotary(self, length: int) -> Array:
        shape = 1 << length.bit_length(), self.config.head_size
        return self._table(sinusoids, self.kernels.sum_dtype, *shape, self.config.rotary_base)

    def relative(self, causal: bool) -> Array:
        config = self.config
        return self._table(relative_buckets, np.int32, config.relative_buckets, config.relative_distance, causal)

    def _table(self, make: Callable[..., np.ndarray], dtype: Any, *arguments: Any) -> Array:
        if (key := (make, *arguments)) not in self.made:
            values = make(*arguments)
            self.made[key] = self.kernels.empty(values.size, dtype).reshape(values.shape)
            self.kernels.upload(self.made[key], values)
        return self.made[key]
