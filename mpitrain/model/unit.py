"""What every unit of the model is, and the norm that most of them hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from mpitrain.config import ModelConfig
from mpitrain.kernels import Array
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Bucket, Parameter, Views
from mpitrain.model.workspace import Workspace


class Activations(NamedTuple):
    """What passes from unit to unit, and in the backward pass its gradient."""

    hidden: Array = None
    encoder_output: Array = None
    """The encoder's output. It lies inside the tensor-parallel region: all rows, with a partial gradient."""


class Unit(ABC):
    """A unit holds no arrays, so ZeRO, recomputation and pipelines can act on the model from outside."""

    bucket: Bucket | None = None
    """The weights that both passes need first, which ZeRO-3 fetches ahead."""
    shared: tuple[Bucket, ...] = ()
    """Its other buckets: tables that other units may name too."""
    saves = True
    """Whether the backward pass needs anything from the forward one."""

    def __init__(self, config: ModelConfig, name: str, stack: Stack, index: int) -> None:
        self.config, self.name, self.stack = config, name, stack
        self.outer_site, self.inner_site = 2 * index, 2 * index + 1  # of its dropout

    @property
    def buckets(self) -> tuple[Bucket, ...]:
        return (self.bucket, *self.shared) if self.bucket else self.shared

    @abstractmethod
    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, Any]:
        """Returns the next activations, and what `backward` needs. Leaves `activations` as it is."""

    @abstractmethod
    def backward(self, work: Workspace, gradient: Activations, saved: Any) -> Activations:
        """Adds to the weights' gradients and returns the input's. May overwrite `gradient`."""

    def multiplications(self, source: float, target: float) -> float:
        """In this rank's forward pass over one example of these lengths."""
        return 0.0


def norm_parameters(config: ModelConfig, prefix: str) -> list[Parameter]:
    starts = {"norm.weight": 1.0} | ({"norm.bias": 0.0} if config.biases and config.norm == "layer" else {})
    return [Parameter(f"{prefix}.{role}", role, (config.width,), ("constant", at)) for role, at in starts.items()]


class Normed(NamedTuple):
    x: Array
    stats: Array


def norm(config: ModelConfig, work: Workspace, bucket: Bucket, x: Array) -> tuple[Array, Normed]:
    out, stats = work.keep.take(*x.shape), work.keep.take(len(x), 2, dtype=work.kernels.sum_dtype)
    with work.buffers.weights(bucket) as weights:
        work.kernels.norm(out, stats, x, *scale_and_shift(weights), config.norm_epsilon, config.norm == "layer")
    return out, Normed(x, stats)


def norm_backward(
    config: ModelConfig, work: Workspace, bucket: Bucket, dy: Array, saved: Normed, add_to: Array = None
) -> None:
    """The input's gradient replaces `dy`, or is added to `add_to`."""
    dx, center = dy if add_to is None else add_to, config.norm == "layer"
    with work.buffers.weights(bucket) as weights, work.buffers.gradients(bucket) as gradients:
        dweight, dbias = scale_and_shift(gradients)
        work.kernels.norm_backward(dx, dweight, dbias, dy, *saved, weights["norm.weight"], center, dx is not dy)


def scale_and_shift(views: Views) -> tuple[Array, Array]:
    return views["norm.weight"], views.get("norm.bias")
