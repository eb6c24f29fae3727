"""Group relative policy optimisation (Shao et al., 2024), over the step's completion tokens as in DAPO.

Each batch is drawn from the present weights and gives one update, so the policy's ratio is 1 and nothing is clipped.
"""

from __future__ import annotations

import numpy as np

from mpitrain.config import TrainConfig
from mpitrain.model.logits import Logits
from mpitrain.model.loss import REFERENCE, Loss

ADVANTAGE = "advantage"
"""The column with the advantage of the sample that a row belongs to."""
LEAST_DEVIATION = 1e-4


def advantages(rewards: np.ndarray) -> np.ndarray:
    """The last axis has a prompt's samples. One that has no reward, shown as NaN, leaves the statistics and gets 0."""
    found = np.zeros(rewards.shape)
    differ = np.fmax.reduce(rewards, axis=-1) > np.fmin.reduce(rewards, axis=-1)
    groups = rewards[differ]
    deviations = np.nanstd(groups, axis=-1, ddof=1, keepdims=True) + LEAST_DEVIATION
    found[differ] = np.nan_to_num((groups - np.nanmean(groups, axis=-1, keepdims=True)) / deviations)
    return found


class PolicyGradient(Loss):
    is_like_cross_entropy = False
    repeats_prompts = True

    def __init__(self, train: TrainConfig) -> None:
        self.beta = train.beta
        self.temperature = train.sample_temperature
        self.needs_reference = train.beta > 0
        self.metrics = ("loss", "kl") if self.needs_reference else ("loss",)

    def differentiate(self, logits: Logits) -> None:
        work = logits.work
        host = work.batch.host

        def column(name: str) -> np.ndarray:
            return np.zeros(len(logits)) if work.dry_run else host.own(host.batch.columns[name])[logits.rows]

        dlog_p = -column(ADVANTAGE)
        metrics = [dlog_p]
        if self.needs_reference:
            log_ratio = column(REFERENCE) - host.own(logits.log_probabilities())[logits.rows]
            kl = np.expm1(log_ratio) - log_ratio
            metrics = [dlog_p + self.beta * kl, kl]
            dlog_p = dlog_p - self.beta * np.expm1(log_ratio)
        # By the logits, a log-probability has the gradient (one_hot - softmax) / temperature.
        coefficients = work.scratch.put(np.outer(dlog_p / self.temperature, [-1, 1, 0]), work.kernels.sum_dtype)
        for chunk in logits.backward():
            logits.replace_by_gradient(chunk, coefficients[chunk.rows])
        logits.record(work.scratch.put(np.column_stack(metrics), work.kernels.sum_dtype))
