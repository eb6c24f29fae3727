"""Matmuls, and the kernels between them that treat each row by itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated

from mpitrain.kernels.interface.operands import (
    Accum,
    Dropout,
    Float,
    Index,
)


class RowInterface(ABC):
    @abstractmethod
    def matmul(
        self,
        out: Annotated[Float | Accum, "m n"],
        a: Annotated[Float, "m k"],
        b: Annotated[Float, "k n"],
        bias: Annotated[Float, "n"] | None = None,
        add: bool = False,
    ) -> None:
        """out = a @ b, plus either `bias` or, with `add`, out. `a` and `b` may be `.T` views."""

    @abstractmethod
    def sum_rows(self, dbias: Annotated[Accum, "width"], dy: Annotated[Float, "rows width"]) -> None:
        """dbias += the sum of dy's rows."""

    # Between the matmuls

    @abstractmethod
    def norm(
        self,
        out: Annotated[Float, "rows width"],
        stats: Annotated[Accum, "rows 2"],
        x: Annotated[Float, "rows width"],
        weight: Annotated[Float, "width"],
        bias: Annotated[Float, "width"] | None,
        epsilon: float,
        center: bool,
    ) -> None:
        """Layer norm, or without `center` RMS norm. `stats` gets the mean (or 0) and 1 / deviation."""

    @abstractmethod
    def norm_backward(
        self,
        dx: Annotated[Float, "rows width"],
        dweight: Annotated[Accum, "width"] | None,
        dbias: Annotated[Accum, "width"] | None,
        dy: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"],
        stats: Annotated[Accum, "rows 2"],
        weight: Annotated[Float, "width"],
        center: bool,
        add: bool,
    ) -> None:
        """With `add`, adds to `dx`; without, `dx` may be `dy`. A frozen parameter's gradient is None."""

    @abstractmethod
    def residual(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"] | None,
        branch: Annotated[Float, "rows width"],
        bias: Annotated[Float, "width"] | None,
        dropout: Dropout | None,
    ) -> None:
        """out = x + dropout(branch + bias). `out` may be `branch`."""

    @abstractmethod
    def residual_backward(
        self,
        dbranch: Annotated[Float, "rows width"],
        dbias: Annotated[Accum, "width"] | None,
        dy: Annotated[Float, "rows width"],
        dropout: Dropout | None,
    ) -> None:
        """`dbranch` may be `dy`."""

    @abstractmethod
    def activate(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width|2*width"],
        kind: str,
        dropout: Dropout | None,
    ) -> None:
        """out = dropout(f(x)), for f one of relu, gelu, gelu_tanh, silu and sigmoid.

        If `x` is twice as wide as `out`, it is gated: f(left half) * right half. For ungated relu, `out` may
        be `x`; the backward pass then gets that result as `x`.
        """

    @abstractmethod
    def activate_backward(
        self,
        dx: Annotated[Float, "rows width|2*width"],
        dy: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width|2*width"],
        kind: str,
        dropout: Dropout | None,
    ) -> None:
        """Ungated, `dx` may be `dy`."""

    @abstractmethod
    def embed(
        self,
        out: Annotated[Float, "rows width"],
        table: Annotated[Float, "entries width"],
        ids: Annotated[Index, "rows"],
        first: int,
        scale: float,
    ) -> None:
        """out[r] += scale * table[ids[r] - first], for the ids that `table` holds."""

    @abstractmethod
    def embed_backward(
        self,
        dtable: Annotated[Accum, "entries width"],
        dy: Annotated[Float, "rows width"],
        ids: Annotated[Index, "rows"],
        first: int,
        scale: float,
    ) -> None:
        """dtable[ids[r] - first] += scale * dy[r], for the ids that `dtable` holds."""
