"""AdamW over the ranges that this rank owns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpitrain import storage
from mpitrain.kernels import Adam, Array
from mpitrain.optim.offload import state_arrays
from mpitrain.parallel.data_parallel import BucketBuffer
from mpitrain.parallel.engine import PIECE, Engine, Reader, in_pieces
from mpitrain.weights.checkpoint import GROUPS


class State(NamedTuple):
    """One piece of a bucket."""

    slot: BucketBuffer
    span: slice
    arrays: list[Array]
    """Master weights, first moment and second moment."""


class Optimizer:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.kernels, self.slots = engine, engine.kernels, list(engine.buffers.slots.values())
        self.mixed = self.kernels.dtype != self.kernels.sum_dtype  # if not, the weights are their own master
        length = sum(slot.owned.stop - slot.owned.start for slot in self.slots)
        with engine.comm.together():
            self.state = state_arrays(self.kernels, engine.layout, 2 + self.mixed, length)
        self.total = self.kernels.empty(1, np.float64)

    def _pieces(self, span_of: Callable[[BucketBuffer], slice], write: bool, most: int = PIECE) -> Iterator[State]:
        offset = 0
        for slot in self.slots:
            for span in in_pieces(span_of(slot), most):
                with self.state.open(offset + span.start - slot.owned.start, span.stop - span.start, write) as arrays:
                    yield State(slot, span, arrays if self.mixed else [slot.part(slot.weights, span), *arrays])
            offset += slot.owned.stop - slot.owned.start

    def load(self, readers: Sequence[Reader]) -> None:
        """The weights, and the moments if there are readers for them too."""
        with self.engine.comm.together(), self.engine.comm.busy("loading the weights"):
            for slot, span, arrays in self._pieces(lambda slot: slot.owned, write=True):
                for array, read in zip(arrays, readers, strict=False):
                    self.engine.fill(array, slot, span, read)
                if self.mixed:
                    self.kernels.copy(slot.part(slot.weights, span), arrays[0])
        self.engine.buffers.all_gather_weights()

    def checkpoint_pieces(self) -> Iterator[storage.Piece]:
        self.engine.buffers.drop_buffers()
        for slot, span, arrays in self._pieces(lambda slot: slot.unique, write=False):
            for group, values in zip(GROUPS, map(self.kernels.download, arrays), strict=True):
                for parameter, start, place in slot.bucket.pieces(span):
                    yield f"{group}/{parameter.name}", parameter.box, start, values[place]

    def squared_norm(self) -> float:
        """This rank's part of the gradient's."""
        self.kernels.copy(self.total, None)
        for slot in self.slots:
            self.kernels.sum_squares(self.total, slot.part(slot.gradient, slot.unique))
        return float(self.kernels.download(self.total)[0])

    def update(self, adam: Adam) -> None:
        for slot, span, (master, first, second) in self._pieces(lambda slot: slot.owned, True, self.state.most):
            rounded = slot.part(slot.weights, span) if self.mixed else None
            decay_from = min(max(slot.bucket.decay_from - span.start, 0), len(master))
            self.kernels.adamw(master, rounded, first, second, slot.part(slot.gradient, span), adam, decay_from)
        self.engine.buffers.all_gather_weights()
