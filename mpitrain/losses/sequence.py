"""A user's loss, which is a function of one whole sequence's log-probabilities.

No micro-batch cuts a sequence, and context ranks gather theirs, so it holds in every layout.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np

from mpitrain.config import TrainConfig
from mpitrain.errors import InputError
from mpitrain.model.extensions import LOSSES
from mpitrain.model.logits import Logits
from mpitrain.model.loss import Loss

LOG_P, IS_LABELLED = range(2)


class BySequence(Loss):
    def __init__(self, train: TrainConfig) -> None:
        self.name = train.loss
        self.definition = LOSSES.find(train.loss)(train)
        self.metrics = ("loss", *(f"{train.loss}/{metric}" for metric in self.definition.metrics))

    def compute(self, log_p: Annotated[np.ndarray, "tokens"]) -> Annotated[np.ndarray, "tokens 1+metrics"]:
        """Each token's derivative, and then the metrics, which only the first token carries."""
        results = self.definition.compute(log_p.copy())
        expected = ["the loss", f"its derivative {log_p.shape}", *self.definition.metrics]
        shapes = [np.shape(result) for result in results] if isinstance(results, tuple) else []
        if len(shapes) != len(expected) or shapes.pop(1) not in ((), log_p.shape) or any(shapes):
            raise InputError(f"compute of the loss {self.name!r} must return: {', '.join(expected)}")
        value, dlog_p, *metrics = results
        table = np.zeros((len(log_p), 1 + len(self.metrics)))
        table[:, 0] = dlog_p
        table[0, 1:] = value, *metrics
        return table

    def of_rows(self, logits: Logits) -> Annotated[np.ndarray, "rows 1+metrics"]:
        """The same for this rank's labelled rows."""
        work = logits.work
        download = work.kernels.download
        sequences = work.batch.decoder
        own = np.zeros((len(sequences), 2))
        if not work.dry_run:
            own[logits.rows, LOG_P] = -download(logits.cross_entropy)[:, 1]
            own[logits.rows, IS_LABELLED] = 1
        sent = work.scratch.put(own, work.kernels.sum_dtype)
        gathered = work.hooks.all_gather_over_context_ranks(sent, sequences, work.scratch)
        results = np.zeros((len(sequences), 1 + len(self.metrics)))
        if work.dry_run:
            return results[logits.rows]

        segments = sequences.segments
        tokens = download(gathered).astype(np.float64)
        if segments.key_rows is not None:
            tokens = tokens[download(segments.key_rows)]
        positions = download(segments.positions)
        for first_row, rows, first_token, length in download(segments.table):
            sequence = tokens[first_token : first_token + length]
            labelled = np.flatnonzero(sequence[:, IS_LABELLED])
            if rows and len(labelled):
                whole = np.zeros((length, results.shape[1]))
                whole[labelled] = self.compute(sequence[labelled, LOG_P])
                results[first_row : first_row + rows] = whole[positions[first_row : first_row + rows]]
        return results[logits.rows]

    def differentiate(self, logits: Logits) -> None:
        scratch = logits.work.scratch
        sum_dtype = logits.work.kernels.sum_dtype
        logits.score()
        results = self.of_rows(logits)
        # By the logits, a log-probability has the gradient one_hot - softmax.
        coefficients = scratch.put(results[:, :1] * [-1, 1, 0], sum_dtype)
        for chunk in logits.backward():
            logits.replace_by_gradient(chunk, coefficients[chunk.rows])
        logits.record(scratch.put(results[:, 1:], sum_dtype))
