"""The cross-entropy of each label, with label smoothing (Szegedy et al., 2016)."""

from __future__ import annotations

import numpy as np

from mpitrain.model.logits import Coefficients, Logits
from mpitrain.model.loss import Loss, scored_rows
from mpitrain.model.output_layer import LogitChunk
from mpitrain.model.workspace import Workspace


class CrossEntropy(Loss):
    replayable = True

    def __init__(self, smoothing: float, vocab_size: int) -> None:
        self.smoothing = smoothing
        self.vocab_size = vocab_size
        self.abc = np.array([1.0, smoothing - 1, -smoothing / vocab_size])
        """The gradient is the softmax less the smoothed label."""

    def rows(self, work: Workspace) -> np.ndarray | None:
        return scored_rows(work)

    def coefficients(self, logits: Logits, chunk: LogitChunk, weight: float) -> Coefficients:
        """For a loss in which each token has this weight."""
        return logits.work.tables.constants(*weight * self.abc)

    def differentiate(self, logits: Logits) -> None:
        for chunk in logits.backward():
            logits.replace_by_gradient(chunk, self.coefficients(logits, chunk, weight=1.0))
        logits.record(logits.cross_entropy[:, :1])
