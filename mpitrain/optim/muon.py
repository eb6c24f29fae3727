"""Muon (Jordan and others, 2024) for the layers' matrices, as `torch.optim.Muon` has it; AdamW for the rest.

Orthogonalising a part of a matrix gives another result than orthogonalising the whole. So, whatever the layout, each
whole logical matrix goes to one owner. In a round, each of their holders owns at most one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.config import TrainConfig
from mpitrain.kernels import Accum, Float, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Parameter
from mpitrain.model.parameter_groups import FIRST_MOMENT, MUON, WEIGHTS, group_of
from mpitrain.optim.adamw import AdamW
from mpitrain.optim.optimizer import State
from mpitrain.optim.ranges import lr_scale
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.flat_buffers import BucketShard, clipped

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
SMALLEST_NORM = 1e-7
ADAMW_RMS = 0.2
"""The update is scaled to about AdamW's root mean square, so that its rate and decay carry over (Liu and others)."""


class Projection(NamedTuple):
    parameter: Parameter
    shard: BucketShard
    offset: int
    """Where this rank's box of it starts in the bucket."""


class Round(NamedTuple):
    matrices: list[Projection]
    owners: Communicator
    """All ranks that hold a part of them."""
    copy_group: Communicator
    """Those that together hold them once."""


def newton_schulz(kernels: Kernels, arena: Arena, x: Annotated[Accum, "rows columns"]) -> None:
    """Replaces a matrix by one with the same singular vectors, and singular values near 1."""
    a, b, c = COEFFICIENTS
    squares = arena.zeros(1, dtype=np.float64)
    kernels.sum_squares(squares, x.reshape(-1))
    kernels.scale(x, 1 / max(math.sqrt(kernels.download(squares)[0]), SMALLEST_NORM))
    is_wide = x.shape[0] <= x.shape[1]
    current: Float = arena.take(*x.shape)
    following: Float = arena.take(*x.shape)
    gram: Float = arena.take(min(x.shape), min(x.shape))
    polynomial: Float = arena.take(*gram.shape)
    kernels.copy(current, x)
    for _ in range(NEWTON_SCHULZ_STEPS):
        if is_wide:
            kernels.matmul(gram, current, current.T)
        else:
            kernels.matmul(gram, current.T, current)
        kernels.copy(polynomial, gram)
        kernels.scale(polynomial, b / c)
        kernels.matmul(polynomial, gram, gram, add=True)
        kernels.scale(polynomial, c)
        kernels.copy(following, current)
        kernels.scale(following, a)
        if is_wide:
            kernels.matmul(following, polynomial, current, add=True)
        else:
            kernels.matmul(following, current, polynomial, add=True)
        current, following = following, current
    kernels.copy(x, current)


class Muon(AdamW):
    """A matrix keeps its momentum as the first moment."""

    def __init__(self, engine: Engine, config: TrainConfig) -> None:
        super().__init__(engine, config)
        self.rounds: list[Round] = []
        for holders, (_, shards) in zip(engine.mesh.holders, engine.buffers.by_holders(self.shards), strict=True):
            replica = holders.replicate_group.rank
            copy_group = engine.mesh.sharing(*holders.place, replica)
            owners = engine.mesh.sharing(*holders.place, order=replica * copy_group.size + copy_group.rank)
            matrices = [
                Projection(parameter, shard, offset)
                for shard in shards
                for parameter, offset in zip(shard.bucket.parameters, shard.bucket.offsets, strict=True)
                if group_of(config, parameter) == MUON
            ]
            # A round lasts as long as its dearest matrix, so matrices of like cost share one.
            matrices.sort(key=lambda matrix: -math.prod(matrix.parameter.shape) * min(matrix.parameter.shape))
            firsts = range(0, len(matrices), owners.size)
            self.rounds += [Round(matrices[first : first + owners.size], owners, copy_group) for first in firsts]
        self.keep = Arena(self.kernels)
        self.scratch = Arena(self.kernels)

    def update(self, lr: float, number: int, gradient_scale: float) -> None:
        super().update(lr, number, gradient_scale)
        for matrices, owners, copy_group in self.rounds:
            own: Accum = None
            for owner, matrix in enumerate(matrices):
                replica, root = divmod(owner, copy_group.size)
                arena = self.keep if owner == owners.rank else self.scratch
                direction = self._advance_momentum(matrix, gradient_scale, arena)
                if replica == owners.rank // copy_group.size:
                    copy_group.reduce(direction, root=root)  # the parts are zero elsewhere, so the sum is exact
                if owner == owners.rank:
                    own = direction
                self.scratch.clear()
            if own is not None:
                newton_schulz(self.kernels, self.scratch, own)
                self.scratch.clear()
            for owner, matrix in enumerate(matrices):
                is_owner = owner == owners.rank
                direction = own if is_owner else self._take(self.scratch, matrix.parameter.shape)
                owners.broadcast(direction, root=owner)
                self._apply(matrix, direction, lr * lr_scale(self.config, matrix.parameter))
                self.scratch.clear()
            self.keep.clear()

    def _take(self, arena: Arena, shape: tuple[int, ...]) -> Accum:
        return arena.take(*shape, dtype=self.kernels.sum_dtype)

    def _owned(self, matrix: Projection) -> Iterator[tuple[slice, slice, State]]:
        """Each piece that this rank owns: its place in the flat box, its place in the shard, and its state."""
        parameter, shard, offset = matrix
        span = clipped(shard.owned, offset, offset + parameter.size)
        for piece, state in self.states(shard, span, write=True):
            yield slice(piece.start - offset, piece.stop - offset), shard.local(piece), state

    def _advance_momentum(self, matrix: Projection, gradient_scale: float, arena: Arena) -> Accum:
        """Returns the logical matrix of Nesterov directions, with zeros where other ranks hold it."""
        kernels, parameter = self.kernels, matrix.parameter
        box = self.scratch.zeros(*parameter.local_shape, dtype=kernels.sum_dtype)
        for place, local, state in self._owned(matrix):
            direction = box.reshape(-1)[place]
            gradient = self._take(self.scratch, direction.shape)
            kernels.copy(gradient, matrix.shard.gradient[local])
            kernels.scale(gradient, (1 - MOMENTUM) * gradient_scale)
            kernels.scale(state[FIRST_MOMENT], MOMENTUM)
            kernels.add(state[FIRST_MOMENT], gradient)
            kernels.copy(direction, state[FIRST_MOMENT])
            kernels.scale(direction, MOMENTUM)
            kernels.add(direction, gradient)
        whole = arena.zeros(*parameter.shape, dtype=kernels.sum_dtype)
        if parameter.axis is not None or self.engine.mesh.tensor.rank == 0:
            kernels.copy(whole[parameter.box], box)
        return whole

    def _apply(self, matrix: Projection, direction: Annotated[Accum, "rows columns"], lr: float) -> None:
        kernels, parameter = self.kernels, matrix.parameter
        box = self._take(self.scratch, parameter.local_shape)
        kernels.copy(box, direction[parameter.box])
        for place, local, state in self._owned(matrix):
            change = box.reshape(-1)[place]
            kernels.scale(change, -lr * parameter.rate * ADAMW_RMS * math.sqrt(max(parameter.shape)))
            kernels.scale(state[WEIGHTS], 1 - lr * self.config.weight_decay)
            kernels.add(state[WEIGHTS], change)
            if self.mixed:
                kernels.copy(matrix.shard.weights[local], state[WEIGHTS])
