"""Transformers' families with a mixture of experts. `family.py` explains the fields."""

import dataclasses

from mpitrain.errors import InputError
from mpitrain.weights.huggingface.families.decoders import (
    ATTENTION,
    FEED_FORWARD,
    LLAMA,
    MISTRAL,
    QWEN3,
    SETTINGS,
    complete_attention_bias,
    complete_heads,
    derive_attention_bias,
    derive_rotary,
)
from mpitrain.weights.huggingface.family import Json

MLP = "model.layers.{n}.mlp"
SPARSE = "model.layers.{n}.block_sparse_moe"


def experts(gate: str, up: str, down: str) -> dict[str, str]:
    """Names without {e} are whole tensors that hold all experts."""
    names = zip(FEED_FORWARD, (gate, up, down), strict=True)
    return {f"layer.feed_forward.experts.{ours}": theirs for ours, theirs in names}


def as_in_memory(block: str, router: str) -> dict[str, str]:
    """The names that Transformers 5 computes with. PEFT uses them, and so does a file that was not converted back."""
    return {
        "layer.feed_forward.router": f"{block}.{router}",
        "layer.feed_forward.experts": f"{block}.experts",
        **experts(*(f"{block}.experts.{name}_proj" for name in ("gate_up", "gate_up", "down"))),
    }


QWEN_EXPERTS = {
    "layer.feed_forward.router": f"{MLP}.gate",
    **experts(*(f"{MLP}.experts.{{e}}.{name}_proj" for name in FEED_FORWARD)),
}
ROUTING = {"num_local_experts": "experts", "num_experts_per_tok": "experts_per_token"}
BIASES = {"_biased_projections": "biased_projections"}

MIXTRAL = dataclasses.replace(
    MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    settings={**MISTRAL.settings, **ROUTING},
    defaults={
        **MISTRAL.defaults,
        "sliding_window": 0,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    names={
        **LLAMA.names,
        "layer.feed_forward.router": f"{SPARSE}.gate",
        **experts(*(f"{SPARSE}.experts.{{e}}.{name}" for name in ("w1", "w3", "w2"))),
    },
    names_in_memory=as_in_memory(MLP, "gate"),
)


def complete_count(keys: Json) -> Json:
    """Transformers takes either name for the number of experts."""
    return keys | {"num_experts": keys.get("num_local_experts", keys["num_experts"])}


def complete_qwen3_moe(keys: Json) -> Json:
    window = keys["sliding_window"] if keys["use_sliding_window"] else 0
    return complete_count(complete_attention_bias(complete_heads(keys))) | {"sliding_window": window}


def derive_qwen3_moe(keys: Json) -> Json:
    return derive_attention_bias(MISTRAL.derive(keys)) | {"use_sliding_window": keys["sliding_window"] > 0}


QWEN_ROUTING = {
    "num_experts": "experts",
    "num_experts_per_tok": "experts_per_token",
    "norm_topk_prob": "gates_sum_to_one",
}
QWEN3_MOE = dataclasses.replace(
    QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    settings={
        **{key: setting for key, setting in MISTRAL.settings.items() if key != "intermediate_size"},
        **BIASES,
        **QWEN_ROUTING,
        "moe_intermediate_size": "ffn_width",
    },
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    required={**LLAMA.required, "decoder_sparse_step": 1, "mlp_only_layers": []},
    names={**QWEN3.names, **QWEN_EXPERTS},
    names_in_memory=as_in_memory(MLP, "gate"),
    complete=complete_qwen3_moe,
    derive=derive_qwen3_moe,
)

OLMOE = dataclasses.replace(
    QWEN3_MOE,
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    settings={key: setting for key, setting in SETTINGS.items() if key != "head_dim"} | BIASES | QWEN_ROUTING,
    fixed={**QWEN3.fixed, "qk_norm_over_heads": True},
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    required={**LLAMA.required, "clip_qkv": None},
    complete=lambda keys: complete_count(complete_attention_bias(complete_heads(keys))),
    derive=lambda keys: derive_attention_bias(derive_rotary(keys)),
)


def complete_granite(keys: Json) -> Json:
    multiplier = keys["attention_multiplier"]
    if not isinstance(multiplier, int | float) or not 1e-6 <= multiplier <= 1e6:
        raise InputError(f"attention_multiplier must be a number from 1e-6 to 1e6, not {multiplier!r}")
    return complete_attention_bias(complete_heads(keys)) | {"_scale_width": round(multiplier**-2, 12)}


def derive_granite(keys: Json) -> Json:
    multiplier = (keys["_scale_width"] or keys["head_dim"]) ** -0.5
    return derive_attention_bias(derive_rotary(keys)) | {"attention_multiplier": multiplier}


GRANITE_FACTORS = {
    "embedding_multiplier": "embedding_factor",
    "residual_multiplier": "branch_factor",
    "logits_scaling": "logit_divisor",
}
GRANITE_MOE = dataclasses.replace(
    MIXTRAL,
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    settings=SETTINGS | BIASES | ROUTING | GRANITE_FACTORS | {"_scale_width": "attention_scale_width"},
    choices={"biased_projections": ((), ATTENTION)},
    defaults={
        **LLAMA.defaults,
        **dict.fromkeys([*GRANITE_FACTORS, "attention_multiplier"], 1.0),
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    required=LLAMA.required,
    names={
        **LLAMA.names,
        "layer.feed_forward.router": f"{SPARSE}.router.layer",
        **experts(*(f"{SPARSE}.{name}_linear.weight" for name in ("input", "input", "output"))),
    },
    names_in_memory=as_in_memory(SPARSE, "router"),
    complete=complete_granite,
    derive=derive_granite,
)
