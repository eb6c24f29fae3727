"""The head. `logits` are one shard of the vocabulary: its columns from `first` on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated

import numpy as np

from mpitrain.kernels.drawing import penalize
from mpitrain.kernels.interface.operands import (
    Accum,
    Draws,
    Float,
    Index,
)


class HeadInterface(ABC):
    sum_dtype: np.dtype

    @abstractmethod
    def logit_statistics(
        self,
        stats: Annotated[Accum, "rows 4"],
        logits: Annotated[Float, "rows vocab/shards"],
        labels: Annotated[Index, "rows"] | None,
        first: int,
    ) -> None:
        """`stats` gets the maximum, the sum of exp(logit - maximum), the sum, and the label's logit or 0."""

    @abstractmethod
    def loss(
        self,
        losses: Annotated[Accum, "rows 2"],
        lse: Annotated[Accum, "rows"],
        stats: Annotated[Accum, "shards rows 4"],
        labels: Annotated[Index, "rows"],
        smoothing: float,
        vocab: int,
    ) -> None:
        """Joins all shards' statistics into the cross-entropy: smoothed, then plain.

        Rows with NO_LABEL get no loss. Smoothing spreads its share evenly over the whole vocabulary.
        """

    @abstractmethod
    def loss_backward(
        self,
        logits: Annotated[Float, "rows vocab/shards"],
        lse: Annotated[Accum, "rows"],
        labels: Annotated[Index, "rows"],
        first: int,
        coefficients: Annotated[Accum, "rows|1 3"],
        scale: Annotated[Accum, "1"],
    ) -> None:
        """Replaces a row's logits by scale[0] * (a * softmax + b * one_hot + c); by zeros for NO_LABEL.

        `coefficients` has a, b and c for each row, or once for all.
        """

    @abstractmethod
    def divergence(
        self,
        sums: Annotated[Accum, "rows"],
        teacher: Annotated[Float, "rows vocab/shards"],
        student: Annotated[Float, "rows vocab/shards"],
        teacher_lse: Annotated[Accum, "rows"],
        student_lse: Annotated[Accum, "rows"],
        weight: float,
        scale: Annotated[Accum, "1"],
    ) -> None:
        """With p the teacher's softmax and q the student's, `sums` gets this shard's part of KL(p || q).

        The teacher's logits are replaced by weight * scale[0] * (q - p), which is the gradient by the student's.
        """

    @abstractmethod
    def top(
        self,
        values: Annotated[Accum, "rows k"],
        columns: Annotated[Index, "rows k"],
        logits: Annotated[Float, "rows width"],
    ) -> None:
        """Each row's k <= width largest logits, best first; ties go to the left."""

    def draw(
        self,
        tokens: Annotated[Index, "draws"],
        values: Annotated[Accum, "draws"],
        logits: Annotated[Float, "rows width"],
        draws: Draws,
    ) -> None:
        """The column that each draw chooses, and its logit as it was before any penalty."""
        for index, row in enumerate(draws.rows):
            scores, seen, banned = logits[row].astype(self.sum_dtype), draws.seen[index], draws.banned[index]
            penalize(scores, seen[seen >= 0], draws.penalty)
            scores[banned[banned >= 0]] = -np.inf
            tokens[index] = draws.drawing.choose(scores, draws.chances[index])
            values[index] = logits[row, tokens[index]]
