"""What every unit is built from: the model's shape, this rank's shards of it, and what trains."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from fnmatch import fnmatchcase

from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.model.parameters import Bucket, Parameter, Shard

NEW_ROWS = ".new_rows"
"""Ends the name of what is learnt for a frozen table's last rows, and added to them."""


def is_adapter(name: str) -> bool:
    """Whether a parameter changes a frozen one, into which an export merges it."""
    return name.endswith((".lora_a.weight", ".lora_b.weight", NEW_ROWS))


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    tensor: Shard
    train: TrainConfig
    expert: Shard = Shard()  # noqa: RUF009

    def is_frozen(self, name: str) -> bool:
        if name.endswith(NEW_ROWS):
            return False
        if self.train.lora_rank and not is_adapter(name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self.train.freeze)

    def buckets(self, name: str, parameters: Iterable[Parameter], is_spread: bool = False) -> tuple[Bucket, ...]:
        """One for the parameters that train and one for those that are frozen, where there are any."""
        groups: dict[str, list[Parameter]] = {name: [], f"{name} (frozen)": []}
        trained, frozen = groups.values()
        for parameter in parameters:
            if self.is_frozen(parameter.name):
                frozen.append(dataclasses.replace(parameter, frozen=True))
            else:
                trained.append(parameter)
        return tuple(Bucket(label, group, is_spread) for label, group in groups.items() if group)

    def table(self, name: str, parameter: Parameter) -> Bucket:
        """A bucket of one parameter, which several units may share."""
        (bucket,) = self.buckets(name, [parameter])
        return bucket
