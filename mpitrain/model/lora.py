"""Low-rank adapters (LoRA; Hu et al., 2021): a frozen projection W x becomes W x + alpha / rank * B A x.

The factor that meets the split side of W is split like it, and the other is replicated. So an adapter
adds no collective to a pass; only the replicated factor's gradient is summed over tensor ranks, once a step.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated

from mpitrain.config import TrainConfig
from mpitrain.kernels import Dropout, Float
from mpitrain.kernels.arena import Arena
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import ZEROS, Initializer, Parameter, Views
from mpitrain.model.spec import ModelSpec
from mpitrain.model.workspace import Workspace
from mpitrain.system.hashing import stable_hash

QKV = "qkv"
"""One adapter for queries, keys and values together, as PEFT gives GPT-2, which stores them as one matrix."""
GATE_UP = "gate_up"
"""Likewise for the gate and up projections of an expert."""
IN_QKV = "in_qkv"
"""Likewise in a delta net, whose three have no adapters of their own."""
TRIPLES = {QKV: ("query", "key", "value"), IN_QKV: ("in_query", "in_key", "in_value")}
PEFT_NAMES = {
    "query": ("q_proj", "q"),
    "key": ("k_proj", "k"),
    "value": ("v_proj", "v"),
    QKV: ("c_attn",),
    "output": ("o_proj", "out_proj", "o", "c_proj"),
    "gate": ("gate_proj", "w1", "wi_0"),
    "up": ("up_proj", "w3", "fc1", "wi", "wi_1", "c_fc"),
    "down": ("down_proj", "w2", "fc2", "wo", "c_proj"),
    IN_QKV: ("in_proj_qkv",),
    "in_strength": ("in_proj_b",),
    "in_step": ("in_proj_a",),
    "in_gate": ("in_proj_z",),
    "out": ("out_proj",),
}
FIRST_SITE = 1 << 30
"""The dropout sites of adapters lie above those of units."""


def scale_of(train: TrainConfig) -> float:
    return (train.lora_alpha or 2 * train.lora_rank) / train.lora_rank


def shared_adapter(projection: str) -> str:
    """The adapter that it may have in common with two neighbours, or else its own."""
    owner, _, kind = projection.rpartition(".")
    return next((f"{owner}.{name}" for name, kinds in TRIPLES.items() if kind in kinds), projection)


def adaptable(projections: Iterable[str]) -> dict[str, list[str]]:
    """Every adapter that these projections could have, with those that it would serve."""
    shared: dict[str, list[str]] = {}
    own = {}
    for projection in projections:
        shared.setdefault(shared_adapter(projection), []).append(projection)
        if projection.rpartition(".")[2] not in TRIPLES[IN_QKV]:
            own[projection] = [projection]
    return {name: served for name, served in shared.items() if len(served) == 3} | own


def matches(target: str, projection: str) -> bool:
    """A target is PEFT's name for a kind of projection, or a pattern for the end of our name."""
    kind = projection.rpartition(".")[2]
    if kind == QKV and not target.endswith((QKV, *PEFT_NAMES[QKV])):
        return False
    return target in ("all-linear", *PEFT_NAMES[kind]) or fnmatchcase(f".{projection}", f"*.{target}")


def is_target(train: TrainConfig, projection: str) -> bool:
    return train.lora_rank > 0 and any(matches(target, projection) for target in train.lora_targets or ["all-linear"])


def adapters_for(train: TrainConfig, projections: Iterable[str]) -> dict[str, list[str]]:
    """The targets among `adaptable`. A shared adapter takes the place of its projections' own."""
    targets = {name: served for name, served in adaptable(projections).items() if is_target(train, name)}
    return {name: served for name, served in targets.items() if shared_adapter(name) not in targets.keys() - {name}}


def factors(parameters: Mapping[str, Parameter]) -> dict[str, tuple[Parameter, Parameter]]:
    """A and B, by the name of each matrix that has an adapter."""
    found = {}
    for name, b in parameters.items():
        projection = name.removesuffix(".lora_b.weight")
        if projection != name:
            owner, _, kind = projection.rpartition(".")
            shared = f"{owner}.{GATE_UP}" if kind in ("gate", "up") else shared_adapter(projection)
            a = parameters.get(f"{projection}.lora_a.weight") or parameters[f"{shared}.lora_a.weight"]
            found[f"{projection}.weight"] = a, b
    return found


def factors_for(spec: ModelSpec, name: str, adapted: Mapping[str, Parameter], a: str, b: str) -> list[Parameter]:
    """One A and a B for each matrix, under the views `a` and `b`."""
    rank = spec.train.lora_rank
    first = next(iter(adapted.values()))
    inputs = first.shape[1]
    row_parallel = first.axis == 1
    factors = [
        Parameter(
            f"{name}.lora_a.weight",
            view=a,
            shape=(rank, inputs),
            initializer=Initializer("uniform", inputs**-0.5),
            axis=1 if row_parallel else None,
            shard=spec.tensor,
            in_tensor_parallel_region=not row_parallel,
        )
    ]
    return factors + [
        Parameter(
            f"{projection}.lora_b.weight",
            view=b,
            shape=(matrix.shape[0], rank),
            initializer=ZEROS,
            axis=None if row_parallel else 0,
            shard=spec.tensor,
            in_tensor_parallel_region=row_parallel,
        )
        for projection, matrix in adapted.items()
    ]


class Adapter:
    def __init__(
        self, spec: ModelSpec, name: str, stack: Stack, adapted: Mapping[str, Parameter], columns: slice
    ) -> None:
        """`adapted` has the matrices by their projections' names, and `columns` their place in the layer's output."""
        self.stack = stack
        self.columns = columns
        self.rank = spec.train.lora_rank
        self.scale = scale_of(spec.train)
        self.site = FIRST_SITE + stable_hash(name) % FIRST_SITE
        kind = name.rpartition(".")[2]
        self.a = f"{kind}.lora_a"
        self.b = f"{kind}.lora_b"
        self.parameters = factors_for(spec, name, adapted, self.a, self.b)
        self.first_column = self.parameters[0].box[1].start

    def dropout(self, work: Workspace) -> Dropout | None:
        token_indices = work.batch.sequences(self.stack).token_indices
        return work.dropout("lora_dropout", self.site, token_indices, self.first_column)

    def dropped(self, work: Workspace, x: Annotated[Float, "rows inputs"], arena: Arena) -> Float:
        dropout = self.dropout(work)
        if dropout is None:
            return x
        out = arena.take(*x.shape)
        work.kernels.residual(out, None, x, None, dropout)
        return out

    def forward(
        self, work: Workspace, weights: Views, y: Annotated[Float, "rows outputs"], x: Annotated[Float, "rows inputs"]
    ) -> Annotated[Float, "rows rank"]:
        """Adds to `y`, and returns what `backward` needs."""
        low = work.keep.take(len(x), self.rank)
        work.kernels.matmul(low, self.dropped(work, x, work.scratch), weights[self.a].T)
        work.kernels.scale(low, self.scale)
        work.kernels.matmul(y[:, self.columns], low, weights[self.b].T, add=True)
        return low

    def backward(
        self, work: Workspace, weights: Views, dx: Annotated[Float, "rows inputs"], dy: Annotated[Float, "rows outputs"]
    ) -> Annotated[Float, "rows rank"]:
        """Adds to `dx`, and returns the gradient of A x."""
        kernels = work.kernels
        dlow = work.operands.take(len(dy), self.rank)
        kernels.matmul(dlow, dy[:, self.columns], weights[self.b])
        kernels.scale(dlow, self.scale)
        dropout = self.dropout(work)
        if dropout is None:
            kernels.matmul(dx, dlow, weights[self.a], add=True)
        else:
            ddropped = work.scratch.take(*dx.shape)
            kernels.matmul(ddropped, dlow, weights[self.a])
            kernels.residual_backward(ddropped, None, ddropped, dropout)
            kernels.add(dx, ddropped)
        return dlow

    def accumulate(
        self,
        work: Workspace,
        gradients: Views,
        dy: Annotated[Float, "rows outputs"],
        low: Annotated[Float, "rows rank"],
        dlow: Annotated[Float, "rows rank"],
        dropped: Annotated[Float, "rows inputs"],
    ) -> None:
        if self.a in gradients:
            work.kernels.matmul(gradients[self.a], dlow.T, dropped, add=True)
        if self.b in gradients:
            work.kernels.matmul(gradients[self.b], dy[:, self.columns].T, low, add=True)
