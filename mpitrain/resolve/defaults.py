"""The one place where a setting that was not given gets its value."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpitrain.config import Changes, Config, ModelConfig, changed, differences, preset_named
from mpitrain.config.recipes import LENGTHS
from mpitrain.config.settings import MOST_BATCH_TOKENS
from mpitrain.errors import InputError
from mpitrain.losses import CROSS_ENTROPY, kind_of
from mpitrain.model import Transformer

FINE_TUNING = {
    "train.preset": "",
    "train.warmup": 100,
    "train.decay": "linear",
    "train.batch_tokens": 4096,
    "train.balance": 0.0,
}
FINE_TUNING_EPOCHS = 3
STEPS_AN_EPOCH = 100
LEAST_BATCH_TOKENS = 512
"""A small corpus gets a smaller batch, since a few dozen steps teach little."""


class Origin(NamedTuple):
    """What the model of --init decides."""

    model: ModelConfig
    window: int
    settings: Mapping[str, Any]
    """Defaults that it brings, such as the rank of its adapters."""


class Facts(NamedTuple):
    translates: bool
    is_stream: bool
    """Whether the corpora are text that is cut to a window."""
    vocabulary_size: int
    origin: Origin | None = None
    target_tokens: int = 0
    """Those of an epoch; 0 if there is no corpus."""
    loss: str = CROSS_ENTROPY
    """The one that the corpora take by default."""


def gives_length(changes: Changes) -> bool:
    return any(changes.get(key) for key in LENGTHS)


def loss_asked(changes: Changes) -> str | None:
    return changes.get("train.loss") or ("distill" if changes.get("train.teacher") else None)


def check_shapes(old: ModelConfig, new: ModelConfig, flag: str, may_grow: bool) -> None:
    """Whatever changes no tensor's shape may change, such as the context and the rotary base."""
    before, after = Transformer(old).shapes, Transformer(new).shapes
    has_only_grown = may_grow and new.sublayers[: len(old.sublayers)] == old.sublayers
    if has_only_grown:  # Sublayers may be added.
        after = Transformer(dataclasses.replace(new, sublayers=old.sublayers)).shapes
    if before != after:
        refused = ", ".join(differences(Config(model=old), Config(model=new)).values())
        raise InputError(f"a model from {flag} keeps its shape, but this changes {refused}")


def preset_config(name: str, translates: bool) -> Config:
    if translates:
        return preset_named(name or "tiny")
    # A translator's shape serves as a language model's too.
    return changed(preset_named(name or "gpt2"), {"model.encoder_layers": 0, "train.label_smoothing": 0})


def fine_tuning(origin: Origin, changes: Changes, facts: Facts) -> Config:
    if changes.get("train.preset"):
        raise InputError("give a preset or a model to start from (--init), not both")
    model = dataclasses.replace(origin.model, vocab_size=max(origin.model.vocab_size, facts.vocabulary_size))
    defaults = {**FINE_TUNING, **origin.settings}
    has_adapters = bool({**defaults, **changes}.get("train.lora_rank"))
    defaults["train.lr"] = kind_of(changes["train.loss"]).rates[has_adapters]
    if facts.target_tokens and not facts.is_stream:  # A text's batch must hold its sequences.
        fitting = max(facts.target_tokens // STEPS_AN_EPOCH, LEAST_BATCH_TOKENS)
        defaults["train.batch_tokens"] = min(fitting, defaults["train.batch_tokens"])
    if not gives_length(changes):
        defaults["train.epochs"] = FINE_TUNING_EPOCHS
    config = changed(dataclasses.replace(preset_config("", facts.translates), model=model), {**defaults, **changes})
    check_shapes(model, config.model, "--init", may_grow=True)
    return config


def resolve(changes: Changes, facts: Facts) -> Config:
    """A new run's settings. Only its length in steps, and the warm-up that follows from it, need the batches."""
    if changes.get("train.anneal") and not gives_length(changes):
        raise InputError("--anneal ends a run that is resumed or branched; give a new one its length too, with --steps")
    loss = loss_asked(changes) or facts.loss
    changes = {**kind_of(loss).defaults, **changes, "train.loss": loss}
    if facts.origin:
        config = fine_tuning(facts.origin, changes, facts)
    else:
        preset = preset_config(changes.get("train.preset", ""), facts.translates)
        config = changed(preset, {"model.vocab_size": facts.vocabulary_size, **changes})
    if facts.is_stream and "data.window" not in changes:
        longest = facts.origin.window if facts.origin and "model.context" not in changes else config.model.context
        config = changed(config, {"data.window": min(longest, config.train.batch_tokens)})
    return with_samples(config)


def with_samples(config: Config) -> Config:
    """Under GRPO the batch is given in prompts, and its tokens are the most that their samples can have."""
    train = config.train
    if not train.samples:
        return config
    if train.batch_prompts * train.group_tokens > MOST_BATCH_TOKENS:
        raise InputError(f"train.batch_prompts x group_size x max_new_tokens may be at most {MOST_BATCH_TOKENS:,}")
    return changed(config, {"train.batch_tokens": train.batch_prompts * train.group_tokens})


def warmup_of(config: Config, longest: int) -> int:
    """For a run that was given none, and whose preset has `longest`. It must reach its rate in time to use it."""
    parts = 10 if config.train.init else 2
    return min(longest, max(config.train.steps // parts, 1))
