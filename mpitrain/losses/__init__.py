"""The training losses, a file for each. `model/loss.py` is their interface."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.errors import InputError
from mpitrain.losses import cross_entropy, distillation, grpo, loss_terms, preference, r_drop, sequence
from mpitrain.model.extensions import LOSSES
from mpitrain.model.loss import Loss

CROSS_ENTROPY = "cross-entropy"
ADDITIONS: dict[str, Callable[[Any, TrainConfig], Loss]] = {
    "loss_terms": loss_terms.LossTerms,
    "consistency": r_drop.RDrop,
}
"""By the setting that turns it on, what is added to the cross-entropy. Each is built on those before it."""
POST_TRAINING = {"train.dropout": 0, "train.lora_dropout": 0, "train.label_smoothing": 0}
"""Dropout would make the model differ from its reference, and from the one that drew its samples."""
PREFERENCES = POST_TRAINING | {"train.beta": 0.1}
SMOOTHING = "train.label_smoothing"


class LossKind(NamedTuple):
    make: Callable[[ModelConfig, TrainConfig], Loss]
    settings: tuple[str, ...] = ()
    """Those that it reads, and that some other loss would ignore."""
    defaults: Mapping[str, Any] = {}
    rates: tuple[float, float] = (5e-5, 2e-4)
    """A fine-tune's learning rate, without LoRA and with it. Adapters start at zero, and so need more."""


def with_additions(model: ModelConfig, train: TrainConfig) -> Loss:
    loss: Loss = cross_entropy.CrossEntropy(train.label_smoothing, model.vocab_size)
    for setting, add in ADDITIONS.items():
        loss = add(loss, train) if getattr(train, setting) else loss
    return loss


KINDS = {
    CROSS_ENTROPY: LossKind(with_additions, (SMOOTHING,)),
    "dpo": LossKind(preference.DPO, ("train.beta", SMOOTHING), PREFERENCES, rates=(1e-6, 2e-5)),
    "ipo": LossKind(preference.IPO, ("train.beta",), PREFERENCES, rates=(1e-6, 2e-5)),
    "simpo": LossKind(
        preference.SimPO, ("train.beta", "train.simpo_gamma", SMOOTHING), PREFERENCES, rates=(1e-6, 2e-5)
    ),
    "cpo": LossKind(preference.CPO, ("train.beta", "train.cpo_alpha", SMOOTHING), PREFERENCES, rates=(1e-6, 1e-4)),
    "distill": LossKind(
        distillation.Distillation, ("train.teacher", "train.teacher_temperature", "train.teacher_weight", SMOOTHING)
    ),
    "grpo": LossKind(
        make=lambda _, train: grpo.PolicyGradient(train),
        settings=tuple(
            f"train.{name}"
            for name in ("beta", "rewards", "batch_prompts", "group_size", "max_new_tokens", "sample_temperature")
        ),
        defaults=POST_TRAINING | {"train.best_by": "reward", "train.eval_every": 100},
        rates=(1e-6, 1e-5),
    ),
}
"""The built-in losses. `CorpusKind.losses` says which of them suit a corpus."""
USERS = LossKind(lambda _, train: sequence.UsersLoss(train), ("train.beta",))
LOSSES.taken = tuple(KINDS)


def kind_of(name: str) -> LossKind:
    return KINDS.get(name or CROSS_ENTROPY, USERS)


def loss_of(model: ModelConfig, train: TrainConfig) -> Loss:
    kind = kind_of(train.loss)
    added = [setting for setting in ADDITIONS if getattr(train, setting)]
    if added and kind is not KINDS[CROSS_ENTROPY]:
        raise InputError(f"train.{added[0]} adds to the cross-entropy, which train.loss replaces; leave one out")
    return kind.make(model, train)
