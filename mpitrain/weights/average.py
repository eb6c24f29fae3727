"""The mean of a run's newest checkpoints, read a box at a time like any other stored model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.console import Console
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.model import Parameter
from mpitrain.model.parameters import Box
from mpitrain.weights.checkpoint import WEIGHTS, Checkpoint
from mpitrain.weights.choosing import newest_whole, refusal

if TYPE_CHECKING:
    from mpitrain.comm import Communicator


class Averaged:
    source = ""
    """No name opens it again, so it cannot be the base of frozen weights."""

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        last = checkpoints[-1]
        self.checkpoints = checkpoints
        self.config = last.config
        self.model = last.model
        self.spec = last.spec
        self.step = last.step
        for other in checkpoints:
            if (other.model, other.file.blob("vocabulary")) != (last.model, last.file.blob("vocabulary")):
                raise InputError(f"cannot average {other.path} and {last.path}: their models or vocabularies differ")

    @property
    def vocabulary(self) -> Vocabulary:
        return self.checkpoints[-1].vocabulary

    @property
    def digest(self) -> str:
        return hashlib.sha256(" ".join(one.digest for one in self.checkpoints).encode()).hexdigest()

    @property
    def description(self) -> str:
        first = self.checkpoints[0]
        last = self.checkpoints[-1]
        return f"the mean of {len(self.checkpoints)} checkpoint(s), from step {first.step} to {last.description}"

    def read(self, parameter: Parameter, box: Box) -> np.ndarray:
        first = self.checkpoints[0].read(parameter, box)
        total = first.astype(np.float64)
        for checkpoint in self.checkpoints[1:]:
            total += checkpoint.read(parameter, box)
        return (total / len(self.checkpoints)).astype(first.dtype)


def open_average(comm: Communicator | None, run: str | os.PathLike[str], count: int, console: Console) -> Averaged:
    """The mean of the `count` newest checkpoints. With a communicator it is collective."""
    if not isinstance(count, int) or count < 1:
        raise InputError(f"--average takes a number of checkpoints, 1 or more, not {count!r}")
    found, damage = newest_whole(comm, Path(run), count, WEIGHTS)
    if not (found or damage):
        raise InputError(f"--average needs a run folder with checkpoints, and {run} is not one")
    if damage:
        raise refusal(Path(run), damage[0])
    if len(found) < count:
        raise InputError(
            f"cannot average {count} checkpoints: {run} has {len(found)}. "
            "Average fewer, or train with a larger train.keep."
        )
    console.say(f"Averaging the checkpoints of steps {', '.join(str(one.step) for one in found)}.")
    return Averaged(found)
