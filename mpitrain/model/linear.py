"""Column-parallel and row-parallel linear layers, as in Megatron-LM (Shoeybi et al., 2019).

A column-parallel layer splits its outputs over tensor ranks, and a row-parallel one its inputs, so that each rank
is left with a partial sum. Neither communicates: the sublayer that holds them does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from mpitrain.config import ModelConfig
from mpitrain.kernels import Float
from mpitrain.kernels.arena import Arena
from mpitrain.model import lora, mup
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import ZEROS, Bucket, Initializer, Parameter, Views
from mpitrain.model.spec import ModelSpec
from mpitrain.model.workspace import Workspace

SavedLinear = list[Annotated[Float, "rows rank"]]
"""What each of a layer's adapters keeps for the backward pass."""


class Matmul(NamedTuple):
    """Neighbouring projections that are stacked into one matrix: all of a layer's, unless only some are frozen."""

    weight: str
    bias: str
    """Keys in the unit's views. The second is missing there if the matmul adds no bias."""
    columns: slice


def initializer_of(config: ModelConfig, outputs: int, inputs: int, row_parallel: bool) -> Initializer:
    if config.initial_weights == "fan-in":
        return Initializer("uniform", inputs**-0.5)
    if config.initial_weights == "xavier":
        return Initializer("uniform", math.sqrt(6 / (inputs + outputs)))
    # GPT-2 scales down the projections that add to the residual stream.
    deviation = 0.02 / math.sqrt(mup.growth(config))
    return Initializer("normal", deviation / math.sqrt(2 * config.decoder_layers) if row_parallel else deviation)


def projection_matrix(spec: ModelSpec, name: str, view: str, shape: tuple[int, int], row_parallel: bool) -> Parameter:
    return Parameter(
        f"{name}.weight",
        view=view,
        shape=shape,
        initializer=initializer_of(spec.config, *shape, row_parallel),
        axis=1 if row_parallel else 0,
        shard=spec.tensor,
        is_projection=True,
        rate=mup.matrix_rate(spec.config, spec.train),
    )


class Linear:
    """One or more projections of the same input. Their outputs lie side by side."""

    row_parallel: bool
    fused_bias_gradient = False
    """Whether the kernel that makes `dy` also sums it into the bias's gradient."""

    def __init__(self, spec: ModelSpec, owner: str, stack: Stack, inputs: int, outputs: Mapping[str, int]) -> None:
        """`outputs` has each projection's name and width; `stack` is the one whose rows are projected."""
        self.parameters: list[Parameter] = []
        self.matmuls: list[Matmul] = []
        self.width = 0
        """The outputs that this rank computes."""

        def treatment(name: str) -> tuple[bool, ...]:
            frozen = [spec.is_frozen(f"{owner}.{name}.{part}") for part in ("weight", "bias")]
            return spec.config.has_bias(name), *frozen

        matrices: dict[str, Parameter] = {}
        columns: dict[str, slice] = {}
        for _, group in itertools.groupby(outputs, treatment):
            names = list(group)
            start = self.width
            for name in names:
                projection = f"{owner}.{name}"
                view, shape = f"{names[0]}.weight", (outputs[name], inputs)
                matrix = matrices[projection] = projection_matrix(spec, projection, view, shape, self.row_parallel)
                self.parameters.append(matrix)
                if spec.config.has_bias(name):
                    self.parameters.append(self.bias(spec, projection, names[0], outputs[name]))
                columns[projection] = slice(self.width, self.width + matrix.local_shape[0])
                self.width += matrix.local_shape[0]
            self.matmuls.append(Matmul(f"{names[0]}.weight", f"{names[0]}.bias", slice(start, self.width)))

        self.adapters = []
        for name, served in lora.adapters_for(spec.train, matrices).items():
            span = slice(columns[served[0]].start, columns[served[-1]].stop)
            self.adapters.append(lora.Adapter(spec, name, stack, {each: matrices[each] for each in served}, span))
            self.parameters += self.adapters[-1].parameters
        self.trains = not all(spec.is_frozen(parameter.name) for parameter in self.parameters)

    def bias(self, spec: ModelSpec, projection: str, first: str, outputs: int) -> Parameter:
        raise NotImplementedError

    def forward(
        self, work: Workspace, weights: Views, x: Annotated[Float, "rows inputs"], arena: Arena
    ) -> tuple[Annotated[Float, "rows outputs"], SavedLinear]:
        y = arena.take(len(x), self.width)
        for weight, bias, columns in self.matmuls:
            work.kernels.matmul(y[:, columns], x, weights[weight].T, weights.get(bias))
        return y, [adapter.forward(work, weights, y, x) for adapter in self.adapters if work.adapts]

    def backward(
        self,
        work: Workspace,
        weights: Views,
        buckets: Sequence[Bucket],
        dx: Annotated[Float, "rows inputs"],
        dy: Annotated[Float, "rows outputs"],
        x: Annotated[Float, "rows inputs"],
        saved: SavedLinear,
        add: bool = False,
    ) -> None:
        """Writes `dx`, or adds to it. `x` is read only if the layer `trains`; it and `dy` lie in `work.operands`."""
        kernels = work.kernels
        for index, (weight, _, columns) in enumerate(self.matmuls):
            kernels.matmul(dx, dy[:, columns], weights[weight], add=add or index > 0)
        dlows = [adapter.backward(work, weights, dx, dy) for adapter in self.adapters]
        if not self.trains:
            return
        dropped = [adapter.dropped(work, x, work.operands) for adapter in self.adapters]
        # Unlike a matmul, the sum of rows takes no range of columns.
        dys = [self.contiguous(work, dy, matmul.columns) for matmul in self.matmuls]

        def accumulate(gradients: Views) -> None:
            for (weight, bias, _), part in zip(self.matmuls, dys, strict=True):
                if weight in gradients:
                    kernels.matmul(gradients[weight], part.T, x, add=True)
                if bias in gradients and not self.fused_bias_gradient:
                    kernels.sum_rows(gradients[bias], part)
            for adapter, low, dlow, its_x in zip(self.adapters, saved, dlows, dropped, strict=True):
                adapter.accumulate(work, gradients, dy, low, dlow, its_x)

        work.weight_gradient(buckets, accumulate)

    def contiguous(self, work: Workspace, dy: Annotated[Float, "rows outputs"], columns: slice) -> Float:
        if len(self.matmuls) == 1:
            return dy
        part = work.operands.take(len(dy), columns.stop - columns.start)
        work.kernels.copy(part, dy[:, columns])
        return part


class ColumnParallelLinear(Linear):
    row_parallel = False

    def bias(self, spec: ModelSpec, projection: str, first: str, outputs: int) -> Parameter:
        return Parameter(f"{projection}.bias", f"{first}.bias", (outputs,), ZEROS, axis=0, shard=spec.tensor)


class RowParallelLinear(Linear):
    row_parallel = True
    BIAS = "branch.bias"
    """The view of its bias, which the sublayer adds once, after the ranks' partial sums are reduced."""

    def bias(self, spec: ModelSpec, projection: str, first: str, outputs: int) -> Parameter:
        return Parameter(f"{projection}.bias", self.BIAS, (outputs,), ZEROS)
