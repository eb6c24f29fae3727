"""The unit that runs a user's sublayer. Its weights are replicated over tensor ranks, like those of a norm."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from mpitrain.errors import InputError
from mpitrain.kernels.arena import Arena
from mpitrain.model import extensions
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Initializer, Parameter, Views
from mpitrain.model.spec import ModelSpec
from mpitrain.model.sublayer import EncoderOutput, Hidden, ResidualUnit
from mpitrain.model.workspace import Workspace

RESERVED = ("norm", "post_norm", "branch")
"""The frame's own parameters have names that start with these."""


def parameter_of(unit: str, extension: str, key: str, weight: extensions.Weight) -> Parameter:
    if not key.replace(".", "_").isidentifier() or key.split(".")[0] in RESERVED:
        raise InputError(f"the sublayer {extension!r} cannot call a weight {key!r}")
    if not weight.shape or min(weight.shape) < 1:
        raise InputError(f"the sublayer {extension!r} gives its weight {key!r} the empty shape {weight.shape}")
    if weight.std and weight.value:
        raise InputError(f"the sublayer {extension!r} gives its weight {key!r} both a std and a value")
    initializer = Initializer("normal", weight.std) if weight.std else Initializer("constant", weight.value)
    return Parameter(f"{unit}.{key}", key, tuple(map(int, weight.shape)), initializer)


def widened(work: Workspace, weights: Views) -> Views:
    """Only the kernels read weights that are held in bfloat16 as if they were not."""
    return {view: values.astype(work.kernels.dtype, copy=False) for view, values in weights.items()}


class CustomSublayer(ResidualUnit):
    replayable = False

    def __init__(self, spec: ModelSpec, name: str, stack: Stack, index: int, extension: str) -> None:
        self.extension = extension
        self.layer = extensions.SUBLAYERS.find(extension)(spec.config)
        self.parameters = [parameter_of(name, extension, key, weight) for key, weight in self.layer.weights().items()]
        super().__init__(spec, name, stack, index, self.parameters)

    def variant(self) -> Hashable:
        return self.extension

    def context(self, work: Workspace, arena: Arena) -> extensions.Context:
        sequences = work.batch.sequences(self.stack)
        return extensions.Context(work.kernels, sequences.segments.positions[sequences.own], arena.take)

    def store(self, out: Hidden, result: Any, method: str) -> None:
        if getattr(result, "shape", None) != out.shape:
            found = getattr(result, "shape", type(result).__name__)
            raise ValueError(f"{method} of the sublayer {self.extension!r} must give an array {out.shape}, not {found}")
        out[...] = result

    def estimate(self, work: Workspace, weights: Views, rows: int, arena: Arena, matmuls: int) -> None:
        """A dry run cannot call the user's code, so each matrix stands for a linear layer and its activation."""
        for parameter in self.parameters:
            if len(parameter.shape) == 2:
                y, x = (arena.take(rows, width) for width in parameter.shape)
                for _ in range(matmuls):
                    work.kernels.matmul(y, x, weights[parameter.view].T)

    def branch(
        self, work: Workspace, weights: Views, x: Hidden, encoder_output: EncoderOutput, arena: Arena
    ) -> tuple[Hidden, Any]:
        y = arena.take(*x.shape)
        saved = None
        if work.dry_run:
            self.estimate(work, weights, len(x), work.keep, matmuls=1)
        elif len(x):
            result, saved = self.layer.forward(self.context(work, work.keep), widened(work, weights), x)
            self.store(y, result, "forward")
        return y, saved

    def branch_backward(
        self, work: Workspace, weights: Views, gradients: Views, dy: Hidden, dencoder_output: EncoderOutput, saved: Any
    ) -> Hidden:
        dx = work.scratch.take(*dy.shape)
        # The user's code need not know what is frozen: such a gradient is computed, and dropped.
        frozen = [parameter for parameter in self.parameters if parameter.view not in gradients]
        dropped = {p.view: work.scratch.zeros(*p.shape, dtype=work.kernels.sum_dtype) for p in frozen}
        if work.dry_run:
            self.estimate(work, weights, len(dy), work.scratch, matmuls=2)
        elif len(dy):
            context = self.context(work, work.scratch)
            result = self.layer.backward(context, widened(work, weights), gradients | dropped, dy, saved)
            self.store(dx, result, "backward")
        return dx
