"""Transformers' families that mix attention with gated delta nets. `family.py` explains the fields."""

import dataclasses

from mpitrain.errors import InputError
from mpitrain.weights.huggingface.families.decoders import (
    FEED_FORWARD,
    FULL,
    LLAMA,
    QWEN3,
    SETTINGS,
    complete_attention_bias,
    complete_heads,
    derive_attention_bias,
    derive_rotary,
    layer_count,
)
from mpitrain.weights.huggingface.families.mixtures import MLP, QWEN_EXPERTS, as_in_memory
from mpitrain.weights.huggingface.family import Json

LINEAR = "linear_attention"
DELTA_NET = "model.layers.{n}.linear_attn"
MODULES = {
    **dict.fromkeys(["in_query", "in_key", "in_value"], "in_proj_qkv"),
    **dict.fromkeys(["query_convolution", "key_convolution", "value_convolution"], "conv1d"),
    "in_strength": "in_proj_b",
    "in_step": "in_proj_a",
    "in_gate": "in_proj_z",
    "gain": "norm",
    "out": "out_proj",
}


def complete_qwen3_5(keys: Json) -> Json:
    layers = range(layer_count(keys))
    types = keys.get("layer_types") or [LINEAR if (n + 1) % keys["full_attention_interval"] else FULL for n in layers]
    if len(types) != len(layers) or set(types) - {LINEAR, FULL}:
        raise InputError(f"layer_types must list {LINEAR} or {FULL} for each of the {len(layers)} layers")
    return complete_attention_bias(complete_heads(keys)) | {"_delta_layers": [n for n in layers if types[n] == LINEAR]}


def derive_qwen3_5(keys: Json) -> Json:
    heads = keys["linear_num_value_heads"] or keys["num_attention_heads"]
    return derive_attention_bias(derive_rotary(keys)) | {
        "layer_types": [LINEAR if n in keys["_delta_layers"] else FULL for n in range(keys["num_hidden_layers"])],
        "linear_num_value_heads": heads,
        "linear_num_key_heads": keys["linear_num_key_heads"] or heads,
        "linear_key_head_dim": keys["linear_key_head_dim"] or keys["head_dim"],
        "linear_value_head_dim": keys["linear_value_head_dim"] or keys["head_dim"],
    }


QWEN3_5 = dataclasses.replace(
    QWEN3,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    settings={
        **{key: setting for key, setting in SETTINGS.items() if key != "hidden_act"},
        "_biased_projections": "biased_projections",
        "partial_rotary_factor": "rotary_fraction",
        "_delta_layers": "delta_layers",
        "linear_num_value_heads": "delta_heads",
        "linear_num_key_heads": "delta_key_heads",
        "linear_key_head_dim": "delta_key_width",
        "linear_value_head_dim": "delta_value_width",
        "linear_conv_kernel_dim": "delta_taps",
    },
    fixed={**QWEN3.fixed, "activation": "silu", "gated_attention": True},
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    required={"hidden_act": "silu"},
    names={
        **QWEN3.names,
        "layer.delta_net": DELTA_NET,
        "layer.delta_net.norm": QWEN3.names["layer.attention.norm"],
        **{f"layer.delta_net.{ours}": f"{DELTA_NET}.{theirs}" for ours, theirs in MODULES.items()},
    },
    last_words={"log_rate": "A_log", "step_bias": "dt_bias"},
    norm_offset=1.0,
    unused=r"^(visual|mtp)\.",
    heads_divide_width=False,
    nested_in="qwen3_5",
    complete=complete_qwen3_5,
    derive=derive_qwen3_5,
)


def derive_qwen3_5_moe(keys: Json) -> Json:
    if not keys["shared_expert_intermediate_size"]:
        raise InputError("Qwen3.5's mixtures always have a shared expert; train with model.shared_expert_width")
    return derive_qwen3_5(keys)


QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    settings={
        **{key: setting for key, setting in QWEN3_5.settings.items() if key != "intermediate_size"},
        "num_experts": "experts",
        "num_experts_per_tok": "experts_per_token",
        "moe_intermediate_size": "ffn_width",
        "shared_expert_intermediate_size": "shared_expert_width",
    },
    defaults={
        **QWEN3_5.defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    names={
        **QWEN3_5.names,
        **QWEN_EXPERTS,
        **{f"layer.feed_forward.shared.{name}": f"{MLP}.shared_expert.{name}_proj" for name in FEED_FORWARD},
        "layer.feed_forward.shared_gate": f"{MLP}.shared_expert_gate",
    },
    names_in_memory=as_in_memory(MLP, "gate"),
    nested_in="qwen3_5_moe",
    derive=derive_qwen3_5_moe,
)
