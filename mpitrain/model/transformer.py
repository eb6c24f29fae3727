"""Lists the units that a configuration asks for. Every family is a setting of this one model."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from mpitrain.config import ModelConfig
from mpitrain.model.attention import CrossAttention, SelfAttention, relative_bias
from mpitrain.model.embedding import Embedding, vocabulary_tiles
from mpitrain.model.feed_forward import FeedForward
from mpitrain.model.head import Head
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Shard
from mpitrain.model.stack_end import Bridge
from mpitrain.model.sublayer import Sublayer
from mpitrain.model.unit import Unit


class Transformer:
    """As one of `tensor_ranks` sees it."""

    def __init__(self, config: ModelConfig, tensor_rank: int = 0, tensor_ranks: int = 1, tiles: int = 1) -> None:
        self.config = config
        self.units: list[Unit] = []
        tensor = Shard(tensor_rank, tensor_ranks)
        tokens = vocabulary_tiles(config, "embedding.weight", tensor, tiles)

        def add_stack(stack: Stack, layers: int) -> None:
            attention = partial(SelfAttention, relative_bias=relative_bias(config, stack, tensor))
            kinds: dict[str, Callable[..., Sublayer]] = {"attention": attention}
            if stack == "decoder" and config.encoder_layers:
                kinds["cross_attention"] = CrossAttention
            kinds["feed_forward"] = FeedForward
            self.units.append(Embedding(config, stack, len(self.units), tokens))
            for layer in range(layers):
                for name, kind in kinds.items():
                    self.units.append(kind(config, f"{stack}.{layer}.{name}", stack, len(self.units), tensor))

        if config.encoder_layers:
            add_stack("encoder", config.encoder_layers)
            self.units.append(Bridge(config, "bridge", "encoder", len(self.units)))
        add_stack("decoder", config.decoder_layers)
        outputs = tokens if config.tied_embeddings else vocabulary_tiles(config, "head.weight", tensor, tiles)
        biases = vocabulary_tiles(config, "head.bias", tensor, tiles) if config.head_bias else ()
        self.head = Head(config, len(self.units), outputs, biases)
        self.units.append(self.head)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every logical tensor."""
        return {p.name: p.shape for unit in self.units for bucket in unit.buckets for p in bucket.parameters}

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))
