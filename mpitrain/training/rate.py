"""The learning rate of a run that may have been resumed with a higher one. A leap would wreck what it has learnt."""

from __future__ import annotations

from mpitrain.config import Config, Mark, TrainConfig, changes_to, keys_with
from mpitrain.optim.lr_schedules import learning_rate
from mpitrain.run.progress import Progress

LEAP = 1.05


def rate_at(config: TrainConfig, progress: Progress, step: int) -> float:
    rate = learning_rate(config, step)
    if progress.ramp is None or step >= progress.ramp["to_step"]:
        return rate
    done = (step - progress.ramp["from_step"]) / (progress.ramp["to_step"] - progress.ramp["from_step"])
    return progress.ramp["from_rate"] + done * (rate - progress.ramp["from_rate"])


def begin_ramp(progress: Progress, earlier: Config, config: Config) -> None:
    """A rate that has risen is reached over a warm-up: a new one if it is given, else at most a tenth of the rest."""
    step = progress.step
    train = config.train
    if not (0 < step < train.steps and changes_to(earlier, config, keys_with(Mark.RATE))):
        return
    if train.schedule or earlier.train.schedule:
        return
    before = rate_at(earlier.train, progress, step)
    progress.ramp = None
    length = min(train.warmup, (train.steps - step) // (10 if train.warmup == earlier.train.warmup else 2))
    if length > 1 and learning_rate(train, step) > LEAP * before:
        progress.ramp = {"from_step": step, "from_rate": before, "to_step": step + length}
