"""One unit's passes as the executor runs them: plain, or with activation checkpointing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from mpitrain.kernels import Array
from mpitrain.model import Activations, Unit, Workspace


def forward(unit: Unit, work: Workspace, activations: Activations, recompute: bool) -> tuple[Activations, Any]:
    """With `recompute`, only the output is kept, and the input stands in for what was saved."""
    if not recompute:
        return unit.forward(work, activations)

    def kept(array: Array) -> Array:
        if array is None or array is activations.hidden or array is activations.encoder_output:
            return array
        copy = work.keep.take(*array.shape)
        work.kernels.copy(copy, array)
        return copy

    out, _ = unit.forward(dataclasses.replace(work, keep=work.scratch), activations)
    return Activations(*map(kept, out)), activations


def backward(unit: Unit, work: Workspace, gradient: Activations, saved: Any, recompute: bool) -> Activations:
    if recompute and unit.saves:
        _, saved = unit.forward(dataclasses.replace(work, keep=work.operands), saved)
    return unit.backward(work, gradient, saved)


def weight_gradients(unit: Unit, work: Workspace, deferred: Sequence[Callable[[], None]]) -> None:
    """What a backward pass has left for a zero-bubble schedule to run later. They share one loan, as they do there."""
    with work.gradients(*unit.own_buckets if deferred else ()):
        for accumulate in deferred:
            accumulate()
