"""AdamW (Loshchilov and Hutter, 2019), on the ranges that this rank owns."""

from __future__ import annotations

from typing import Any

from mpitrain.config import TrainConfig
from mpitrain.kernels import Adam
from mpitrain.optim import optimizer
from mpitrain.optim.groups import group_ranges
from mpitrain.parallel.engine import Engine


class AdamW(optimizer.Optimizer):
    def __init__(self, engine: Engine, config: TrainConfig) -> None:
        super().__init__(engine, config)
        self.ranges = [(shard, group) for shard in self.shards for group in group_ranges(shard)]

    def step(self, lr: float, number: int, gradient_scale: float) -> None:
        adam = Adam(
            lr=lr,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            epsilon=self.config.epsilon,
            weight_decay=self.config.weight_decay,
            step=number,
            gradient_scale=gradient_scale,
        )
        with self.engine.timeline.span("update"):
            self._update(adam)

    def _update(self, adam: Adam) -> None:
        for shard, group in self.ranges:
            for span, state in self.states(shard, group.span, write=True, most=self.state.most):
                local = shard.local(span)
                rounded = shard.weights[local] if self.mixed else None
                decay_from = min(max(group.decay_from - span.start, 0), len(state.master))
                self.kernels.adamw(
                    state.master,
                    rounded,
                    state.first_moment,
                    state.second_moment,
                    shard.gradient[local],
                    adam,
                    decay_from,
                )


class Optimizer(AdamW):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, TrainConfig())

    def squared_norm(self) -> Any:
        total = self.engine.squared_norm
        self.kernels.copy(total, None)
        for shard in self.shards:
            self.kernels.sum_squares(total, shard.gradient[shard.local(shard.unique)])
        return float(self.kernels.download(total)[0])

    def update(self, adam: Adam) -> None:
        self._update(adam)
        self.engine.all_gather_weights()
