"""The interface of optimizers: a step, and the state of this rank's ranges, which loads and saves in any layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpitrain import storage
from mpitrain.config import TrainConfig
from mpitrain.kernels import Accum
from mpitrain.model.extensions import SCHEDULES
from mpitrain.optim.groups import check_patterns
from mpitrain.optim.offload import state_arrays
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.flat_buffers import BucketShard
from mpitrain.parallel.loading import Reader, in_pieces, read_owned
from mpitrain.weights.checkpoint import GROUPS


class State(NamedTuple):
    """The state of one range of a bucket, in the order of a checkpoint's groups."""

    master: Accum
    first_moment: Accum
    second_moment: Accum


class Optimizer(ABC):
    def __init__(self, engine: Engine, config: TrainConfig) -> None:
        check_patterns(config, engine.model.trained_shapes)
        if config.schedule:
            SCHEDULES.find(config.schedule)  # so that a missing one is refused before the first step
        self.engine = engine
        self.config = config
        self.kernels = engine.kernels
        self.shards = engine.buffers.trained_shards
        self.mixed = self.kernels.dtype != self.kernels.sum_dtype
        """Whether there are master weights. If not, the weights are their own."""
        self.offsets = {}
        length = 0
        for shard in self.shards:
            self.offsets[shard.bucket] = length
            length += len(shard.weights)
        with engine.comm.together():
            self.state = state_arrays(self.kernels, engine.layout, arrays=3 if self.mixed else 2, length=length)

    def step(self, lr: float, number: int, gradient_scale: float) -> None:
        """Collective. Updates the owned weights from their gradients times `gradient_scale`. `number` counts from 1."""
        with self.engine.timeline.span("update"):
            self.update(lr, number, gradient_scale)

    @abstractmethod
    def update(self, lr: float, number: int, gradient_scale: float) -> None:
        """The step's arithmetic. In mixed precision it also rounds the master weights into the weights."""

    def states(self, shard: BucketShard, span: slice, write: bool) -> Iterator[tuple[slice, State]]:
        """The state of a range of a bucket, a piece at a time, since it may be offloaded."""
        for piece in in_pieces(span, self.state.most):
            local = shard.local(piece)
            with self.state.open(self.offsets[shard.bucket] + local.start, local.stop - local.start, write) as arrays:
                yield piece, State(*arrays) if self.mixed else State(shard.weights[local], *arrays)

    def _unique_states(self, shard: BucketShard) -> Iterator[tuple[slice, State]]:
        """In pieces small enough to pass through the host."""
        for span in in_pieces(shard.unique):
            yield from self.states(shard, span, write=False)

    def load(self, readers: Sequence[Reader]) -> None:
        """Collective. Reads all weights with the first reader, and the moments if there are readers for them too."""
        engine = self.engine
        engine.load(readers[0], [shard for shard in engine.buffers.shards if shard.gradient is None])
        with engine.comm.together(), engine.comm.working("loading the weights"):
            pieces = read_owned(engine.mesh.replicate_group, self.shards, readers, self.kernels.sum_dtype)
            for shard, span, values in pieces:
                for piece, state in self.states(shard, span, write=True):
                    for array, stored in zip(state, values, strict=False):
                        self.kernels.upload(array, stored[piece.start - span.start : piece.stop - span.start])
                    if self.mixed:
                        self.kernels.copy(shard.weights[shard.local(piece)], state.master)
        engine.all_gather_weights()

    def checkpoint_pieces(self) -> Iterator[storage.Piece]:
        """Over all ranks, every trained tensor of every group once. A piece is valid until the next is asked for."""
        self.engine.buffers.drop_buffers()
        for shard in self.shards:
            for span, state in self._unique_states(shard):
                for group, array in zip(GROUPS, state, strict=True):
                    values = self.kernels.download(array)
                    for parameter, start, place in shard.bucket.pieces(span):
                        yield f"{group}/{parameter.name}", parameter.box, start, values[place]

    def weight(self, name: str) -> np.ndarray:
        """Collective. A whole logical weight as a checkpoint would hold it, which in mixed precision is the master."""
        if self.engine.is_frozen(name):
            return self.engine.weight(name)

        def masters(shard: BucketShard) -> Iterator[tuple[slice, Accum]]:
            return ((span, state.master) for span, state in self._unique_states(shard))

        return self.engine.assemble(name, masters)
