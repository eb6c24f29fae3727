"""What a unit remembers from one step of decoding to the next. Each unit makes its own, and the decoder holds them."""

from __future__ import annotations

from typing import Annotated, NamedTuple, Protocol

import numpy as np

from mpitrain.kernels import Accum, Float, Index, Kernels

HOST_CACHE_VALUES = 1 << 27
DEVICE_CACHE_VALUES = 1 << 31
"""The most that the states of a batch of samples hold."""
TYPICAL_TOKENS = 256
"""What a batch expects each of its samples to gain, at most."""
MOST_LOGPROBS = 1 << 23
"""In one step's whole distributions, which sampling and ensembles bring to the host."""

FEWEST_ROWS = 64


class DecodeState(Protocol):
    def begin(self, sequences: int) -> None:
        """Forgets the last batch, but may keep its memory."""

    def select(self, parents: np.ndarray) -> None:
        """Goes on with these sequences, each any number of times."""


class DecodeSize(NamedTuple):
    """How many values a state holds, on all tensor ranks together. Batches and plans are sized by it."""

    per_token: int = 0
    per_source_token: int = 0
    per_sequence: int = 0


class ReservedRows(NamedTuple):
    """Stands for a cache in one step, with the same calls however full it is."""

    kernels: Kernels
    buffer: Annotated[Float, "all_rows width"]
    places: Annotated[Index, "rows"]

    def extended(self, keys_values: Annotated[Float, "rows width"]) -> Annotated[Float, "all_rows width"]:
        self.kernels.place_rows(self.buffer, keys_values, self.places)
        return self.buffer


class KeyValueCache:
    """An attention layer's keys and values, in the order in which they were computed."""

    def __init__(self, kernels: Kernels, width: int) -> None:
        self.kernels = kernels
        # A host's pages cost nothing until they are written, while each move to a larger buffer touches new ones.
        self.growth = 2 if kernels.on_device else 8
        self.buffer = kernels.empty(0, kernels.dtype).reshape(0, width)
        self.address = 0
        self.filled = 0

    def begin(self, sequences: int) -> None:
        self.filled = 0

    def select(self, parents: np.ndarray) -> None:
        """No row moves: the segments point at each sequence's own."""

    def extended(self, keys_values: Annotated[Float, "rows width"]) -> Annotated[Float, "all_rows width"]:
        """After the first step the encoder output has no rows, so cross-attention sees just what it cached."""
        start = self.filled
        self._make_room(len(keys_values))
        self.filled += len(keys_values)
        if len(keys_values):
            self.kernels.copy(self.buffer[start : self.filled], keys_values)
        return self.buffer[: self.filled]

    def reserve(self, rows: int, places: Annotated[Index, "rows+filler"]) -> ReservedRows:
        """For a step that is replayed. The next one overwrites its filler."""
        self._make_room(len(places))
        self.filled += rows
        return ReservedRows(self.kernels, self.buffer, places)

    def _make_room(self, added: int) -> None:
        old, start = self.buffer, self.filled
        if start + added > len(old):
            # Cross-attention never grows after its first step.
            rows = max(start + added, FEWEST_ROWS) * self.growth if start else added
            self.buffer = self.kernels.empty(rows * old.shape[1], self.kernels.dtype).reshape(rows, old.shape[1])
            self.address = self.kernels.address(self.buffer)
            self.kernels.copy(self.buffer[:start], old[:start])


class RecurrentState:
    """A row of sums for each sequence, which starts at zero and which the unit updates in place."""

    def __init__(self, kernels: Kernels, width: int) -> None:
        self.kernels = kernels
        self.width = width
        self.begin(0)

    def begin(self, sequences: int) -> None:
        self.sequences = sequences
        self.held: Accum = None

    @property
    def rows(self) -> Annotated[Accum, "sequences width"]:
        """Made on first use, since most units belong to other pipeline stages."""
        if self.held is None:
            self.held = self._empty()
            self.kernels.copy(self.held, None)
        return self.held

    def select(self, parents: np.ndarray) -> None:
        unchanged = np.array_equal(parents, np.arange(self.sequences))
        self.sequences = len(parents)
        if self.held is not None and not unchanged:
            old, self.held = self.held, self._empty()
            for row, parent in enumerate(parents.tolist()):
                self.kernels.copy(self.held[row], old[parent])

    def _empty(self) -> Accum:
        return self.kernels.empty(self.sequences * self.width, self.kernels.sum_dtype).reshape(-1, self.width)
