"""The optimizer and the sums of gradients, on flat arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated

import numpy as np

from mpitrain.kernels.fixed_point import BLOCK, FRACTION_BITS, LIMIT
from mpitrain.kernels.interface.operands import (
    Accum,
    Adam,
    AdamRange,
    Array,
)


class OptimizerInterface(ABC):
    @abstractmethod
    def sum_squares(self, total: Array, x: Annotated[Accum, "count"]) -> None:
        """total[0] += the sum of squares. `total` is float64."""

    @abstractmethod
    def adamw(self, each: AdamRange, adam: Adam) -> None:
        """Updates the master weights and moments, and the `rounded` copy if there is one."""

    # Sums without an order, in the int64 of `fixed_point.py`. Only the host has them.

    def add_as_fixed_point(self, sums: Array, largest: Annotated[Accum, "1"], x: Annotated[Accum, "count"]) -> None:
        """sums += x, rounded to even, and x = 0. `largest` rises to the largest magnitude, or becomes NaN.

        An element that is not below LIMIT adds nothing.
        """
        np.maximum(largest, np.abs(x).max(initial=0), out=largest)
        sums += np.rint(np.ldexp(np.where(np.abs(x) < LIMIT, x, 0), FRACTION_BITS)).astype(np.int64)
        x[...] = 0

    def from_fixed_point(
        self, out: Annotated[Accum, "count"], squares: Annotated[Accum, "count/BLOCK"], sums: Array
    ) -> None:
        """out = sums, rounded. `squares` gets each block's sum of squares."""
        out[...] = np.ldexp(sums.astype(out.dtype), -FRACTION_BITS)
        squares[...] = np.square(out).reshape(-1, BLOCK).sum(axis=1)
