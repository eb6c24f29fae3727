"""`train.skip_spikes`: tells a step whose loss or gradient norm lies far above those of recent steps, as OLMo does."""

from __future__ import annotations

import math

import numpy as np

from mpitrain.config import TrainConfig
from mpitrain.run.progress import Progress

WINDOW = 128
FEWEST = 16
"""Fewer steps than this give no deviation that can be trusted."""
LEAST_DEVIATION = 0.01
"""A share of the mean. Without it, any wobble on a flat curve would be a spike."""


def _stands_out(recent: list[float], value: float, deviations: float) -> bool:
    """Also adds the value to `recent`.

    A spike is added as the threshold that it passed. So it hides no later spike, and yet a lasting rise lifts the
    threshold until training goes on.
    """
    threshold = math.inf
    if len(recent) >= FEWEST:
        mean = float(np.mean(recent))
        threshold = mean + deviations * max(float(np.std(recent)), LEAST_DEVIATION * abs(mean))
    recent.append(min(value, threshold))
    del recent[:-WINDOW]
    return value > threshold


def is_spike(progress: Progress, config: TrainConfig, loss: float, norm: float, fullness: float) -> bool:
    """It depends on global sums and on `progress` alone, so all ranks, layouts and resumed runs decide alike.

    `fullness` is the batch's share of its budget.
    """
    if not config.skip_spikes or not norm:  # After GRPO's tied steps, any gradient at all would stand out for good.
        return False
    # The last batch of an epoch may be small, and its noise grows with the root of how small.
    trust = math.sqrt(min(fullness, 1))
    usual_loss = float(np.mean(progress.recent_losses or [loss]))
    loss_spikes = _stands_out(progress.recent_losses, usual_loss + trust * (loss - usual_loss), config.skip_spikes)
    norm_spikes = _stands_out(progress.recent_norms, trust * norm, config.skip_spikes)
    return loss_spikes or norm_spikes
