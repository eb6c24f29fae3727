"""The learning rate at each step."""

import math

from mpitrain.config import TrainConfig
from mpitrain.model import extensions


def learning_rate(config: TrainConfig, step: int) -> float:
    """`step` counts from 1."""
    if config.schedule:
        return extensions.learning_rate(config, step)
    if step <= config.warmup:
        return config.lr * step / config.warmup
    if config.decay == "inverse-sqrt":
        return config.lr * math.sqrt(max(config.warmup, 1) / step)
    if config.decay == "cosine":
        done = (step - config.warmup) / (config.steps - config.warmup)
        return config.final_lr + (config.lr - config.final_lr) * (1 + math.cos(math.pi * done)) / 2
    if config.decay == "constant":
        return config.lr
    falling = config.steps - config.warmup
    if config.decay == "wsd":
        falling = min(falling, max(round(config.cooldown * config.steps), 1))
    # This step counts among those left, so that the last one still learns.
    left = config.steps - step + 1
    if left >= falling:
        return config.lr
    return config.final_lr + (config.lr - config.final_lr) * left / falling
