"""Each parameter's learning rate and decay, and the ranges of a bucket in which they are alike."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from mpitrain.config import TrainConfig
from mpitrain.errors import InputError
from mpitrain.model import Parameter
from mpitrain.model.parameter_groups import ParameterGroup, group_of
from mpitrain.parallel.flat_buffers import BucketShard


class UpdateRange(NamedTuple):
    """A range of a bucket that one kernel call can update."""

    span: slice
    lr_scale: float
    rate: float
    """A further factor, on the update but not on the decay."""
    decay_from: int
    """Where in the bucket weight decay starts; the range's end, if nothing in it decays."""

    @property
    def decays(self) -> bool:
        return self.decay_from < self.span.stop


def decays(parameter: Parameter) -> bool:
    """Matrices decay, embeddings included. Biases and norms do not."""
    return len(parameter.shape) > 1


def lr_scale(config: TrainConfig, parameter: Parameter) -> float:
    matching = [scale for pattern, scale in dict(config.lr_scale).items() if fnmatchcase(parameter.name, pattern)]
    return matching[-1] if matching else 1.0


def check_patterns(config: TrainConfig, trained: Collection[str]) -> None:
    for pattern in dict(config.lr_scale):
        if not any(fnmatchcase(name, pattern) for name in trained):
            examples = ", ".join(list(trained)[:4])
            raise InputError(f"train.lr_scale: {pattern!r} matches no parameter that trains, such as {examples}")


def update_ranges(shard: BucketShard, config: TrainConfig, group: ParameterGroup) -> Iterator[UpdateRange]:
    """Covers a group's parameters in a shard's owned range with as few ranges as their order allows."""
    current = None
    for parameter, _, place in shard.bucket.pieces(shard.owned):
        span = slice(shard.owned.start + place.start, shard.owned.start + place.stop)
        factors = lr_scale(config, parameter), parameter.rate
        own = UpdateRange(span, *factors, span.start if decays(parameter) else span.stop)
        wanted = group_of(config, parameter) == group
        if current and wanted and factors == (current.lr_scale, current.rate) and (own.decays or not current.decays):
            decay_from = current.decay_from if current.decays else own.decay_from
            current = UpdateRange(slice(current.span.start, span.stop), *factors, decay_from)
            continue
        if current:
            yield current
        current = own if wanted else None
    if current:
        yield current
