"""Attention, and what is done to its queries and keys."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated

from mpitrain.kernels.interface.operands import (
    Accum,
    Attention,
    Float,
    Index,
    Segments,
)


class AttentionInterface(ABC):
    @abstractmethod
    def head_norm(
        self,
        out: Annotated[Float, "rows heads*head_width"],
        inverse_rms: Annotated[Accum, "rows heads"],
        x: Annotated[Float, "rows heads*head_width"],
        weight: Annotated[Float, "head_width"],
        epsilon: float,
    ) -> None:
        """RMS norm of each head by itself, for queries and keys. `out` may be `x` if no backward pass follows."""

    @abstractmethod
    def head_norm_backward(
        self,
        dx: Annotated[Float, "rows heads*head_width"],
        dweight: Annotated[Accum, "head_width"] | None,
        dy: Annotated[Float, "rows heads*head_width"],
        x: Annotated[Float, "rows heads*head_width"],
        inverse_rms: Annotated[Accum, "rows heads"],
        weight: Annotated[Float, "head_width"],
    ) -> None:
        """`dx` may be `dy`."""

    @abstractmethod
    def rotate(
        self,
        x: Annotated[Float, "rows heads*head_width"],
        positions: Annotated[Index, "rows"],
        table: Annotated[Accum, "positions turned"],
        inverse: bool,
        head_width: int,
    ) -> None:
        """Rotary positions, in place: of a head's first `turned` columns, column i turns with column i + turned / 2.

        A row of `table` holds all sines, then all cosines.
        """

    @abstractmethod
    def attend(
        self,
        out: Annotated[Float, "query_rows heads*head_width"],
        lse: Annotated[Accum, "query_rows heads"],
        q: Annotated[Float, "query_rows heads*head_width"],
        k: Annotated[Float, "key_rows kv_heads*head_width"],
        v: Annotated[Float, "key_rows kv_heads*head_width"],
        segments: Segments,
        attention: Attention,
    ) -> None:
        """`lse` gets the log-sum-exp of each row's scores, or 0 without keys. The scores are never stored."""

    @abstractmethod
    def attend_backward(
        self,
        dq: Annotated[Float, "query_rows heads*head_width"],
        dk: Annotated[Float, "key_rows kv_heads*head_width"],
        dv: Annotated[Float, "key_rows kv_heads*head_width"],
        dbias: Annotated[Accum, "buckets heads"] | None,
        dout: Annotated[Float, "query_rows heads*head_width"],
        out: Annotated[Float, "query_rows heads*head_width"],
        lse: Annotated[Accum, "query_rows heads"],
        q: Annotated[Float, "query_rows heads*head_width"],
        k: Annotated[Float, "key_rows kv_heads*head_width"],
        v: Annotated[Float, "key_rows kv_heads*head_width"],
        segments: Segments,
        attention: Attention,
    ) -> None:
        """Overwrites dq, dk and dv."""
