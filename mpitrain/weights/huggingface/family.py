"""How a family's description in `families/` is applied, in both directions."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np

from mpitrain.config import Config, ModelConfig, changed
from mpitrain.config.model import Projection
from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.model.parameters import Box

Json = dict[str, Any]
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
"""Theirs to ours. Export writes the first that fits."""
IMMATERIAL = ("initial_weights", "family", "rotary_base", "relative_buckets", "relative_distance")
"""Settings that change nothing in a family that does not map them."""
EXPERT = r"(?<=\.experts)\.(\d+)"
"""Finds an expert's number in one of our names."""


class QuantisedError(InputError):
    pass


def attention(ours: str, theirs: str, *projections: str) -> dict[str, str]:
    """The names of an attention layer's query, key, value and output projections."""
    pairs = zip(("query", "key", "value", "output"), projections, strict=True)
    return {f"layer.{ours}.{our_name}": f"{theirs}.{their_name}" for our_name, their_name in pairs}


class Stored(NamedTuple):
    """One tensor of a Hugging Face file: some of ours, stacked along their first axis."""

    parts: dict[str, tuple[int, ...]]
    transposed: bool = False
    extra_axis: int | None = None
    """Where it has an axis of length 1 that ours lack."""
    unused_rows: int = 0
    """How many rows come before ours."""
    offset: float = 0.0
    """Our values are the stored ones plus this."""
    experts: int = 0
    """Above 0, so many experts' equal shares of the rows lie along a first axis of their own."""
    interleaved: bool = False
    """Instead, their columns alternate, as in PEFT's second factor."""

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        stacked = (self.unused_rows + sum(shape[0] for shape in shapes), *shapes[0][1:])
        if self.experts:
            rows, columns = stacked[0] // self.experts, stacked[1]
            return (rows, columns * self.experts) if self.interleaved else (self.experts, rows, columns)
        if (axis := self.extra_axis) is not None:
            return (*stacked[:axis], 1, *stacked[axis:])
        return stacked[::-1] if self.transposed else stacked

    def read(self, read_stored: Callable[[Box], np.ndarray], part: str, box: Box) -> np.ndarray:
        """A box of one of our tensors."""
        earlier = list(self.parts.values())[: list(self.parts).index(part)]
        first = self.unused_rows + sum(shape[0] for shape in earlier)
        if self.experts:
            expert, first = divmod(first, self.shape[-2])
        box = (slice(first + box[0].start, first + box[0].stop), *box[1:])
        if self.interleaved:
            return read_stored((box[0], slice(0, self.shape[1])))[:, expert :: self.experts][:, box[1]]
        if self.experts:
            return read_stored((slice(expert, expert + 1), *box))[0]
        if (axis := self.extra_axis) is not None:
            return read_stored((*box[:axis], slice(0, 1), *box[axis:])).squeeze(axis)
        values = read_stored(box[::-1]).T if self.transposed else read_stored(box)
        return values.astype(np.float64) + self.offset if self.offset else values

    def make(self, parts: list[np.ndarray]) -> np.ndarray:
        """From the values of our tensors."""
        if self.unused_rows:
            parts = [np.zeros((self.unused_rows, *parts[0].shape[1:]), parts[0].dtype), *parts]
        stacked = np.concatenate(parts) if parts[1:] else parts[0]
        if self.experts:
            stacked = stacked.reshape(self.experts, -1, stacked.shape[1])
            return stacked.transpose(1, 2, 0).reshape(self.shape) if self.interleaved else stacked
        if self.offset:
            stacked = stacked - self.offset
        return stacked.T if self.transposed else stacked


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    settings: Mapping[str, str]
    """From their keys to our settings. Keys that name one setting must agree.

    A key that starts with _ is in no file: `complete` works it out, and `derive` reads it.
    """
    fixed: Mapping[str, Any]
    """Our settings that the family has no key for, where they differ from `ModelConfig`'s defaults."""
    defaults: Mapping[str, Any]
    """The values of the keys that a config.json may leave out."""
    required: Mapping[str, Any]
    """Their keys of which we compute only this value, their default."""
    dropouts: Mapping[str, str]
    """From their keys to our training settings, so that training goes on there as it did here."""
    names: Mapping[str, str]
    """From our modules, or whole tensor names, to theirs. Modules with one name there are stacked.

    {stack} is encoder or decoder, {n} the layer, {last} the number of a layer's last sublayer, and {up} is "_1" in
    a gated model. {e} is an expert.
    """
    names_in_memory: Mapping[str, str] = field(default_factory=dict)
    """Those that Transformers changes as it loads a file."""
    last_words: Mapping[str, str] = field(default_factory=dict)
    """Theirs for our tensors that are called neither weight nor bias."""
    nested_in: str = ""
    """The `model_type` of a model that also sees images, and holds this one's settings as its `text_config`."""
    choices: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Our settings of which the family can express only these values."""
    prefix: str = ""
    """Missing from the names in a file that was saved without the head's class."""
    transposed: bool = False
    """Whether the layers' matrices are [inputs, outputs]."""
    position_offset: int = 0
    """The row of position 0 in a learned table."""
    norm_offset: float = 0.0
    """What a norm adds to its stored weight."""
    embedding_copies: tuple[str, ...] = ()
    sinusoid_tables: tuple[str, ...] = ()
    unused: str = ""
    """A pattern for tensors of older files that Transformers ignores too."""
    heads_divide_width: bool = False
    """Whether Transformers insists on it, though the head width has a key."""
    complete: Callable[[Json], Json] = field(default=dict)
    """Adds the keys that Transformers derives from others."""
    derive: Callable[[Json], Json] = field(default=dict)
    """Adds the keys that Transformers derives others from."""

    @property
    def translates(self) -> bool:
        return "encoder_layers" in self.settings.values()

    @property
    def has_experts(self) -> bool:
        return "experts" in self.settings.values()

    def in_memory(self) -> Family:
        return dataclasses.replace(self, names={**self.names, **self.names_in_memory})

    def read_config(self, theirs: Json) -> ModelConfig:
        """Refuses, by name, what we would compute differently."""
        given = {key: value for key, value in theirs.items() if value is not None}
        if "sliding_window" in theirs:  # the one key whose null does not ask for the default
            given.setdefault("sliding_window", 0)
        theirs = self.complete({**self.defaults, **given})
        if "quantization_config" in theirs:
            raise QuantisedError("it has a quantization_config, and quantised weights are not supported")
        for key, only in self.required.items():
            if theirs.get(key, only) != only:
                raise InputError(f"{key} = {json.dumps(theirs[key])} is not supported, only {json.dumps(only)}")
        ours = dict(self.fixed)
        for key, setting in self.settings.items():
            if (value := theirs.get(key)) is None:
                raise InputError(f"{key} is missing")
            if setting == "activation":
                if str(value) not in ACTIVATIONS:
                    raise InputError(f"{key} = {json.dumps(value)} is not supported, only {', '.join(ACTIVATIONS)}")
                value = ACTIVATIONS[value]
            if ours.setdefault(setting, value) != value:
                first = next(other for other in self.settings if self.settings[other] == setting)
                raise InputError(f"{key} must equal {first}; different values are not supported")
        return plain(changed(Config(), {f"model.{setting}": value for setting, value in ours.items()}).model)

    def write_config(self, model: ModelConfig) -> Json:
        activation = next(name for name, ours in ACTIVATIONS.items() if ours == model.activation)
        ours = dataclasses.asdict(plain(model))
        ours |= {"activation": activation, "kv_heads": model.key_heads, "head_width": model.head_size}
        if float(ours["attention_scale_width"]).is_integer():  # Transformers insists on the type
            ours["attention_scale_width"] = int(ours["attention_scale_width"])
        kind = {"architectures": [self.architecture], "model_type": self.model_type}
        theirs = self.derive(kind | {key: ours[setting] for key, setting in self.settings.items()})
        return {key: value for key, value in theirs.items() if not key.startswith("_")}

    def lacks(self, model: ModelConfig) -> dict[str, Any]:
        """The settings of this model that the family cannot express, with the values that it can."""
        model = plain(model)
        free = {*IMMATERIAL, *self.settings.values()} | ({"head_bias"} if "head.bias" in self.names else set())
        if self.heads_divide_width and model.width % model.heads:
            free -= {"head_width"}
        free -= {key for key, choices in self.choices.items() if getattr(model, key) not in choices}
        values = dataclasses.asdict(ModelConfig()) | dict(self.fixed)
        return {key: only for key, only in values.items() if key not in free and getattr(model, key) != only}

    def module(self, model: ModelConfig, ours: str) -> str:
        """Their name for one of our modules, such as `decoder.0.attention.query`."""
        stack, layer, part = re.findall(r"(?:(encoder|decoder)\.)?(?:(\d+)\.)?(.+)", ours)[0]
        expert = "".join(re.findall(EXPERT, part))
        pattern = self.names[f"layer.{re.sub(EXPERT, '', part)}" if layer else part]
        last, up = 2 if stack == "decoder" else 1, "_1" if model.gated else ""
        return pattern.format(stack=stack, n=layer, last=last, up=up, e=expert)

    def tensors(self, model: ModelConfig) -> dict[str, Stored]:
        """By their names."""
        found: dict[str, Stored] = {}
        for name, parameter in Transformer(model).parameters.items():
            module, _, kind = name.rpartition(".")
            stored = Stored(
                parts={},
                transposed=self.transposed and parameter.is_projection,
                extra_axis=0 if name == "head.bias" else 1 if module.endswith("_convolution") else None,
                unused_rows=self.position_offset if module.endswith(".positions") else 0,
                offset=self.norm_offset if name.endswith("norm.weight") else 0.0,
            )
            theirs = self.names.get(name) or f"{self.module(model, module)}.{self.last_words.get(kind, kind)}"
            if re.search(EXPERT, name) and "{e}" not in self.names["layer.feed_forward.experts.up"]:
                theirs, stored = self.module(model, module), stored._replace(experts=model.experts)
            found.setdefault(theirs, stored).parts[name] = parameter.shape
        return found


def plain(model: ModelConfig) -> ModelConfig:
    """With the default wherever that means the same, so that equal models compare equal."""
    full = tuple(layer for layer in range(model.decoder_layers) if not model.window_of(layer))
    slides = len(full) < model.decoder_layers
    same_rotary = model.sliding_rotary_base == model.rotary_base and model.rotary_scaling == "none"
    biased = tuple(name for name in get_args(Projection) if name in model.biased_projections)
    return dataclasses.replace(
        model,
        ffn_width=model.expert_size if model.experts else model.ffn_width,
        expert_width=0,
        kv_heads=0 if model.key_heads == model.heads else model.kv_heads,
        head_width=0 if model.head_size * model.heads == model.width else model.head_width,
        attention_scale_width=0.0 if model.attention_scale_width == model.head_size else model.attention_scale_width,
        biased_projections=() if model.biases else biased,
        sinusoids=model.sinusoids if model.positions == "sinusoidal" else "marian",
        first_sinusoid=model.first_sinusoid if model.positions == "sinusoidal" else 0,
        sliding_window=model.sliding_window if slides else 0,
        full_attention_layers=full if slides else (),
        sliding_rotary_base=model.sliding_rotary_base if slides and not same_rotary else 0.0,
    )
