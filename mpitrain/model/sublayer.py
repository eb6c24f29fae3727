"""The frame that attention and feed-forward layers share: norm, project in, mix, project out, add.

The inner projection is split over tensor ranks by outputs and the outer one by inputs, so all that lies
between them is local.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from mpitrain.config import ModelConfig
from mpitrain.kernels import Array, Dropout
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Bucket, Parameter, Shard, Views
from mpitrain.model.unit import Activations, Normed, Unit, norm, norm_backward, norm_parameters
from mpitrain.model.workspace import Workspace


class Saved(NamedTuple):
    normed: Normed
    entering: Array
    inner: Array
    mixed: Array
    mixing: Any


class Sublayer(Unit):
    bucket: Bucket

    def __init__(self, config: ModelConfig, name: str, stack: Stack, index: int, tensor: Shard) -> None:
        super().__init__(config, name, stack, index)
        self.tensor = tensor
        self.bucket = Bucket(name, [*norm_parameters(config, name), *self.projections()])

    @abstractmethod
    def projections(self) -> list[Parameter]: ...

    @abstractmethod
    def mix(self, work: Workspace, weights: Views, inner: Array, memory: Array) -> tuple[Array, Any]:
        """From the inner projection's output to the outer one's input; and what `mix_backward` needs."""

    @abstractmethod
    def mix_backward(self, work: Workspace, weights: Views, dmixed: Array, dmemory: Array, saved: Saved) -> Array:
        """Returns the gradient of `inner`, in `work.operands`."""

    def projection(self, name: str, role: str, outputs: int, inputs: int) -> list[Parameter]:
        config, outer = self.config, role == "outer"
        start_as: Any = {
            "fan-in": ("uniform", inputs**-0.5),
            "xavier": ("uniform", math.sqrt(6 / (inputs + outputs))),
            "gpt2": ("normal", 0.02 / math.sqrt(2 * config.decoder_layers) if outer else 0.02),
        }[config.initial_weights]
        name = f"{self.name}.{name}"
        weight = Parameter(f"{name}.weight", f"{role}.weight", (outputs, inputs), start_as, int(outer), self.tensor)
        if not config.biases:
            return [weight]
        if outer:  # added once, after the ranks' partial products are summed
            return [weight, Parameter(f"{name}.bias", "branch.bias", (outputs,), ("constant", 0.0))]
        return [
            weight,
            Parameter(f"{name}.bias", f"{role}.bias", (outputs,), ("constant", 0.0), 0, self.tensor),
        ]

    def branch_dropout(self, work: Workspace) -> Dropout | None:
        side = work.batch.sequences(self.stack)
        return work.dropout("dropout", self.outer_site, side.token_indices[side.own])

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, Saved]:
        side, pre_norm = work.batch.sequences(self.stack), self.config.norm_place == "pre"
        with work.buffers.weights(self.bucket) as weights:
            entering = activations.hidden
            if pre_norm:
                entering, normed = norm(self.config, work, self.bucket, entering)
            inner = work.project(
                work.hooks.copy_to_tensor_parallel_region(entering, side, work.scratch), weights, "inner", work.keep
            )
            mixed, mixing = self.mix(work, weights, inner, activations.encoder_output)
            branch = work.hooks.reduce_from_tensor_parallel_region(
                work.project(mixed, weights, "outer", work.scratch), side, work.scratch
            )
            out = work.keep.take(*branch.shape)
            work.kernels.residual(
                out, activations.hidden, branch, weights.get("branch.bias"), self.branch_dropout(work)
            )
            if not pre_norm:
                out, normed = norm(self.config, work, self.bucket, out)
        return Activations(out, activations.encoder_output), Saved(normed, entering, inner, mixed, mixing)

    def backward(self, work: Workspace, gradient: Activations, saved: Saved) -> Activations:
        kernels, side, dx = work.kernels, work.batch.sequences(self.stack), gradient.hidden
        pre_norm = self.config.norm_place == "pre"
        with work.buffers.weights(self.bucket) as weights, work.buffers.gradients(self.bucket) as gradients:
            if not pre_norm:
                norm_backward(self.config, work, self.bucket, dx, saved.normed)
            dbranch = work.operands.take(*dx.shape)
            kernels.residual_backward(dbranch, gradients.get("branch.bias"), dx, self.branch_dropout(work))
            dbranch = work.hooks.copy_to_tensor_parallel_region(dbranch, side, work.operands)
            dmixed = work.operands.take(*saved.mixed.shape)
            kernels.matmul(dmixed, dbranch, weights["outer.weight"])
            work.weight_gradient(self.bucket, "outer", dbranch, saved.mixed)

            dinner = self.mix_backward(work, weights, dmixed, gradient.encoder_output, saved)
            # Entering again spares sequence parallelism from keeping every rank's rows.
            work.weight_gradient(
                self.bucket,
                "inner",
                dinner,
                work.hooks.copy_to_tensor_parallel_region(saved.entering, side, work.operands),
            )
            dentering = work.scratch.take(*dbranch.shape)
            kernels.matmul(dentering, dinner, weights["inner.weight"])
            dentering = work.hooks.reduce_from_tensor_parallel_region(dentering, side, work.scratch)
            if pre_norm:
                norm_backward(self.config, work, self.bucket, dentering, saved.normed, add_to=dx)
            else:
                kernels.add(dx, dentering)
        return gradient

    def multiplications(self, source: float, target: float) -> float:
        own = source if self.stack == "encoder" else target
        matrices = (p for p in self.bucket.parameters if len(p.shape) == 2)
        return sum(p.largest_size * (source if p.role == "memory.weight" else own) for p in matrices)
