"""The fixed tables behind sinusoidal, rotary and relative positions, and other constants."""

from collections.abc import Callable, Hashable
from typing import Annotated, Any, NamedTuple

import numpy as np

from mpitrain.config import ModelConfig
from mpitrain.kernels import Accum, Array, Float, Index, Kernels


def sines_and_cosines(angles: np.ndarray) -> np.ndarray:
    return np.hstack([np.sin(angles), np.cos(angles)])


def sinusoids(length: int, config: ModelConfig) -> np.ndarray:
    """[length, width]: all sines, then all cosines."""
    exponents = np.linspace(0, 1, config.width // 2, endpoint=config.sinusoids == "fairseq")
    positions = config.first_sinusoid + np.arange(length)
    return sines_and_cosines(positions[:, None] / 10000.0**exponents)


class Rotary(NamedTuple):
    """One layer's rotary positions (RoPE; Su et al., 2021)."""

    base: float
    scaling: str = "none"
    factor: float = 1.0
    low_frequency: float = 1.0
    high_frequency: float = 4.0
    original_context: int = 0

    @staticmethod
    def of(config: ModelConfig, sliding: bool) -> "Rotary":
        if sliding and config.sliding_rotary_base:
            return Rotary(config.sliding_rotary_base)
        return Rotary(
            base=config.rotary_base,
            scaling=config.rotary_scaling,
            factor=config.rotary_factor,
            low_frequency=config.rotary_low_frequency,
            high_frequency=config.rotary_high_frequency,
            original_context=config.rotary_original_context,
        )

    def table(self, length: int, head_width: int) -> np.ndarray:
        steps_per_radian = self.base ** (np.arange(0, head_width, 2) / head_width)
        if self.scaling == "linear":
            steps_per_radian *= self.factor
        elif self.scaling == "llama3":
            # Columns that turn often in the original context stay, those that turn seldom slow down by the factor.
            turns = self.original_context / (2 * np.pi * steps_per_radian)
            kept = np.interp(turns, [self.low_frequency, self.high_frequency], [0, 1])
            steps_per_radian /= kept + (1 - kept) / self.factor
        return sines_and_cosines(np.arange(length)[:, None] / steps_per_radian)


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
        self.config = config
        self.kernels = kernels
        self.made: dict[Hashable, Array] = {}

    def sinusoidal(self, length: int) -> Annotated[Float, "positions width"]:
        return self._table(sinusoids, self.kernels.dtype, 1 << length.bit_length(), self.config)

    def rotary(self, length: int, rotary: Rotary) -> Annotated[Accum, "positions rotary_width"]:
        return self._table(
            Rotary.table, self.kernels.sum_dtype, rotary, 1 << length.bit_length(), self.config.rotary_width
        )

    def relative(self, causal: bool) -> Annotated[Index, "2*relative_distance+1"]:
        config = self.config
        return self._table(relative_buckets, np.int32, config.relative_buckets, config.relative_distance, causal)

    def constants(self, *row: float) -> Annotated[Accum, "1 count"]:
        """Unlike an upload, this can be asked for while a CUDA graph is recorded."""
        return self._table(np.atleast_2d, self.kernels.sum_dtype, row)

    def filled(self, count: int, value: float) -> Annotated[Float, "count"]:
        return self._table(np.full, self.kernels.dtype, count, value)

    def _table(self, make: Callable[..., np.ndarray], dtype: Any, *arguments: Any) -> Array:
        if (key := (make, *arguments)) not in self.made:
            values = make(*arguments)
            self.made[key] = self.kernels.empty(values.size, dtype).reshape(values.shape)
            self.kernels.upload(self.made[key], values)
        return self.made[key]
