"""The families of Transformers that are settings of our one model, and which of them fits a model."""

import dataclasses

from mpitrain.config import ModelConfig
from mpitrain.errors import InputError
from mpitrain.weights.huggingface.families.decoders import GEMMA3, GPT2, LLAMA, MISTRAL, QWEN2, QWEN3
from mpitrain.weights.huggingface.families.encoder_decoders import BART, M2M100, MARIAN, MBART, MT5, PEGASUS, T5
from mpitrain.weights.huggingface.families.hybrids import QWEN3_5, QWEN3_5_MOE
from mpitrain.weights.huggingface.families.mixtures import GRANITE_MOE, MIXTRAL, OLMOE, QWEN3_MOE
from mpitrain.weights.huggingface.family import Family, Json

FAMILIES = (
    *(GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_5, GEMMA3),
    *(MIXTRAL, QWEN3_MOE, OLMOE, GRANITE_MOE, QWEN3_5_MOE),
    *(T5, MT5, PEGASUS, MARIAN, BART, MBART, M2M100),
)
"""Export takes the first that can express a model, unless `model.family` names another."""


def family_of(config: Json) -> Family:
    for family in FAMILIES:
        if family.model_type == config.get("model_type"):
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise InputError(f"model_type = {config.get('model_type')!r} is not supported, only {known}")


def text_part(config: Json) -> Json:
    """Of a model that also sees images, the language model's settings; of any other, all."""
    for family in FAMILIES:
        if family.nested_in and family.nested_in == config.get("model_type"):
            text = {key: value for key, value in config["text_config"].items() if value is not None}
            tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
            return config | text | {"model_type": family.model_type, "tie_word_embeddings": tied}
    return config


def model_of(config: Json) -> ModelConfig:
    """From a config.json. It is exported as the family that it came from."""
    family = family_of(config)
    model = family.read_config(config)
    return model if nearest_family(model) is family else dataclasses.replace(model, family=family.model_type)


def restated(family: Family, model: ModelConfig) -> ModelConfig:
    """The same function in settings nearer to the family's. Export makes the tensors that this adds."""
    lacks = family.lacks(model)
    if lacks.get("biases"):
        model = dataclasses.replace(model, biases=True)
    if lacks.get("positions") == "learned" and model.positions == "sinusoidal":
        model = dataclasses.replace(model, positions="learned")
    if lacks.get("scale_embeddings") is False:
        model = dataclasses.replace(model, scale_embeddings=False, tied_embeddings=False)
    return dataclasses.replace(model, head_bias=model.head_bias or "head.bias" in family.names)


def nearest_family(model: ModelConfig) -> Family:
    def distance(family: Family) -> tuple[bool, int, bool]:
        """Nobody gives up a kind of layer to export."""
        lacks = family.lacks(restated(family, model))
        return "delta_layers" in lacks, len(lacks), family.model_type != model.family

    alike = [family for family in FAMILIES if family.translates == model.is_encoder_decoder]
    return min([family for family in alike if family.has_experts == bool(model.experts)] or alike, key=distance)


def choose_family(model: ModelConfig) -> Family:
    if model.sublayers:
        raise InputError(f"the sublayer {model.sublayers[0]!r} cannot be exported: Transformers has no such layer")
    family = family_of({"model_type": model.family}) if model.family else nearest_family(model)
    if family.translates != model.is_encoder_decoder:
        raise InputError(f"model.family = {model.family} is another kind of model; one of the two has no encoder")
    if family.has_experts and not model.experts:
        raise InputError(f"model.family = {model.family} needs model.experts")
    if lacks := family.lacks(restated(family, model)):
        has = " and ".join(f"model.{key} = {str(getattr(model, key)).lower()}" for key in lacks)
        needs = " and ".join(str(value).lower() for value in lacks.values())
        raise InputError(
            f"no family of Transformers can express this model: it has {has}, where the nearest, "
            f"{family.architecture}, needs {needs}. Train with those settings to export."
        )
    return family
