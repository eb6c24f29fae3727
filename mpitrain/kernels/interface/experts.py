"""A mixture's gates, and the mixing of its experts' rows. `top` chooses the experts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated

from mpitrain.kernels.interface.operands import (
    Accum,
    Float,
    Index,
)


class ExpertInterface(ABC):
    @abstractmethod
    def gate(
        self,
        gates: Annotated[Accum, "rows k"],
        logits: Annotated[Float, "rows experts"],
        chosen: Annotated[Index, "rows k"],
        sum_to_one: bool,
    ) -> None:
        """The chosen experts' values in a softmax over all logits or, with `sum_to_one`, over theirs."""

    @abstractmethod
    def gate_backward(
        self,
        dlogits: Annotated[Float, "rows experts"],
        dgates: Annotated[Accum, "rows k"],
        gates: Annotated[Accum, "rows k"],
        logits: Annotated[Float, "rows experts"],
        chosen: Annotated[Index, "rows k"],
        sum_to_one: bool,
        pressure: Annotated[Accum, "experts"] | None,
    ) -> None:
        """`pressure` is a further gradient, for every row's softmax over all logits."""

    @abstractmethod
    def mix_rows(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "entries width"],
        places: Annotated[Index, "rows k"],
        gates: Annotated[Accum, "rows k"] | None,
    ) -> None:
        """out[r] = the sum over j of gates[r, j] * x[places[r, j]]. Without `gates`, each is 1."""

    @abstractmethod
    def mix_rows_backward(
        self,
        dx: Annotated[Float, "rows*k width"],
        dgates: Annotated[Accum, "rows k"],
        dout: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows*k width"],
        places: Annotated[Index, "rows k"],
        gates: Annotated[Accum, "rows k"],
    ) -> None:
        """Overwrites both gradients. `places` names each row of `x` once."""
