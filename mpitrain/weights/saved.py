"""What every stored model offers, whatever its format."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from mpitrain.config import ModelConfig
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.model import Parameter
from mpitrain.model.parameters import Box
from mpitrain.weights.spec import InferenceSpec


class SavedModel(Protocol):
    @property
    def model(self) -> ModelConfig: ...

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def spec(self) -> InferenceSpec: ...

    @property
    def digest(self) -> str:
        """Equal for the same files of weights. It may have to read them, so ask on one rank."""

    @property
    def description(self) -> str:
        """What it is, for the user."""

    @property
    def step(self) -> int | None:
        """The training step, if it was trained here."""

    @property
    def source(self) -> str:
        """A name that opens these very weights again, from any folder; empty for a mean."""

    def read(self, parameter: Parameter, box: Box) -> np.ndarray:
        """One box of a logical tensor, without reading the rest."""
