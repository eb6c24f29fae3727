"""Losses that are functions of whole sequences' log-probabilities; and a user's own, of one sequence.

No micro-batch cuts an example, and context ranks gather theirs, so they hold in every layout.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from typing import Annotated

import numpy as np

from mpitrain.config import TrainConfig
from mpitrain.errors import InputError
from mpitrain.model.extensions import LOSSES
from mpitrain.model.logits import Logits
from mpitrain.model.loss import Loss
from mpitrain.model.packed_batch import HostBatch

ByRow = Annotated[np.ndarray, "target_rows"]
Sums = Annotated[np.ndarray, "metrics"]


class OfSequences(Loss):
    is_like_cross_entropy = False

    @abstractmethod
    def compute(self, log_p: ByRow, host: HostBatch) -> tuple[ByRow, Sums]:
        """The derivative by `log_p` of the loss times the step's tokens; and the micro-batch's metrics."""

    def evaluate(self, logits: Logits) -> None:
        self._weigh(logits)

    def differentiate(self, logits: Logits) -> None:
        work = logits.work
        # By the logits, a log-probability has the gradient one_hot - softmax.
        coefficients = work.scratch.put(np.outer(self._weigh(logits), [-1, 1, 0]), work.kernels.sum_dtype)
        for chunk in logits.backward():
            logits.replace_by_gradient(chunk, coefficients[chunk.rows])

    def _weigh(self, logits: Logits) -> Annotated[np.ndarray, "rows"]:
        """Records the metrics, and returns the derivative for this rank's rows."""
        work, host = logits.work, logits.work.batch.host
        log_p = logits.log_probabilities()
        labelled = np.flatnonzero(host.batch.labels >= 0)
        dlog_p, sums = np.zeros_like(log_p), np.zeros(len(self.metrics))
        if len(labelled) and not work.dry_run:
            dlog_p, sums = self.compute(log_p, host)
        places = host.own_rows[logits.rows]
        # Every context rank has the sums. The one with the first label records them.
        logits.record(work.scratch.put(np.outer(np.isin(places, labelled[:1]), sums), work.kernels.sum_dtype))
        return dlog_p[places]


class UsersLoss(OfSequences):
    def __init__(self, train: TrainConfig) -> None:
        self.name = train.loss
        self.definition = LOSSES.find(train.loss)(train)
        self.metrics = ("loss", *(f"{train.loss}/{metric}" for metric in self.definition.metrics))

    def of_sequence(self, log_p: Annotated[np.ndarray, "tokens"]) -> tuple[Annotated[np.ndarray, "tokens"], Sums]:
        results = self.definition.compute(log_p.copy())
        expected = ["the loss", f"its derivative {log_p.shape}", *self.definition.metrics]
        shapes = [np.shape(result) for result in results] if isinstance(results, tuple) else []
        if len(shapes) != len(expected) or shapes.pop(1) not in ((), log_p.shape) or any(shapes):
            raise InputError(f"compute of the loss {self.name!r} must return: {', '.join(expected)}")
        value, dlog_p, *metrics = results
        return np.broadcast_to(dlog_p, log_p.shape), np.array([value, *metrics], float)

    def compute(self, log_p: ByRow, host: HostBatch) -> tuple[ByRow, Sums]:
        dlog_p, sums = np.zeros_like(log_p), np.zeros(len(self.metrics))
        for start, stop in itertools.pairwise(host.batch.target_offsets):
            rows = start + np.flatnonzero(host.batch.labels[start:stop] >= 0)
            if len(rows):
                dlog_p[rows], metrics = self.of_sequence(log_p[rows])
                sums += metrics
        return dlog_p, sums
