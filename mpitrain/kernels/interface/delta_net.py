"""The gated delta net. A state has a row for each of the first sequences, which goes on from it and updates it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated

from mpitrain.kernels.interface.operands import (
    Accum,
    DeltaRule,
    Float,
    Spans,
)


class DeltaNetInterface(ABC):
    @abstractmethod
    def convolve(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"],
        weight: Annotated[Float, "width taps"],
        spans: Spans,
        history: Annotated[Accum, "sequences (taps-1)*width"] | None,
    ) -> None:
        """Each column by itself; the last tap is the token's own. Before a sequence come zeros, or its `history`."""

    @abstractmethod
    def convolve_backward(
        self,
        dx: Annotated[Float, "rows width"],
        dweight: Annotated[Accum, "width taps"] | None,
        dy: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"],
        weight: Annotated[Float, "width taps"],
        spans: Spans,
    ) -> None:
        """Of a pass without history."""

    @abstractmethod
    def delta_gates(
        self,
        gates: Annotated[Accum, "rows 2*heads"],
        x: Annotated[Float, "rows 2*heads"],
        log_rate: Annotated[Float, "heads"],
        step_bias: Annotated[Float, "heads"],
    ) -> None:
        """Strengths sigmoid(left half), and beside them log decays -exp(log_rate) softplus(right half + step_bias)."""

    @abstractmethod
    def delta_gates_backward(
        self,
        dx: Annotated[Float, "rows 2*heads"],
        dlog_rate: Annotated[Accum, "heads"] | None,
        dstep_bias: Annotated[Accum, "heads"] | None,
        dgates: Annotated[Accum, "rows 2*heads"],
        x: Annotated[Float, "rows 2*heads"],
        log_rate: Annotated[Float, "heads"],
        step_bias: Annotated[Float, "heads"],
    ) -> None:
        """Overwrites dx."""

    @abstractmethod
    def delta_rule(
        self,
        out: Annotated[Float, "rows heads*value_width"],
        checkpoints: Annotated[Accum, "rows//CHUNK heads*key_width*value_width"] | None,
        rule: DeltaRule,
        states: Annotated[Accum, "sequences heads*key_width*value_width"] | None,
    ) -> None:
        """For each token and head: S *= decay; S += strength k (v - S'k)'; out = S'q. Without `states`, S starts at 0.

        After every CHUNK tokens of a sequence that goes on, with token i, `checkpoints[i // CHUNK - 1]` gets S.
        """

    @abstractmethod
    def delta_rule_backward(
        self,
        dq: Annotated[Float, "rows key_heads*key_width"],
        dk: Annotated[Float, "rows key_heads*key_width"],
        dv: Annotated[Float, "rows heads*value_width"],
        dgates: Annotated[Accum, "rows 2*heads"],
        dout: Annotated[Float, "rows heads*value_width"],
        checkpoints: Annotated[Accum, "rows//CHUNK heads*key_width*value_width"],
        rule: DeltaRule,
    ) -> None:
        """Of a pass without `states`. Overwrites dq, dk, dv and dgates."""
