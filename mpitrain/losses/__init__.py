"""The training losses, a file for each. `model/loss.py` is their interface."""

from collections.abc import Callable
from typing import Any

from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.errors import InputError
from mpitrain.losses import cross_entropy, loss_terms, r_drop, sequence
from mpitrain.model.loss import Loss

ADDITIONS: dict[str, Callable[[Any, TrainConfig], Loss]] = {
    "loss_terms": loss_terms.LossTerms,
    "consistency": r_drop.RDrop,
}
"""By the setting that turns it on, what is added to the cross-entropy. Each is built on those before it."""


def loss_of(model: ModelConfig, train: TrainConfig) -> Loss:
    added = [setting for setting in ADDITIONS if getattr(train, setting)]
    if train.loss and added:
        raise InputError(f"train.{added[0]} adds to the cross-entropy, which train.loss replaces; leave one out")
    if train.loss:
        return sequence.BySequence(train)
    loss: Loss = cross_entropy.CrossEntropy(train.label_smoothing, model.vocab_size)
    for setting in added:
        loss = ADDITIONS[setting](loss, train)
    return loss
