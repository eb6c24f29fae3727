"""Which rule updates a parameter, and what state that keeps. Optimizers, checkpoints and the planner all ask here."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mpitrain.config import TrainConfig
from mpitrain.model.parameters import Bucket, Parameter

WEIGHTS, FIRST_MOMENT, SECOND_MOMENT = STORED = "weights", "first_moment", "second_moment"
"""All that a checkpoint may hold of a parameter."""


class ParameterGroup(NamedTuple):
    name: str
    state: tuple[str, ...]
    """The arrays that it keeps beside a parameter's weights, each of the same shape."""


ADAMW = ParameterGroup("adamw", (FIRST_MOMENT, SECOND_MOMENT))
MUON = ParameterGroup("muon", (FIRST_MOMENT,))


def group_of(train: TrainConfig, parameter: Parameter) -> ParameterGroup:
    return MUON if train.optimizer == "muon" and parameter.is_projection else ADAMW


def group_spans(train: TrainConfig, bucket: Bucket) -> Iterator[tuple[ParameterGroup, slice]]:
    """Covers a trained bucket, padding included, with ranges that each hold one group."""
    placed = zip(bucket.parameters, bucket.offsets, strict=True)
    runs = itertools.groupby(placed, lambda pair: group_of(train, pair[0]))
    groups, starts = zip(*((group, next(run)[1]) for group, run in runs), strict=True)
    return zip(groups, itertools.starmap(slice, itertools.pairwise([*starts, bucket.size])), strict=True)
