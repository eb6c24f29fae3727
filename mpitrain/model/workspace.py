"""All that a unit is lent for one pass: kernels, rows, weights, memory, and the hooks of parallelism."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from mpitrain.config import TrainConfig
from mpitrain.kernels import Array, Dropout, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model.packed_batch import PackedBatch, Sequences
from mpitrain.model.parameters import Bucket, Views
from mpitrain.model.positions import PositionTables


class ParameterBuffers(Protocol):
    """Views are valid inside the block only: under ZeRO they are gathered for it. Blocks may nest."""

    def weights(self, bucket: Bucket) -> AbstractContextManager[Views]: ...

    def gradients(self, bucket: Bucket) -> AbstractContextManager[Views]: ...


class Hooks:
    """Where parallelism enters the model. These are one process's, and do nothing.

    `enter` and `leave` are each other's backward pass, as are `gather_keys` and `scatter_keys`.
    """

    def copy_to_tensor_parallel_region(self, x: Array, side: Sequences, arena: Arena) -> Array:
        """Into a tensor-parallel region: from this rank's own rows to all rows."""
        return x

    def reduce_from_tensor_parallel_region(self, x: Array, side: Sequences, arena: Arena) -> Array:
        """Out of the region: from partial sums of all rows to full sums of own rows. May overwrite `x`."""
        return x

    def all_gather_over_tensor_ranks(self, x: Array, arena: Arena) -> Array:
        """Joins the tensor ranks' arrays along the first axis."""
        return x

    def all_gather_keys_values(self, unit: str, keys_values: Array, side: Sequences, arena: Arena) -> Array:
        """From the keys and values of this rank's rows to all that its queries may see."""
        return keys_values

    def reduce_scatter_keys_values(self, gradient: Array, side: Sequences, arena: Arena) -> Array:
        """From this rank's gradient of all keys and values to all ranks' gradient of its own."""
        return gradient


@dataclass(frozen=True)
class StepContext:
    config: TrainConfig
    dropout_key: Array
    loss_scale: Array
    """[1]: 1 / the step's global token count, times float16's loss scale."""


@dataclass
class Workspace:
    kernels: Kernels
    buffers: ParameterBuffers
    hooks: Hooks
    tables: PositionTables
    batch: PackedBatch
    keep: Arena
    """Lasts until this micro-batch's backward pass has ended."""
    scratch: Arena
    """Lasts until the unit returns."""
    training: StepContext | None = None
    deferred: list[Callable[[], None]] | None = None
    """If given, weight gradients are listed here for the schedule to run later."""

    @property
    def operands(self) -> Arena:
        """For arrays that `weight_gradient` reads."""
        return self.scratch if self.deferred is None else self.keep

    def dropout(self, setting: str, site: int, places: Array, first_column: int = 0) -> Dropout | None:
        if self.training is None or not (rate := getattr(self.training.config, setting)):
            return None
        return Dropout(rate, self.training.dropout_key, site, places, first_column)

    def project(self, x: Array, weights: Views, role: str, arena: Arena) -> Array:
        weight = weights[f"{role}.weight"]
        out = arena.take(len(x), len(weight))
        self.kernels.matmul(out, x, weight.T, weights.get(f"{role}.bias"))
        return out

    def weight_gradient(self, bucket: Bucket, role: str, dy: Array, x: Array) -> None:
        def accumulate() -> None:
            with self.buffers.gradients(bucket) as gradients:
                self.kernels.matmul(gradients[f"{role}.weight"], dy.T, x, add=True)
                if f"{role}.bias" in gradients:
                    self.kernels.sum_rows(gradients[f"{role}.bias"], dy)

        if self.deferred is None:
            accumulate()
        else:
            self.deferred.append(accumulate)
