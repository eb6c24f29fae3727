"""AdamW (Loshchilov and Hutter, 2019), on the ranges that this rank owns."""

from __future__ import annotations

from collections.abc import Iterator

from mpitrain.config import TrainConfig
from mpitrain.kernels import Adam, AdamRange
from mpitrain.model.parameter_groups import ADAMW, FIRST_MOMENT, SECOND_MOMENT, WEIGHTS
from mpitrain.optim.optimizer import Optimizer
from mpitrain.optim.ranges import update_ranges
from mpitrain.parallel.engine import Engine


class AdamW(Optimizer):
    def __init__(self, engine: Engine, config: TrainConfig) -> None:
        super().__init__(engine, config)
        self.updated = [(shard, each) for shard in self.shards for each in update_ranges(shard, config, ADAMW)]
        offloaded = any(arrays.offloaded for arrays in self.arrays.values())
        self.resident_ranges = None if offloaded else tuple(self._ranges())

    def update(self, lr: float, number: int, gradient_scale: float) -> None:
        adam = Adam(
            lr=lr,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            epsilon=self.config.epsilon,
            weight_decay=self.config.weight_decay,
            step=number,
            gradient_scale=gradient_scale,
        )
        if self.resident_ranges is not None:  # a device then needs one launch
            self.kernels.adamw_ranges(self.resident_ranges, adam)
            return
        for each in self._ranges():
            self.kernels.adamw(each, adam)

    def _ranges(self) -> Iterator[AdamRange]:
        """Where the state is offloaded, a range is written back when the next one is asked for."""
        for shard, updated in self.updated:
            for span, state in self.states(shard, updated.span, write=True):
                local = shard.local(span)
                yield AdamRange(
                    master=state[WEIGHTS],
                    rounded=shard.weights[local] if self.mixed else None,
                    first_moment=state[FIRST_MOMENT],
                    second_moment=state[SECOND_MOMENT],
                    gradient=shard.gradient[local],
                    decay_from=min(max(updated.decay_from - span.start, 0), len(state[WEIGHTS])),
                    lr_scale=updated.lr_scale * updated.rate,
                    decay_scale=1 / updated.rate,
                )
