"""The shape of the model: `[model]`."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from mpitrain.config.kinds import Amount, Count, Positive, PositiveAmount, between
from mpitrain.config.marks import Mark, marked
from mpitrain.errors import InputError

MOST_LAYERS = 1024
MOST_WIDTH = 1 << 20
Projection = Literal["query", "key", "value", "output", "gate", "up", "down"]


class DeltaShape(NamedTuple):
    key_heads: int
    heads: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class ModelConfig:
    encoder_layers: Annotated[int, between(0, MOST_LAYERS)] = 4
    """0 makes a language model."""
    decoder_layers: Annotated[int, between(1, MOST_LAYERS)] = 4
    """Each has self-attention, cross-attention if there is an encoder, and a feed-forward layer."""
    width: Annotated[int, between(1, MOST_WIDTH)] = 128
    """The width of embeddings and of the residual stream."""
    heads: Annotated[int, between(1, 4096)] = 4
    """Query heads."""
    kv_heads: Count = 0
    """Key and value heads; 0 gives each query head its own."""
    head_width: Annotated[int, between(0, 4096)] = 0
    """0 is width / heads."""
    ffn_width: Annotated[int, between(1, MOST_WIDTH)] = 256
    """Hidden width of the feed-forward layers."""
    experts: Annotated[int, between(0, 4096)] = 0
    """Above 0, each feed-forward layer is a mixture of so many experts, which have no biases."""
    experts_per_token: Annotated[int, between(1, 4096)] = 2
    """How many of them the router chooses for a token."""
    expert_width: Annotated[int, between(0, MOST_WIDTH)] = 0
    """An expert's hidden width; 0 is `ffn_width`."""
    shared_expert_width: Annotated[int, between(0, MOST_WIDTH)] = 0
    """Above 0, the hidden width of one more expert, which every token passes, behind a sigmoid gate."""
    gates_sum_to_one: bool = True
    """Divides the chosen experts' probabilities by their sum."""
    vocab_size: Annotated[int, between(0, 1 << 24)] = marked(0, Mark.ZERO_UNSETS)
    """Rows of the embedding; 0 is the vocabulary's size."""
    context: Annotated[int, between(1, 1 << 24)] = 1024
    """The longest sequence: the number of learned positions, if they are learned."""
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    """`relative` is T5's bias on attention scores."""
    sinusoids: Literal["marian", "fairseq"] = "marian"
    """Whose table of sinusoids; their periods differ a little."""
    first_sinusoid: Annotated[int, between(0, 1 << 24)] = 0
    """The row of that table for a sequence's first token."""
    rotary_base: PositiveAmount = 10000.0
    """The base of the rotary wavelengths."""
    rotary_fraction: Annotated[float, between(0, 1)] = 1.0
    """The share of each head that rotary positions turn."""
    rotary_scaling: Literal["none", "linear", "llama3"] = "none"
    """Stretches all rotary wavelengths or, as Llama 3.1 does, only the long ones."""
    rotary_factor: PositiveAmount = 1.0
    """By how much `rotary_scaling` stretches them."""
    rotary_original_context: Positive = 8192
    """For `llama3`: the context that the model was first trained on."""
    rotary_low_frequency: PositiveAmount = 1.0
    """For `llama3`: waves with fewer periods in the original context are stretched in full."""
    rotary_high_frequency: PositiveAmount = 4.0
    """For `llama3`: waves with more periods in the original context stay as they are."""
    sliding_window: Count = 0
    """How many tokens a decoder's token sees, itself included; 0 is all before it."""
    full_attention_layers: tuple[Count, ...] = ()
    """The decoder layers, counted from 0, that have no sliding window."""
    sliding_rotary_base: Amount = 0.0
    """Gives layers with a sliding window unscaled rotary positions of this base; 0 treats them like the others."""
    gated_attention: bool = False
    """Multiplies self-attention's output by a sigmoid gate."""
    delta_layers: tuple[Count, ...] = ()
    """The decoder layers, counted from 0, that have a gated delta net in place of self-attention."""
    delta_heads: Annotated[int, between(0, 4096)] = 0
    """A delta net's value heads; 0 is `heads`."""
    delta_key_heads: Annotated[int, between(0, 4096)] = 0
    """Its query and key heads; 0 gives each value head its own."""
    delta_key_width: Annotated[int, between(0, 512)] = 0
    """Their width; 0 is that of attention's heads."""
    delta_value_width: Annotated[int, between(0, 512)] = 0
    """Likewise for its value heads."""
    delta_taps: Annotated[int, between(1, 16)] = 4
    """The tokens that its convolution reads."""
    relative_buckets: Annotated[int, between(4, 1 << 16)] = 32
    """Distinct relative distances."""
    relative_distance: Annotated[int, between(1, 1 << 20)] = 128
    """Distances beyond this share a bucket."""
    norm: Literal["layer", "rms"] = "layer"
    """RMS norm does not centre, and has no bias."""
    norm_place: Literal["pre", "post", "sandwich"] = "pre"
    """Before each branch and at each stack's end; after each residual sum; or as `pre`, and after each branch too."""
    norm_epsilon: PositiveAmount = 1e-5
    """Added to the variance."""
    qk_norm: bool = False
    """An RMS norm on each head's queries and keys in self-attention."""
    qk_norm_over_heads: bool = False
    """Makes that one norm over all heads, as in OLMoE."""
    embedding_norm: bool = False
    """A norm on the sum of token and position embeddings."""
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    """The feed-forward layers' activation."""
    gated: bool = False
    """Multiplies the activation by a second projection, as in SwiGLU."""
    biases: bool = True
    """In projections and layer norms."""
    biased_projections: tuple[Projection, ...] = ()
    """Projections that have a bias even without `biases`."""
    head_bias: bool = False
    """A bias on the logits."""
    tied_embeddings: bool = True
    """The head uses the embedding's weights."""
    scale_embeddings: bool = True
    """Multiplies embeddings by the root of the width."""
    scale_attention: bool = True
    """Divides attention scores by the root of the head width."""
    attention_scale_width: Amount = 0.0
    """Takes the head width's place in `scale_attention`, unless it is 0."""
    scale_logits: bool = False
    """Divides the head's input by the root of the width."""
    embedding_factor: PositiveAmount = 1.0
    """Multiplies embeddings, as in Granite."""
    branch_factor: PositiveAmount = 1.0
    """Multiplies each residual branch."""
    logit_divisor: PositiveAmount = 1.0
    """Divides the head's input."""
    initial_weights: Literal["fan-in", "xavier", "gpt2"] = "fan-in"
    """Uniform within 1 / root(inputs); Xavier's uniform; or N(0, 0.02) with smaller residual projections."""
    mup_base_width: Annotated[int, between(0, MOST_WIDTH)] = 0
    """Above 0, muP: the best rate at this width is the best at any. Set `head_width` if heads keep their width."""
    sublayers: tuple[str, ...] = ()
    """Names of sublayers from `mpitrain.extend`, which follow each layer's feed-forward sublayer."""
    family: str = ""
    """The `model_type` that `export` writes, where several can express the model. An import sets it if need be."""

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

    @property
    def expert_size(self) -> int:
        return self.expert_width or self.ffn_width

    @property
    def rotary_width(self) -> int:
        return int(self.head_size * self.rotary_fraction)

    @property
    def delta_shape(self) -> DeltaShape:
        heads = self.delta_heads or self.heads
        widths = self.delta_key_width or self.head_size, self.delta_value_width or self.head_size
        return DeltaShape(self.delta_key_heads or heads, heads, *widths)

    def has_bias(self, projection: str) -> bool:
        return self.biases or projection in self.biased_projections

    def window_of(self, layer: int) -> int:
        """A decoder layer's sliding window, or 0."""
        return 0 if layer in self.full_attention_layers else self.sliding_window

    def __post_init__(self) -> None:
        if not self.head_width and self.width % self.heads:
            raise InputError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})")
        if self.heads % self.key_heads:
            raise InputError(f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})")
        if self.positions == "sinusoidal" and self.width % 2:
            raise InputError(f"sinusoidal positions need an even model.width, not {self.width}")
        if self.positions == "rotary" and self.head_size % 2:
            raise InputError(f"rotary positions need an even model.head_width, not {self.head_size}")
        if self.rotary_fraction != 1 and (self.positions != "rotary" or self.rotary_width % 2 or not self.rotary_width):
            raise InputError("model.rotary_fraction needs rotary positions, and must leave a head 2, 4, ... columns")
        if self.delta_shape.heads % self.delta_shape.key_heads:
            raise InputError(
                f"model.delta_heads ({self.delta_shape.heads}) must be a multiple of model.delta_key_heads"
            )
        if self.positions == "relative" and self.relative_distance <= self.relative_buckets // 2:
            raise InputError("model.relative_distance must be above half of model.relative_buckets")
        if self.rotary_scaling != "none" and self.positions != "rotary":
            raise InputError("model.rotary_scaling needs model.positions = rotary")
        if self.rotary_factor != 1 and self.rotary_scaling == "none":
            raise InputError("model.rotary_factor needs a model.rotary_scaling")
        if self.rotary_low_frequency >= self.rotary_high_frequency:
            raise InputError("model.rotary_low_frequency must be below model.rotary_high_frequency")
        if self.qk_norm_over_heads and not self.qk_norm:
            raise InputError("model.qk_norm_over_heads needs model.qk_norm")
        if self.qk_norm_over_heads and self.gated_attention:
            raise InputError("model.qk_norm_over_heads and model.gated_attention do not work together")
        if 0 < self.experts < self.experts_per_token:
            raise InputError(f"model.experts_per_token ({self.experts_per_token}) is above model.experts")
        if len(set(self.sublayers)) < len(self.sublayers):
            raise InputError("model.sublayers names a sublayer twice")
