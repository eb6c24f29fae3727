"""Layer norm and RMS norm, as parts of a unit."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from mpitrain.config import ModelConfig
from mpitrain.kernels import Accum, Float
from mpitrain.model.parameters import ONES, ZEROS, Parameter, Views
from mpitrain.model.workspace import Workspace


class SavedNorm(NamedTuple):
    x: Annotated[Float, "rows width"]
    stats: Annotated[Accum, "rows 2"]


class Norm:
    def __init__(self, config: ModelConfig, owner: str, name: str = "norm") -> None:
        self.epsilon = config.norm_epsilon
        self.center = config.norm == "layer"
        self.weight = f"{name}.weight"
        self.bias = f"{name}.bias"
        self.parameters = [Parameter(f"{owner}.{self.weight}", self.weight, (config.width,), ONES)]
        if config.biases and self.center:
            self.parameters.append(Parameter(f"{owner}.{self.bias}", self.bias, (config.width,), ZEROS))

    def forward(
        self, work: Workspace, weights: Views, x: Annotated[Float, "rows width"]
    ) -> tuple[Annotated[Float, "rows width"], SavedNorm]:
        out = work.keep.take(*x.shape)
        stats = work.keep.take(len(x), 2, dtype=work.kernels.sum_dtype)
        work.kernels.norm(out, stats, x, weights[self.weight], weights.get(self.bias), self.epsilon, self.center)
        return out, SavedNorm(x, stats)

    def backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dy: Annotated[Float, "rows width"],
        saved: SavedNorm,
        add_to: Annotated[Float, "rows width"] = None,
    ) -> None:
        """The input's gradient replaces `dy`, or is added to `add_to`."""
        add = add_to is not None
        dx = add_to if add else dy
        dweight = gradients.get(self.weight)
        dbias = gradients.get(self.bias)
        work.kernels.norm_backward(dx, dweight, dbias, dy, saved.x, saved.stats, weights[self.weight], self.center, add)
