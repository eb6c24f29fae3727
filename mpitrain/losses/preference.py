"""Losses on pairs of a chosen and a rejected answer, as TRL defines them.

An answer's score is the sum or the mean of its tokens' log-probabilities, less the reference's if there is one.
Each loss is a function of the gap by which the chosen score leads, and is averaged over the step's pairs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

import numpy as np

from mpitrain.batch import Batch
from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.errors import InputError
from mpitrain.losses.sequence import ByRow, OfSequences, Sums
from mpitrain.model.loss import REFERENCE
from mpitrain.model.packed_batch import HostBatch

ByPair = Annotated[np.ndarray, "pairs"]
ByAnswer = Annotated[np.ndarray, "pairs 2"]
TIE = 1e-9
"""A smaller gap is rounding, which differs from layout to layout. It counts as half right."""


def by_answer(values: ByRow, batch: Batch) -> ByAnswer:
    return np.add.reduceat(values, batch.target_offsets[:-1], dtype=np.float64).reshape(-1, 2)


class DPO(OfSequences):
    """Direct preference optimization (Rafailov et al., 2023)."""

    metrics = ("loss", "pairs", "accuracy", "margin", "chosen_loss", "chosen_tokens")
    validated = ("loss", "accuracy", "margin", "chosen_loss")
    needs_reference = True
    stores_reference = True
    repeats_prompts = True
    takes_means = False
    gamma = 0.0
    alpha = 0.0
    """The weight of the chosen tokens' mean cross-entropy."""

    def __init__(self, model: ModelConfig, train: TrainConfig) -> None:
        if not train.beta:
            raise InputError(f"the loss {train.loss} needs a train.beta above 0")
        self.beta = train.beta
        self.flipped = train.label_smoothing
        """The share of the preferences that is taken to be wrong."""

    def of_gaps(self, gaps: ByPair) -> tuple[ByPair, ByPair]:
        """Each pair's loss, and its derivative."""
        h = self.beta * gaps - self.gamma
        if_right, if_wrong = np.logaddexp(0, -h), np.logaddexp(0, h)
        return (1 - self.flipped) * if_right + self.flipped * if_wrong, self.beta * (self.flipped - np.exp(-if_wrong))

    def count(self, batch: Batch) -> tuple[int, ...]:
        lengths = by_answer(batch.labels >= 0, batch)
        return len(batch), int(lengths[:, 0].sum()), batch.tokens

    def compute(self, log_p: ByRow, host: HostBatch) -> tuple[ByRow, Sums]:
        batch = host.batch
        lengths, sums = by_answer(batch.labels >= 0, batch), by_answer(log_p, batch)
        scores = sums - by_answer(batch.columns[REFERENCE], batch) if self.needs_reference else sums
        signs = np.array([1.0, -1.0]) / (lengths if self.takes_means else 1)
        gaps = (signs * scores).sum(axis=1)
        losses, slopes = self.of_gaps(gaps)

        pairs, chosen_tokens, tokens = host.notes.get("counts", (1, 1, 1))  # Validation needs no derivative.
        weights = tokens * (signs * slopes[:, None] / pairs - [self.alpha / chosen_tokens, 0])
        right = np.where(abs(gaps) < TIE, 0.5, gaps > 0)
        metrics = [losses, np.ones_like(gaps), right, self.beta * gaps, -sums[:, 0], lengths[:, 0]]
        return np.repeat(weights.ravel(), np.diff(batch.target_offsets)), np.sum(metrics, axis=1)

    def means(self, sums: Mapping[str, float], tokens: int) -> dict[str, float]:
        means = {name: sums[name] / sums["pairs"] for name in ("loss", "accuracy", "margin")}
        chosen_loss = sums["chosen_loss"] / sums["chosen_tokens"]
        return means | {"loss": means["loss"] + self.alpha * chosen_loss, "chosen_loss": chosen_loss}


class IPO(DPO):
    """Identity preference optimization (Azar et al., 2023)."""

    takes_means = True

    def of_gaps(self, gaps: ByPair) -> tuple[ByPair, ByPair]:
        excess = gaps - 1 / (2 * self.beta)
        return excess**2, 2 * excess


class SimPO(DPO):
    """Simple preference optimization (Meng et al., 2024)."""

    needs_reference = False
    takes_means = True

    def __init__(self, model: ModelConfig, train: TrainConfig) -> None:
        super().__init__(model, train)
        self.gamma = train.simpo_gamma


class CPO(DPO):
    """Contrastive preference optimization (Xu et al., 2024)."""

    needs_reference = False

    def __init__(self, model: ModelConfig, train: TrainConfig) -> None:
        super().__init__(model, train)
        self.alpha = train.cpo_alpha
