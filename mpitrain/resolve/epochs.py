"""How many steps `--epochs` takes. An epoch is the examples taken, over the examples in all corpora."""

from __future__ import annotations

import math

from mpitrain.data.batches import Batches, Position

MOST_BATCHES = 5000
MOST_TOKENS = 50_000_000
"""Batches are counted one by one up to either limit, so that a start takes seconds. The rest goes by their mean."""


def steps_until(batches: Batches, position: Position, batch_tokens: int, epochs: float) -> int:
    """The steps from `position` until this many epochs are done."""
    began = done = batches.epochs(position)
    most = min(MOST_BATCHES, math.ceil(MOST_TOKENS / batch_tokens))
    steps = 0
    while done < epochs:
        if steps == most:
            return math.ceil(steps * (epochs - began) / (done - began))
        position = batches.advance(position, batch_tokens)
        done = batches.epochs(position)
        steps += 1
    return steps
