"""The learning rate of a run, which its schedule alone does not give: it may be annealed, or resumed with another."""

from __future__ import annotations

import math

from mpitrain.config import Config, Mark, TrainConfig, changes_to, keys_with
from mpitrain.errors import InputError
from mpitrain.optim.lr_schedules import learning_rate
from mpitrain.run.progress import Progress

LEAP = 1.05
"""A rate that rises by more at once may wreck what the model has learnt."""


def between(first: float, last: float, done: float) -> float:
    return first + done * (last - first)


def rate_at(config: TrainConfig, progress: Progress, step: int) -> float:
    before_anneal = config.steps - config.anneal
    if config.anneal and step > before_anneal:
        first = progress.anneal_from
        if first is None:
            first = rate_at(config, progress, before_anneal) if before_anneal else config.lr
        return between(first, config.final_lr, (step - before_anneal) / config.anneal)
    rate = learning_rate(config, step)
    ramp = progress.ramp
    if ramp is None or step >= ramp["to_step"]:
        return rate
    return between(ramp["from_rate"], rate, (step - ramp["from_step"]) / (ramp["to_step"] - ramp["from_step"]))


def join_schedules(progress: Progress, earlier: Config, config: Config, is_warmup_given: bool) -> None:
    """On resuming. An anneal starts from the rate as it is, and a higher rate is reached over a warm-up."""
    step = progress.step
    train = config.train
    if not (0 < step < train.steps and changes_to(earlier, config, keys_with(Mark.RATE))):
        return
    before = rate_at(earlier.train, progress, step)
    if (train.anneal, train.steps) != (earlier.train.anneal, earlier.train.steps):
        if train.steps - train.anneal < step:
            raise InputError(f"the run is at step {step:,}, so --anneal {train.anneal} cannot end at {train.steps:,}")
        progress.anneal_from = before if train.steps - train.anneal == step else None
    if train.schedule or step >= train.steps - train.anneal:
        return
    progress.ramp = None
    now = learning_rate(train, step)
    length = min(train.warmup, (train.steps - step) // 10) if now > LEAP * before else 0
    if is_warmup_given and train.warmup != earlier.train.warmup and step >= max(train.warmup, earlier.train.warmup):
        if train.warmup and train.decay in ("constant", "wsd") and math.isclose(now, before):
            raise InputError("a new --warmup would have no effect: the warm-up is over, and the rate stays as it is")
        length = min(train.warmup, train.steps - step)
    if length > 1:
        progress.ramp = {"from_step": step, "from_rate": before, "to_step": step + length}
