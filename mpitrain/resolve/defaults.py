"""The one place where a setting that was not given gets its value."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpitrain.config import Changes, Config, Mark, ModelConfig, changed, changes_to, keys_with, preset_named
from mpitrain.errors import InputError

FINE_TUNING = {
    "train.preset": "",
    "train.lr": 5e-5,
    "train.warmup": 100,
    "train.decay": "linear",
    "train.batch_tokens": 4096,
}
FINE_TUNING_EPOCHS = 3
LORA_RATE = 2e-4
"""Adapters start at zero, and need several times the rate of whole weights."""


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
    if {**defaults, **changes}.get("train.lora_rank"):
        defaults["train.lr"] = LORA_RATE
    if "train.steps" not in changes:
        defaults["train.epochs"] = FINE_TUNING_EPOCHS
    config = changed(dataclasses.replace(preset_config("", facts.translates), model=model), {**defaults, **changes})

    allowed = {"model.family"}
    if config.model.sublayers[: len(model.sublayers)] == model.sublayers:  # Sublayers may be added.
        allowed.add("model.sublayers")
    shape = {key for key in keys_with(Mark.FIXED) if key.startswith("model.")} - allowed
    if refused := changes_to(dataclasses.replace(config, model=model), config, shape):
        raise InputError(f"a model from --init keeps its shape, but this changes {refused}")
    return config


def resolve(changes: Changes, facts: Facts) -> Config:
    """A new run's settings. Only its length in steps, and the warm-up that follows from it, need the batches."""
    if facts.origin:
        config = fine_tuning(facts.origin, changes, facts)
    else:
        preset = preset_config(changes.get("train.preset", ""), facts.translates)
        config = changed(preset, {"model.vocab_size": facts.vocabulary_size, **changes})
    if facts.is_stream and "data.window" not in changes:
        longest = facts.origin.window if facts.origin else config.model.context
        config = changed(config, {"data.window": min(longest, config.train.batch_tokens)})
    return config


def warmup_of(config: Config, longest: int) -> int:
    """For a run that was given none, and whose preset has `longest`. It must reach its rate in time to use it."""
    parts = 10 if config.train.init else 2
    return min(longest, max(config.train.steps // parts, 1))
