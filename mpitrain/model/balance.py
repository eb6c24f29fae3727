"""Keeps the experts' loads even, in a way that no layout changes.

A layer's loss is E * sum(f * P) (Fedus et al., 2021): f is an expert's assignments per token, and P its mean
probability. A product of means would change with the micro-batches, so f comes from the whole batch of the step before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mpitrain.config import ModelConfig

Shares = Mapping[str, Sequence[float]]
"""By layer, each expert's share of a step's assignments."""


class Balance:
    """One step's counts, and the gradient that the last step's give."""

    def __init__(self, config: ModelConfig, rows: Mapping[str, float], shares: Shares, weight: float) -> None:
        """`rows` has the whole batch's rows in each layer with experts. The loss is `weight` times the layers' mean."""
        self.counts = np.zeros((len(rows), config.experts), np.int64)
        """Only their shares count, so it is harmless that tensor ranks and recomputation count a row again."""
        self.counts_of = dict(zip(rows, self.counts, strict=True))
        scale = weight * config.experts * config.experts_per_token / len(rows)
        self.pressure = {name: np.multiply(shares[name], scale / rows[name]) for name in shares if weight}
        """By layer, the loss's gradient for the probabilities of any row."""

    def shares(self) -> dict[str, list[float]]:
        """Once the counts are summed over the ranks."""
        return {name: (counts / counts.sum()).tolist() for name, counts in self.counts_of.items()}

    def load(self) -> float:
        """The tokens of the busiest expert in any layer, over its layer's mean."""
        return float((self.counts.max(axis=1) * self.counts.shape[1] / self.counts.sum(axis=1)).max())
