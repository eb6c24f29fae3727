"""How many steps `--epochs` or `--total-tokens` takes. An epoch is the examples taken, over those in all corpora."""

from __future__ import annotations

import math

from mpitrain.config import TrainConfig
from mpitrain.data.batches import Batches, Position

MOST_BATCHES = 5000
MOST_TOKENS = 50_000_000
"""Batches are counted one by one up to either limit, so that a start takes seconds. The rest goes by their mean."""


def last_step(batches: Batches, train: TrainConfig, position: Position, step: int = 0, tokens_seen: int = 0) -> int:
    """The step at which a run that has come this far reaches its epochs or tokens."""
    goal = train.epochs or train.total_tokens
    began = done = batches.epochs(position) if train.epochs else tokens_seen
    first_step = step
    budgets = 0
    while done < goal and step - first_step < MOST_BATCHES and budgets < MOST_TOKENS:
        step += 1
        budgets += train.budget_at(step)
        position, tokens = batches.advance(position, train.budget_at(step))
        done = batches.epochs(position) if train.epochs else done + tokens
    if done >= goal:
        return step
    needed = (goal - done) * budgets / (done - began)
    while needed > 0 and step < train.ramp_steps:
        step += 1
        needed -= train.budget_at(step)
    return step + max(math.ceil(needed / train.batch_tokens), 0)
