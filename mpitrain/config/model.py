"""The shape of the model: `[model]`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from mpitrain.config.kinds import Count, Positive, PositiveAmount
from mpitrain.errors import InputError


@dataclass(frozen=True)
class ModelConfig:
    encoder_layers: Count = 4
    """0 makes a language model."""
    decoder_layers: Positive = 4
    """Each has self-attention, cross-attention if there is an encoder, and a feed-forward layer."""
    width: Positive = 128
    """Of embeddings and of the residual stream."""
    heads: Positive = 4
    """Query heads."""
    kv_heads: Count = 0
    """Key and value heads; 0 gives each query head its own."""
    head_width: Count = 0
    """0 is width / heads."""
    ffn_width: Positive = 256
    """Hidden width of the feed-forward layers."""
    vocab_size: Count = 0
    """Rows of the embedding; 0 is the vocabulary's size."""
    context: Positive = 1024
    """The longest sequence: the number of learned positions, if they are learned."""
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    """`relative` is T5's bias on attention scores."""
    rotary_base: PositiveAmount = 10000.0
    """The base of the rotary wavelengths."""
    relative_buckets: Annotated[int, "4 or more", lambda value: value >= 4] = 32
    """Distinct relative distances."""
    relative_distance: Positive = 128
    """Distances beyond this share a bucket."""
    norm: Literal["layer", "rms"] = "layer"
    """RMS norm does not centre, and has no bias."""
    norm_place: Literal["pre", "post"] = "pre"
    """Before each branch (and at the end of each stack), or after each residual sum."""
    norm_epsilon: PositiveAmount = 1e-5
    """Added to the variance."""
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    """Of the feed-forward layers."""
    gated: bool = False
    """Multiplies the activation by a second projection, as in SwiGLU."""
    biases: bool = True
    """In projections and layer norms."""
    head_bias: bool = False
    """A bias on the logits."""
    tied_embeddings: bool = True
    """The head uses the embedding's weights."""
    scale_embeddings: bool = True
    """Multiplies embeddings by the root of the width."""
    scale_attention: bool = True
    """Divides attention scores by the root of the head width."""
    scale_logits: bool = False
    """Divides the head's input by the root of the width."""
    initial_weights: Literal["fan-in", "xavier", "gpt2"] = "fan-in"
    """Uniform within 1 / root(inputs); Xavier's uniform; or N(0, 0.02) with smaller residual projections."""

    @property
    def is_encoder_decoder(self) -> bool:
        """A translator; otherwise it is a decoder-only language model."""
        return self.encoder_layers > 0

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    def __post_init__(self) -> None:
        if not self.head_width and self.width % self.heads:
            raise InputError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})")
        if self.heads % self.key_heads:
            raise InputError(f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})")
        if self.positions == "sinusoidal" and self.width % 2:
            raise InputError(f"sinusoidal positions need an even model.width, not {self.width}")
        if self.positions == "rotary" and self.head_size % 2:
            raise InputError(f"rotary positions need an even model.head_width, not {self.head_size}")
        if self.positions == "relative" and self.relative_distance <= self.relative_buckets // 2:
            raise InputError("model.relative_distance must be above half of model.relative_buckets")
