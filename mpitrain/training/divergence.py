"""Tells a run whose loss has blown up and stays so, although it is finite. Every rank and layout decides alike."""

from __future__ import annotations

import math

from mpitrain.run.progress import DivergedError, Progress

FAR = 1.5
"""Times the larger of a uniform guess's loss and the run's lowest."""
NOISE = 0.1
MOST_FAR_STEPS = 50
MOST_AT_THE_END = 3
"""Fewer may be a small batch's noise. After more, the last weights are no result."""


def note_loss(progress: Progress, loss: float, vocabulary_size: float) -> None:
    """A run is healthy while its loss is nearer to its lowest than to a uniform guess's."""
    lowest = progress.lowest_loss = loss if progress.lowest_loss is None else min(loss, progress.lowest_loss)
    ceiling = max(math.log(vocabulary_size), lowest)
    progress.is_healthy = loss <= (lowest + ceiling) / 2 + NOISE * abs(lowest)
    if progress.is_healthy:
        progress.far_steps = 0
    elif loss > FAR * ceiling:
        progress.far_steps += 1


def check(progress: Progress, vocabulary_size: float, is_last_step: bool) -> None:
    if progress.far_steps >= (MOST_AT_THE_END if is_last_step else MOST_FAR_STEPS):
        raise DivergedError(
            f"the run has diverged: by step {progress.step}, {progress.far_steps} steps have had a loss far above both "
            f"its lowest ({progress.lowest_loss:.3g}) and a uniform guess's ({math.log(vocabulary_size):.3g})"
        )
