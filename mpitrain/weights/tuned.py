"""Models that are stored in two parts: the tensors that trained, and the base model that has the frozen rest."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import numpy as np

from mpitrain.config import Config
from mpitrain.model import Parameter, Transformer, lora
from mpitrain.model.parameters import Box, Initializer
from mpitrain.model.spec import NEW_ROWS
from mpitrain.weights.saved import SavedModel

Reader = Callable[[Parameter, Box], np.ndarray]
ROWS_AT_ONCE = 4096
NEW_ROW_NOISE = 0.1
"""As a share of each column's deviation. It tells new tokens apart even where the embedding is frozen."""


class TrainedPart(SavedModel, Protocol):
    """A checkpoint, an average or a PEFT adapter. It reads only the tensors that `config` does not freeze."""

    @property
    def config(self) -> Config: ...


def starting_reader(base: SavedModel | None, seed: int) -> Reader:
    """Reads the base, and makes what it lacks: adapters, new sublayers, and the rows of new tokens."""
    held = Transformer(base.model).parameters if base else {}

    @cache
    def column_statistics(name: str) -> tuple[np.ndarray, np.ndarray]:
        assert base is not None
        rows, *columns = held[name].box
        sums = np.zeros((2, *held[name].shape[1:]))
        for start in range(0, rows.stop, ROWS_AT_ONCE):
            block = base.read(held[name], (slice(start, min(start + ROWS_AT_ONCE, rows.stop)), *columns))
            sums += block.sum(axis=0, dtype=np.float64), np.square(block, dtype=np.float64).sum(axis=0)
        mean, mean_square = sums / rows.stop
        return mean, np.sqrt(np.maximum(mean_square - mean**2, 0))

    def read(parameter: Parameter, box: Box) -> np.ndarray:
        if base is None or parameter.name not in held:
            return parameter.initial(seed, box)
        rows, *columns = box
        old_rows = held[parameter.name].shape[0]
        if rows.stop <= old_rows:
            return base.read(parameter, box)
        # New tokens start near the mean of the old ones, which disturbs the softmax little (Hewitt, 2021).
        mean, deviation = (statistic[tuple(columns)] for statistic in column_statistics(parameter.name))
        noise = dataclasses.replace(parameter, initializer=Initializer("normal", NEW_ROW_NOISE))
        new = mean + deviation * noise.initial(seed, (slice(max(rows.start, old_rows), rows.stop), *columns))
        if rows.start >= old_rows:
            return new
        return np.concatenate([base.read(parameter, (slice(rows.start, old_rows), *columns)), new])

    return read


class Tuned:
    """The whole model, with its adapters merged into the weights as they are read.

    Without a base, the frozen weights are those that the run's seed drew.
    """

    def __init__(self, trained: TrainedPart, base: SavedModel | None, averaged: Sequence[TrainedPart] = ()) -> None:
        """If `trained` is a mean, `averaged` are its terms: the mean of B A is not the product of the means."""
        self.trained = trained
        self.base = base
        self.terms = averaged or [trained]
        self.config = trained.config
        self.model = trained.model
        self.vocabulary = trained.vocabulary
        self.spec = trained.spec
        self.description = trained.description
        self.step = trained.step
        self.parameters = Transformer(self.model, train=self.config.train).parameters
        self.factors = lora.factors(self.parameters)
        self._read_frozen = starting_reader(base, self.config.train.seed)

    @property
    def source(self) -> str:
        return self.trained.source

    @property
    def digest(self) -> str:
        base = self.base.digest if self.base else self.config.train.seed
        scale = lora.scale_of(self.config.train) if self.factors else 0
        return hashlib.sha256(f"{self.trained.digest} {base} {scale}".encode()).hexdigest()

    def read_unmerged(self, parameter: Parameter, box: Box) -> np.ndarray:
        """It reads the adapters' own tensors too."""
        read = self._read_frozen if self.parameters[parameter.name].frozen else self.trained.read
        return read(parameter, box)

    def _with_new_rows(self, values: np.ndarray, box: Box, new_rows: Parameter) -> np.ndarray:
        rows, columns = box
        first = self.config.train.first_new_token
        start = max(rows.start, first)
        merged = values.astype(np.float64)
        if start < rows.stop:
            merged[start - rows.start :] += self.trained.read(
                new_rows, (slice(start - first, rows.stop - first), columns)
            )
        return merged

    def read(self, parameter: Parameter, box: Box) -> np.ndarray:
        values = self.read_unmerged(parameter, box)
        if new_rows := self.parameters.get(parameter.name.removesuffix(".weight") + NEW_ROWS):
            return self._with_new_rows(values, box, new_rows)
        if parameter.name not in self.factors:
            return values
        a, b = self.factors[parameter.name]
        rows, columns = box
        rank = slice(0, a.shape[0])
        scale = lora.scale_of(self.config.train) / len(self.terms)
        merged = values.astype(np.float64)
        for term in self.terms:
            read_a, read_b = (self._read_frozen if factor.frozen else term.read for factor in (a, b))
            merged += (scale * read_b(b, (rows, rank)).astype(np.float64)) @ read_a(a, (rank, columns))
        return merged
