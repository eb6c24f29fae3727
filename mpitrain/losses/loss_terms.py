"""The cross-entropy, with users' terms added to each token's.

A term depends on a token's logits only through two numbers, which every tensor rank knows: their log-sum-exp and the
label's log-probability. So it needs no collective, and holds in every layout.
"""

from __future__ import annotations

import numpy as np

from mpitrain.config import TrainConfig
from mpitrain.losses.cross_entropy import CrossEntropy
from mpitrain.model.extensions import LOSS_TERMS
from mpitrain.model.logits import Coefficients, Logits
from mpitrain.model.loss import labelled_rows
from mpitrain.model.output_layer import LogitChunk
from mpitrain.model.workspace import Workspace


class LossTerms(CrossEntropy):
    replayable = False

    def __init__(self, plain: CrossEntropy, train: TrainConfig) -> None:
        super().__init__(plain.smoothing, plain.vocab_size)
        self.terms = [LOSS_TERMS.find(name) for name in train.loss_terms]

    def rows(self, work: Workspace) -> np.ndarray:
        return labelled_rows(work)

    def coefficients(self, logits: Logits, chunk: LogitChunk, weight: float) -> Coefficients:
        """It also adds the terms' values to the smoothed cross-entropy."""
        work = logits.work
        logits.score_chunk(chunk)
        if work.dry_run:
            return super().coefficients(logits, chunk, weight)
        stored = logits.cross_entropy[chunk.rows]
        losses, log_z = (
            each.astype(np.float64) for each in work.kernels.download_all(stored, logits.log_z[chunk.rows])
        )
        coefficients = np.tile(self.abc, (len(log_z), 1))
        for term in self.terms:
            value, dlog_z, dlog_p = term(log_z.copy(), -losses[:, 1])
            losses[:, 0] += value
            # By the logits, log_z has the gradient softmax, and log_p has one_hot - softmax.
            coefficients[:, 0] += np.subtract(dlog_z, dlog_p)
            coefficients[:, 1] += dlog_p
        if chunk.tile == 0:
            work.kernels.upload(stored, losses)
        return work.scratch.put(weight * coefficients, work.kernels.sum_dtype)
