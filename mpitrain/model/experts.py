"""The experts that one rank holds of a layer: feed-forward networks without biases, which run as grouped matmuls.

Each expert's matrices are parameters of their own, so checkpoints, Muon and merged adapters treat them as any others.
In a bucket they lie one below the other. Tensor ranks split their hidden width.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from mpitrain.errors import InputError
from mpitrain.kernels import Float
from mpitrain.model import lora
from mpitrain.model.dispatch import Assignments, Dispatch
from mpitrain.model.linear import projection_matrix
from mpitrain.model.parameters import Bucket, Parameter, Views, cut
from mpitrain.model.spec import ModelSpec
from mpitrain.model.workspace import Workspace


class GroupedLinear:
    """The same projections of each expert. They share an adapter, as in PEFT."""

    def __init__(self, spec: ModelSpec, owner: str, names: Sequence[str], shape: tuple[int, int]) -> None:
        kind = "_".join(names)
        self.weight, self.a, self.b = (f"experts.{kind}.{part}" for part in ("weight", "lora_a", "lora_b"))
        self.rank = spec.train.lora_rank
        self.scale = lora.scale_of(spec.train) if self.rank else 0.0
        self.of_expert: list[list[Parameter]] = []
        treatments = set()
        for expert in range(spec.config.experts):
            projections = [f"{owner}.{expert}.{name}" for name in names]
            matrices = {each: projection_matrix(spec, each, self.weight, shape, kind == "down") for each in projections}
            parameters = list(matrices.values())
            targeted = {lora.is_target(spec.train, projection) for projection in projections}
            if any(targeted):
                parameters += lora.factors_for(spec, f"{owner}.{expert}.{kind}", matrices, self.a, self.b)
            treatments |= {("adapted", flag) for flag in targeted}
            treatments |= {(parameter.view, spec.is_frozen(parameter.name)) for parameter in parameters}
            self.of_expert.append(parameters)
        if len(dict(treatments)) < len(treatments):
            raise InputError(
                f"train.freeze and train.lora_targets must treat {' and '.join(names)} alike in all of {owner}"
            )
        self.trains = not all(spec.is_frozen(parameter.name) for parameter in parameters)

    def parameters(self, experts: slice) -> list[Parameter]:
        return sorted((p for own in self.of_expert[experts] for p in own), key=lambda parameter: parameter.view)

    def forward(
        self, work: Workspace, weights: Views, dispatch: Dispatch, y: Float, x: Float
    ) -> Annotated[Float, "rows rank"]:
        """Writes `y`, and returns what its adapters keep for the backward pass."""
        kernels, sizes = work.kernels, dispatch.sizes
        kernels.grouped_matmul(y, x, weights[self.weight], sizes, transposed=True)
        if self.a not in weights or not work.adapts:
            return None
        low = dispatch.take(work.keep, self.rank)
        kernels.grouped_matmul(low, x, weights[self.a], sizes, transposed=True)
        kernels.scale(low, self.scale)
        kernels.grouped_matmul(y, low, weights[self.b], sizes, transposed=True, add=True)
        return low

    def backward(
        self,
        work: Workspace,
        weights: Views,
        buckets: Sequence[Bucket],
        dispatch: Dispatch,
        dx: Float,
        dy: Float,
        x: Float,
        low: Annotated[Float, "rows rank"],
    ) -> None:
        kernels, sizes = work.kernels, dispatch.sizes
        kernels.grouped_matmul(dx, dy, weights[self.weight], sizes, transposed=False)
        operands = {self.weight: (dy, x)}
        if low is not None:
            dlow = dispatch.take(work.operands, self.rank)
            kernels.grouped_matmul(dlow, dy, weights[self.b], sizes, transposed=False)
            kernels.scale(dlow, self.scale)
            kernels.grouped_matmul(dx, dlow, weights[self.a], sizes, transposed=False, add=True)
            operands |= {self.a: (dlow, x), self.b: (dy, low)}

        def accumulate(gradients: Views) -> None:
            for view, pair in operands.items():
                if view in gradients:
                    kernels.grouped_weight_gradient(gradients[view], *pair, sizes)

        if self.trains:
            work.weight_gradient(buckets, accumulate)


class SavedExperts(NamedTuple):
    x: Annotated[Float, "arrived width"]
    projected: Annotated[Float, "arrived (gate+up)/tp"]
    hidden: Annotated[Float, "arrived expert_width/tp"]
    up_low: Annotated[Float, "arrived rank"]
    down_low: Annotated[Float, "arrived rank"]


class Experts:
    def __init__(self, spec: ModelSpec, name: str) -> None:
        self.config = config = spec.config
        names = ["gate", "up"] if config.gated else ["up"]
        self.up = GroupedLinear(spec, name, names, (config.expert_size, config.width))
        self.down = GroupedLinear(spec, name, ["down"], (config.width, config.expert_size))
        columns = cut(config.expert_size, *spec.tensor)
        self.hidden_width = columns.stop - columns.start
        self.projected_width = len(names) * self.hidden_width

        def buckets_of(experts: slice) -> tuple[Bucket, ...]:
            parameters = self.up.parameters(experts) + self.down.parameters(experts)
            return spec.buckets(name, parameters, is_spread=spec.expert.parts > 1)

        self.buckets = buckets_of(cut(config.experts, *spec.expert))
        self.whole_buckets = buckets_of(slice(None)) if spec.expert.parts > 1 else self.buckets
        """With the experts of the other ranks too."""

    def forward(
        self, work: Workspace, weights: Views, dispatch: Dispatch, out: Assignments, sent: Assignments
    ) -> SavedExperts:
        x = dispatch.deliver(sent, work.keep, work.scratch)
        projected = dispatch.take(work.keep, self.projected_width)
        hidden = dispatch.take(work.keep, self.hidden_width)
        up_low = self.up.forward(work, weights, dispatch, projected, x)
        work.kernels.activate(hidden, projected, self.config.activation, None)
        with dispatch.answering(out, work.scratch) as y:
            down_low = self.down.forward(work, weights, dispatch, y, hidden)
        return SavedExperts(x, projected, hidden, up_low, down_low)

    def backward(
        self,
        work: Workspace,
        weights: Views,
        dispatch: Dispatch,
        dsent: Assignments,
        dout: Assignments,
        saved: SavedExperts,
    ) -> None:
        dy = dispatch.deliver(dout, work.operands, work.scratch)
        dhidden = dispatch.take(work.scratch, self.hidden_width)
        dprojected = dispatch.take(work.operands, self.projected_width)
        self.down.backward(work, weights, self.buckets, dispatch, dhidden, dy, saved.hidden, saved.down_low)
        work.kernels.activate_backward(dprojected, dhidden, saved.projected, self.config.activation, None)
        with dispatch.answering(dsent, work.scratch) as dx:
            self.up.backward(work, weights, self.buckets, dispatch, dx, dprojected, saved.x, saved.up_low)
