"""What weighs a mixture's experts: the router, and the gate of a shared expert."""

from __future__ import annotations

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np

from mpitrain.kernels import Accum, Float, Index
from mpitrain.model.linear import projection_matrix
from mpitrain.model.parameters import Views
from mpitrain.model.spec import ModelSpec
from mpitrain.model.workspace import Workspace


class Choice(NamedTuple):
    logits: Annotated[Float, "rows experts"]
    chosen: Annotated[Index, "rows k"]
    gates: Annotated[Accum, "rows k"]


class Router:
    """Every tensor rank routes all rows alike, but has only a partial sum of the gates' gradient."""

    def __init__(self, spec: ModelSpec, owner: str, name: str, outputs: int, k: int, sum_to_one: bool) -> None:
        self.view = f"{name}.weight"
        self.outputs = outputs
        self.k = k
        self.sum_to_one = sum_to_one
        matrix = projection_matrix(spec, f"{owner}.{name}", self.view, (outputs, spec.config.width), False)
        self.parameter = dataclasses.replace(matrix, axis=None, is_projection=False, in_tensor_parallel_region=True)

    def choose(self, work: Workspace, weights: Views, x: Annotated[Float, "rows width"]) -> tuple[Float, Index]:
        logits = work.keep.take(len(x), self.outputs)
        chosen = work.keep.take(len(x), self.k, dtype=np.int32)
        work.kernels.matmul(logits, x, weights[self.view].T)
        work.kernels.top(work.scratch.take(*chosen.shape, dtype=work.kernels.sum_dtype), chosen, logits)
        return logits, chosen

    def forward(self, work: Workspace, weights: Views, x: Annotated[Float, "rows width"]) -> Choice:
        logits, chosen = self.choose(work, weights, x)
        gates = work.keep.take(*chosen.shape, dtype=work.kernels.sum_dtype)
        work.kernels.gate(gates, logits, chosen, self.sum_to_one)
        return Choice(logits, chosen, gates)

    def backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dx: Annotated[Float, "rows width"],
        dgates: Annotated[Accum, "rows k"],
        x: Annotated[Float, "rows width"],
        choice: Choice,
        pressure: Annotated[Accum, "experts"] = None,
    ) -> None:
        """Adds to `dx`. Its rows may end before the choice's filler does."""
        kernels = work.kernels
        logits, chosen, gates = (part[: len(dx)] for part in choice)
        dlogits = work.scratch.take(*logits.shape)
        kernels.gate_backward(dlogits, dgates, gates, logits, chosen, self.sum_to_one, pressure)
        kernels.matmul(dx, dlogits[:, : self.outputs], weights[self.view], add=True)
        if self.view in gradients:
            kernels.matmul(gradients[self.view], dlogits[:, : self.outputs].T, x, add=True)


class SigmoidGate(Router):
    """A sigmoid is the first value of a softmax over its logit and 0."""

    def __init__(self, spec: ModelSpec, owner: str, name: str) -> None:
        super().__init__(spec, owner, name, outputs=1, k=1, sum_to_one=False)

    def choose(self, work: Workspace, weights: Views, x: Annotated[Float, "rows width"]) -> tuple[Float, Index]:
        logits = work.keep.zeros(len(x), 2)
        work.kernels.matmul(logits[:, :1], x, weights[self.view].T)
        return logits, work.keep.zeros(len(x), 1, dtype=np.int32)
