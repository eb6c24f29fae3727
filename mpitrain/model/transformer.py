"""Lists the units that a configuration asks for. Every family is a setting of this one model."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import cached_property

from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.model.attention import CrossAttention, SelfAttention, relative_bias
from mpitrain.model.custom_sublayer import CustomSublayer
from mpitrain.model.decode_state import DecodeSize
from mpitrain.model.delta_net import DeltaNet
from mpitrain.model.embedding import Embedding
from mpitrain.model.feed_forward import FeedForward
from mpitrain.model.gated_attention import GatedAttention
from mpitrain.model.head import Head
from mpitrain.model.joint_norm_attention import JointNormAttention
from mpitrain.model.loss import Loss
from mpitrain.model.mixture import MixtureOfExperts
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameter_groups import STORED, WEIGHTS, group_of
from mpitrain.model.parameters import Parameter, Shard
from mpitrain.model.spec import ModelSpec
from mpitrain.model.stack_end import Bridge
from mpitrain.model.sublayer import ResidualUnit
from mpitrain.model.token_table import TokenTable
from mpitrain.model.unit import Unit


class Transformer:
    """The model as one of `tensor_ranks` sees it. `train` adds adapters and freezes weights."""

    def __init__(
        self,
        config: ModelConfig,
        tensor_rank: int = 0,
        tensor_ranks: int = 1,
        tiles: int = 1,
        train: TrainConfig | None = None,
        loss: Loss | None = None,
        expert: Shard = Shard(),  # noqa: B008
    ) -> None:
        self.config = config
        self.train = train or TrainConfig()
        self.units: list[Unit] = []
        spec = ModelSpec(config, Shard(tensor_rank, tensor_ranks), self.train, expert)

        tokens = TokenTable(spec, "embedding", tiles)
        if config.is_encoder_decoder:
            self._add_stack(spec, "encoder", config.encoder_layers, tokens)
            self.units.append(Bridge(spec, "bridge", "encoder", len(self.units)))
        self._add_stack(spec, "decoder", config.decoder_layers, tokens)
        outputs = tokens if config.tied_embeddings else TokenTable(spec, "head", tiles)
        self.head = Head(spec, len(self.units), outputs, loss)
        self.units.append(self.head)

        self.mixtures = [unit for unit in self.units if isinstance(unit, MixtureOfExperts)]

        for unit in self.units:
            if not all(bucket.frozen for bucket in unit.buckets):
                break
            if isinstance(unit, ResidualUnit):
                unit.needs_backward = unit.saves = False

    def _add_stack(self, spec: ModelSpec, stack: Stack, layers: int, tokens: TokenTable) -> None:
        units = self.units
        bias = relative_bias(spec, stack)
        attention = JointNormAttention if spec.config.qk_norm_over_heads else SelfAttention
        attention = GatedAttention if spec.config.gated_attention else attention
        feed_forward = MixtureOfExperts if spec.config.experts else FeedForward
        units.append(Embedding(spec, stack, len(units), tokens))
        for layer in range(layers):
            if stack == "decoder" and layer in spec.config.delta_layers:
                units.append(DeltaNet(spec, f"{stack}.{layer}.delta_net", len(units)))
            else:
                units.append(attention(spec, f"{stack}.{layer}.attention", stack, len(units), layer, bias))
            if stack == "decoder" and spec.config.is_encoder_decoder:
                units.append(CrossAttention(spec, f"{stack}.{layer}.cross_attention", len(units)))
            units.append(feed_forward(spec, f"{stack}.{layer}.feed_forward", stack, len(units)))
            for extension in spec.config.sublayers:
                units.append(CustomSublayer(spec, f"{stack}.{layer}.{extension}", stack, len(units), extension))

    @cached_property
    def kinds(self) -> tuple[list[Unit], list[int]]:
        """The first unit of each kind, in the model's order; and for every unit, which of those stands for it."""
        numbers: dict[Hashable, int] = {}
        indices = [numbers.setdefault(unit.kind, len(numbers)) for unit in self.units]
        return [self.units[indices.index(number)] for number in numbers.values()], indices

    @cached_property
    def decode_size(self) -> DecodeSize:
        return DecodeSize(*map(sum, zip(*(unit.decode_size for unit in self.units), strict=True)))

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """By name. A table that is cut into tiles is given by its last."""
        return {p.name: p for unit in self.units for bucket in unit.logical_buckets for p in bucket.parameters}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every logical tensor."""
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    @property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.parameters.items() if not parameter.frozen}

    @property
    def checkpoint_shapes(self) -> dict[str, tuple[int, ...]]:
        """A checkpoint's datasets: the weights that train, and their optimizer's state."""
        return {
            f"{array}/{name}": shape
            for array in STORED
            for name, shape in self.trained_shapes.items()
            if array in (WEIGHTS, *group_of(self.train, self.parameters[name]).state)
        }

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def trained_parameter_count(self) -> int:
        return sum(map(math.prod, self.trained_shapes.values()))
