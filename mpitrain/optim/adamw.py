"""AdamW (Loshchilov and Hutter, 2019), on the ranges that this rank owns."""

from __future__ import annotations

from collections.abc import Iterator

from mpitrain.config import TrainConfig
from mpitrain.kernels import Adam, AdamRange
from mpitrain.model import Parameter
from mpitrain.optim.groups import group_ranges
from mpitrain.optim.optimizer import Optimizer
from mpitrain.parallel.engine import Engine


class AdamW(Optimizer):
    def __init__(self, engine: Engine, config: TrainConfig) -> None:
        super().__init__(engine, config)
        self.groups = [(shard, group) for shard in self.shards for group in group_ranges(shard, config, self.takes)]
        self.resident_ranges = None if self.state.offloaded else tuple(self._ranges())

    def takes(self, parameter: Parameter) -> bool:
        """Whether AdamW updates this parameter."""
        return True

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
            self.kernels.adamw_ranges((each,), adam)

    def _ranges(self) -> Iterator[AdamRange]:
        """Where the state is offloaded, a range is written back when the next one is asked for."""
        for shard, group in self.groups:
            for span, state in self.states(shard, group.span, write=True):
                local = shard.local(span)
                yield AdamRange(
                    master=state.master,
                    rounded=shard.weights[local] if self.mixed else None,
                    first_moment=state.first_moment,
                    second_moment=state.second_moment,
                    gradient=shard.gradient[local],
                    decay_from=min(max(group.decay_from - span.start, 0), len(state.master)),
                    lr_scale=group.lr_scale,
                )
