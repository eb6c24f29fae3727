"""What users add from their own files, by name: schedules, losses and sublayers. `mpitrain.extend` is its face.

Settings and checkpoints hold only the names, so opening a file never runs code.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import numpy as np

from mpitrain.config import Layout, ModelConfig, TrainConfig
from mpitrain.errors import InputError
from mpitrain.kernels import Accum, Float, Index, Kernels


@dataclass(frozen=True)
class Weight:
    """A parameter of a sublayer. It starts from a normal distribution if `std` is given, and else as `value`."""

    shape: tuple[int, ...]
    std: float = 0.0
    value: float = 0.0


@dataclass(frozen=True)
class Context:
    """What a sublayer's pass may use."""

    kernels: Kernels
    positions: Annotated[Index, "rows"]
    """Each row's position in its sequence. Sequences are packed end to end, and each starts at 0."""
    empty: Callable[..., Float]
    """`empty(rows, columns)` gives a buffer for a kernel's output, which lasts through the backward pass."""


class Sublayer(ABC):
    """A residual branch. mpitrain adds the norm, the dropout and the residual sum."""

    mixes_tokens = False
    """Set this if a row's output depends on other rows of its sequence."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @abstractmethod
    def weights(self) -> Mapping[str, Weight]:
        """Its parameters, by name."""

    @abstractmethod
    def forward(
        self, context: Context, weights: Mapping[str, Float], x: Annotated[Float, "rows width"]
    ) -> tuple[Annotated[Float, "rows width"], Any]:
        """Returns the output, and whatever `backward` needs, but no weight. It must not change `x`."""

    @abstractmethod
    def backward(
        self,
        context: Context,
        weights: Mapping[str, Float],
        gradients: Mapping[str, Accum],
        dy: Annotated[Float, "rows width"],
        saved: Any,
    ) -> Annotated[Float, "rows width"]:
        """Adds to the `gradients` in place, and returns the gradient of `x`."""


class SequenceLoss(ABC):
    """A training loss that is a function of one whole sequence. It replaces the cross-entropy."""

    metrics: tuple[str, ...] = ()
    """The names of further numbers that `compute` returns, for the log."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    @abstractmethod
    def compute(self, log_p: Annotated[np.ndarray, "tokens"]) -> tuple[Any, ...]:
        """From its labels' log-probabilities: the sequence's loss, the derivative by `log_p`, and each metric."""


Schedule = Callable[[int, TrainConfig], float]
LossTerm = Callable[[np.ndarray, np.ndarray], tuple[Any, Any, Any]]
T = TypeVar("T")


class Extensions(Generic[T]):
    def __init__(self, setting: str, what: str, taken: tuple[str, ...] = (), reserved: tuple[str, ...] = ()) -> None:
        """The setting itself accepts the names that are `taken`, and not those that are `reserved`."""
        self.setting = setting
        self.what = what
        self.taken = taken
        self.reserved = reserved
        self.entries: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """A decorator. A name that is registered again gets the new meaning, as a notebook's cell expects."""
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
            raise InputError(f"a {self.what} needs a name of letters, digits, _ and -, not {name!r}")
        if name in self.taken + self.reserved:
            raise InputError(f"{name!r} is the name of a built-in {self.what}; choose another")

        def add(entry: T) -> T:
            self.entries[name] = entry
            return entry

        return add

    def find(self, name: str) -> T:
        if name not in self.entries:
            known = f" (only {', '.join(self.entries)})" if self.entries else ""
            built_in = f"Built in are {', '.join(self.taken)}. " if self.taken else ""
            raise InputError(
                f"{self.setting} needs the extension {name!r}, and no {self.what} of that name is registered{known}. "
                f"{built_in}"
                "Give the file that defines it with --extension FILE, or import it before calling mpitrain."
            )
        return self.entries[name]


SCHEDULES: Extensions[Schedule] = Extensions("train.schedule", "schedule")
LOSS_TERMS: Extensions[LossTerm] = Extensions("train.loss_terms", "loss term")
LOSSES: Extensions[type[SequenceLoss]] = Extensions("train.loss", "loss")
REWARDS: Extensions[Callable[..., Any]] = Extensions("--reward", "reward", taken=("exact", "number", "chrf", "bleu"))
SUBLAYERS: Extensions[type[Sublayer]] = Extensions(
    "model.sublayers", "sublayer", reserved=("attention", "delta_net", "cross_attention", "feed_forward")
)


def learning_rate(config: TrainConfig, step: int) -> float:
    rate = float(SCHEDULES.find(config.schedule)(step, config))
    if not 0 <= rate < math.inf:
        raise InputError(f"the schedule {config.schedule!r} gives step {step} the learning rate {rate}")
    return rate


def token_mixer(model: ModelConfig) -> str | None:
    return next((name for name in model.sublayers if SUBLAYERS.find(name).mixes_tokens), None)


def obstacle(model: ModelConfig, layout: Layout) -> str | None:
    """Why the model's extensions cannot work in a layout, if they cannot."""
    name = token_mixer(model)
    if name and layout.cp > 1:
        return f"the sublayer {name!r} mixes tokens, and context parallelism (--cp) would cut its sequences"
    if name and layout.sequence_parallel and layout.tp > 1:
        return f"the sublayer {name!r} mixes tokens, and sequence parallelism would cut its sequences"
    return None


def check_decoding(model: ModelConfig) -> None:
    if name := token_mixer(model):
        raise InputError(
            f"the sublayer {name!r} mixes tokens, so this model cannot decode a token at a time. "
            "It can be scored, and it validates by its loss with train.eval_sentences = 0."
        )
