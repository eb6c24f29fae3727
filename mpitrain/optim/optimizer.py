"""The interface of optimizers: a step, and the state of this rank's ranges, which loads and saves in any layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mpitrain import storage
from mpitrain.config import TrainConfig
from mpitrain.kernels import Accum
from mpitrain.model import Bucket, Parameter
from mpitrain.model.extensions import SCHEDULES
from mpitrain.model.parameter_groups import STORED, WEIGHTS, ParameterGroup, group_of, group_spans
from mpitrain.model.parameters import Box
from mpitrain.optim.offload import state_arrays
from mpitrain.optim.ranges import check_patterns
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.flat_buffers import BucketShard, clipped
from mpitrain.parallel.loading import Reader, in_pieces, read_owned

State = dict[str, Accum]
"""The master weights and the moments of a range, by their names in a checkpoint."""


class StateRange(NamedTuple):
    """An owned range of a bucket, and where it starts in its group's arrays."""

    group: ParameterGroup
    span: slice
    offset: int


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
        self.ranges: dict[Bucket, list[StateRange]] = {shard.bucket: [] for shard in self.shards}
        lengths: Counter[ParameterGroup] = Counter()
        for shard in self.shards:
            for group, whole in group_spans(config, shard.bucket):
                span = clipped(whole, shard.owned.start, shard.owned.stop)
                self.ranges[shard.bucket].append(StateRange(group, span, lengths[group]))
                lengths[group] += span.stop - span.start
        with engine.comm.together():
            self.arrays = {
                group: state_arrays(self.kernels, engine.layout, self.mixed + len(group.state), length)
                for group, length in lengths.items()
            }

    def close(self) -> None:
        for arrays in self.arrays.values():
            arrays.close()

    def step(self, lr: float, number: int, gradient_scale: float) -> None:
        """Collective. Updates the owned weights from their gradients times `gradient_scale`. `number` counts from 1."""
        with self.engine.timeline.span("update"):
            self.update(lr, number, gradient_scale)

    @abstractmethod
    def update(self, lr: float, number: int, gradient_scale: float) -> None:
        """The step's arithmetic. In mixed precision it also rounds the master weights into the weights."""

    def states(self, shard: BucketShard, span: slice, write: bool) -> Iterator[tuple[slice, State]]:
        """The state of a range of a bucket, a piece at a time, since it may be offloaded."""
        for group, owned, offset in self.ranges[shard.bucket]:
            store = self.arrays[group]
            for piece in in_pieces(clipped(span, owned.start, owned.stop), store.most):
                with store.open(offset + piece.start - owned.start, piece.stop - piece.start, write) as arrays:
                    if not self.mixed:
                        arrays = [shard.weights[shard.local(piece)], *arrays]
                    yield piece, dict(zip((WEIGHTS, *group.state), arrays, strict=True))

    def _unique_states(self, shard: BucketShard) -> Iterator[tuple[slice, State]]:
        """In pieces small enough to pass through the host."""
        for span in in_pieces(shard.unique):
            yield from self.states(shard, span, write=False)

    def load(self, readers: Sequence[Reader]) -> None:
        """Collective. Reads all weights with the first reader, and the moments if there are readers for them too."""
        engine = self.engine
        engine.load(readers[0], trained=False)
        own_readers = [partial(self._read, name, read) for name, read in zip(STORED, readers, strict=False)]
        for replicas, held in engine.buffers.by_holders(self.shards):
            with engine.comm.together(), engine.comm.working("loading the weights"):
                for shard, span, values in read_owned(replicas, held, own_readers, self.kernels.sum_dtype):
                    self._set_state(shard, span, values)
        engine.all_gather_weights()

    def _set_state(self, shard: BucketShard, span: slice, values: np.ndarray) -> None:
        for piece, state in self.states(shard, span, write=True):
            place = slice(piece.start - span.start, piece.stop - span.start)
            for name, stored in zip(STORED, values[:, place], strict=False):
                if name in state:
                    self.kernels.upload(state[name], stored)
            if self.mixed:
                self.kernels.copy(shard.weights[shard.local(piece)], state[WEIGHTS])

    def _read(self, name: str, read: Reader, parameter: Parameter, box: Box) -> np.ndarray:
        if name in (WEIGHTS, *group_of(self.config, parameter).state):
            return read(parameter, box)
        return np.zeros([span.stop - span.start for span in box])

    def checkpoint_pieces(self) -> Iterator[storage.Piece]:
        """Over all ranks, each dataset of a checkpoint once. A piece is valid until the next is asked for."""
        self.engine.buffers.drop_buffers()
        for shard in self.shards:
            for span, state in self._unique_states(shard):
                for name, array in state.items():
                    values = self.kernels.download(array)
                    for parameter, start, place in shard.bucket.pieces(span):
                        yield f"{name}/{parameter.name}", parameter.box, start, values[place]

    def weight(self, name: str) -> np.ndarray:
        """Collective. A whole logical weight as a checkpoint would hold it, which in mixed precision is the master."""
        if self.engine.is_frozen(name):
            return self.engine.weight(name)

        def masters(shard: BucketShard) -> Iterator[tuple[slice, Accum]]:
            return ((span, state[WEIGHTS]) for span, state in self._unique_states(shard))

        return self.engine.assemble(name, masters)
