"""Transformers' decoder-only families: their keys and tensor names, as data. `family.py` explains the fields."""

import dataclasses
import json

from mpitrain.config.model import MOST_LAYERS
from mpitrain.errors import InputError
from mpitrain.weights.huggingface.family import Family, Json, attention

ATTENTION = ("query", "key", "value", "output")
FEED_FORWARD = ("gate", "up", "down")
SLIDING = "sliding_attention"
FULL = "full_attention"
ROTARY_SCALINGS = {"default": "none", "linear": "linear", "llama3": "llama3"}
LLAMA3_KEYS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def complete_gpt2(keys: Json) -> Json:
    return {"n_inner": 4 * keys.get("n_embd", 0)} | keys


GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    settings={
        "vocab_size": "vocab_size",
        "n_positions": "context",
        "n_embd": "width",
        "n_layer": "decoder_layers",
        "n_head": "heads",
        "n_inner": "ffn_width",
        "activation_function": "activation",
        "layer_norm_epsilon": "norm_epsilon",
        "scale_attn_weights": "scale_attention",
        "tie_word_embeddings": "tied_embeddings",
    },
    fixed={"encoder_layers": 0, "positions": "learned", "scale_embeddings": False},
    defaults={
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    required={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    dropouts={"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
    names={
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "layer.attention.norm": "transformer.h.{n}.ln_1",
        **attention("attention", "transformer.h.{n}.attn", "c_attn", "c_attn", "c_attn", "c_proj"),
        "layer.feed_forward.norm": "transformer.h.{n}.ln_2",
        "layer.feed_forward.up": "transformer.h.{n}.mlp.c_fc",
        "layer.feed_forward.down": "transformer.h.{n}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    prefix="transformer.",
    transposed=True,
    unused=r"\.attn\.(masked_)?bias$",
    complete=complete_gpt2,
)


def complete_rotary(keys: Json, rope: Json) -> Json:
    """Transformers has spelt these settings in three ways."""
    rope = {"rope_type": rope.get("type", "default")} | rope
    kind = rope["rope_type"]
    if kind not in ROTARY_SCALINGS:
        raise InputError(f"rope_type = {json.dumps(kind)} is not supported, only {', '.join(ROTARY_SCALINGS)}")
    unread = {"default": {"factor": 1.0} | LLAMA3_KEYS, "linear": LLAMA3_KEYS, "llama3": {}}[kind]
    return keys | rope | unread | {"_rotary_scaling": ROTARY_SCALINGS[kind]}


def derive_rotary(keys: Json) -> Json:
    """In the spelling that Transformers 4 and 5 both read."""
    scaling = keys["_rotary_scaling"]
    own = {"none": (), "linear": ("factor",), "llama3": ("factor", *LLAMA3_KEYS)}[scaling]
    rest = {key: value for key, value in keys.items() if key not in ("factor", *LLAMA3_KEYS)}
    return rest | ({"rope_scaling": {"rope_type": scaling} | {key: keys[key] for key in own}} if own else {})


def complete_heads(keys: Json) -> Json:
    keys = {"num_key_value_heads": keys.get("num_attention_heads"), "head_dim": 0} | keys
    return complete_rotary(keys, dict(keys.get("rope_scaling") or keys.get("rope_parameters") or {}))


def complete_llama(keys: Json) -> Json:
    biased = (ATTENTION if keys["attention_bias"] else ()) + (FEED_FORWARD if keys["mlp_bias"] else ())
    everywhere = biased == ATTENTION + FEED_FORWARD
    return complete_heads(keys) | {"_biases": everywhere, "_biased_projections": biased}


def derive_llama(keys: Json) -> Json:
    biased = ATTENTION + FEED_FORWARD if keys["_biases"] else keys["_biased_projections"]
    return derive_rotary(keys) | {"attention_bias": "query" in biased, "mlp_bias": "up" in biased}


SETTINGS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context",
    "hidden_size": "width",
    "num_hidden_layers": "decoder_layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_width",
    "intermediate_size": "ffn_width",
    "hidden_act": "activation",
    "rms_norm_eps": "norm_epsilon",
    "tie_word_embeddings": "tied_embeddings",
    "rope_theta": "rotary_base",
    "_rotary_scaling": "rotary_scaling",
    "factor": "rotary_factor",
    "low_freq_factor": "rotary_low_frequency",
    "high_freq_factor": "rotary_high_frequency",
    "original_max_position_embeddings": "rotary_original_context",
}
FIXED = {"encoder_layers": 0, "positions": "rotary", "norm": "rms", "gated": True, "scale_embeddings": False}

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    settings=SETTINGS | {"_biases": "biases", "_biased_projections": "biased_projections"},
    fixed=FIXED,
    choices={"biased_projections": ((), ATTENTION, FEED_FORWARD)},
    defaults={
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
    },
    required={"partial_rotary_factor": 1.0, "rope_interleaved": False},
    dropouts={"attention_dropout": "attention_dropout"},
    names={
        "embedding": "model.embed_tokens",
        "layer.attention.norm": "model.layers.{n}.input_layernorm",
        **attention("attention", "model.layers.{n}.self_attn", "q_proj", "k_proj", "v_proj", "o_proj"),
        "layer.feed_forward.norm": "model.layers.{n}.post_attention_layernorm",
        "layer.feed_forward.gate": "model.layers.{n}.mlp.gate_proj",
        "layer.feed_forward.up": "model.layers.{n}.mlp.up_proj",
        "layer.feed_forward.down": "model.layers.{n}.mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    },
    prefix="model.",
    unused=r"\.rotary_emb\.inv_freq$",
    heads_divide_width=True,
    complete=complete_llama,
    derive=derive_llama,
)

MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    settings=SETTINGS | {"sliding_window": "sliding_window"},
    fixed=FIXED | {"biases": False},
    choices={},
    defaults={**LLAMA.defaults, "max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    required={**LLAMA.required, "layer_types": None},
    heads_divide_width=False,
    complete=complete_heads,
    derive=lambda keys: derive_rotary(keys) | {"sliding_window": keys["sliding_window"] or None},
)


def complete_layers(keys: Json, usual: list[str]) -> Json:
    """`usual` has each layer's type, for a config.json that does not list them."""
    types = keys.get("layer_types", usual)
    if len(types) != len(usual) or set(types) - {SLIDING, FULL}:
        raise InputError(f"layer_types must list {SLIDING} or {FULL} for each of the {len(usual)} layers")
    return keys | {"_full_attention_layers": [layer for layer, kind in enumerate(types) if kind == FULL]}


def derive_layers(keys: Json) -> Json:
    full = keys["_full_attention_layers"]
    slides = [keys["sliding_window"] > 0 and layer not in full for layer in range(keys["num_hidden_layers"])]
    return derive_rotary(keys) | {"layer_types": [SLIDING if sliding else FULL for sliding in slides]}


def complete_qwen2(keys: Json) -> Json:
    window = keys["sliding_window"] if keys["use_sliding_window"] else 0
    usual = [FULL if layer < keys["max_window_layers"] else SLIDING for layer in range(layer_count(keys))]
    return complete_layers(complete_heads(keys), usual) | {"sliding_window": window}


def derive_qwen2(keys: Json) -> Json:
    window = keys["sliding_window"]
    return derive_layers(keys) | {"use_sliding_window": window > 0, "sliding_window": window or None}


def layer_count(keys: Json) -> int:
    """It is bounded here, before any list of layers is made."""
    layers = keys.get("num_hidden_layers")
    if not isinstance(layers, int) or not 0 < layers <= MOST_LAYERS:
        raise InputError(f"num_hidden_layers must be a whole number from 1 to {MOST_LAYERS}, not {layers!r}")
    return layers


QWEN2 = dataclasses.replace(
    MISTRAL,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    settings={**MISTRAL.settings, "_full_attention_layers": "full_attention_layers"},
    fixed={**MISTRAL.fixed, "biased_projections": ("query", "key", "value")},
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    required=LLAMA.required,
    complete=complete_qwen2,
    derive=derive_qwen2,
)


def complete_attention_bias(keys: Json) -> Json:
    return keys | {"_biased_projections": ATTENTION if keys["attention_bias"] else ()}


def derive_attention_bias(keys: Json) -> Json:
    return keys | {"attention_bias": bool(keys["_biased_projections"])}


QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    settings={**QWEN2.settings, "_biased_projections": "biased_projections"},
    fixed={**MISTRAL.fixed, "qk_norm": True},
    choices={"biased_projections": ((), ATTENTION)},
    defaults={**QWEN2.defaults, "head_dim": 128},
    names={
        **LLAMA.names,
        "layer.attention.query_norm": "model.layers.{n}.self_attn.q_norm",
        "layer.attention.key_norm": "model.layers.{n}.self_attn.k_norm",
    },
    complete=lambda keys: complete_attention_bias(complete_qwen2(keys)),
    derive=lambda keys: derive_attention_bias(derive_qwen2(keys)),
)


def complete_gemma3(keys: Json) -> Json:
    by_type = keys.get("rope_parameters") or {}
    full = {"rope_type": "default", "rope_theta": keys["rope_theta"]}
    full |= (by_type.get(FULL) or {}) | keys.get("rope_scaling", {})
    sliding = {"rope_type": "default", "rope_theta": keys["rope_local_base_freq"]} | (by_type.get(SLIDING) or {})
    if sliding["rope_type"] != "default":
        raise InputError(f"rope_type = {json.dumps(sliding['rope_type'])} is not supported for {SLIDING}")
    keys = complete_rotary(keys, full) | {"rope_local_base_freq": sliding["rope_theta"]}
    period = keys["sliding_window_pattern"]
    usual = [FULL if period and (layer + 1) % period == 0 else SLIDING for layer in range(layer_count(keys))]
    return complete_attention_bias(complete_layers(keys, usual))


def derive_gemma3(keys: Json) -> Json:
    if keys["sliding_window"] and keys["_rotary_scaling"] != "none" and not keys["rope_local_base_freq"]:
        raise InputError("Gemma 3 never scales the positions of a sliding layer; set model.sliding_rotary_base")
    return derive_attention_bias(derive_layers(keys)) | {
        "sliding_window": keys["sliding_window"] or keys["max_position_embeddings"],
        "rope_local_base_freq": keys["rope_local_base_freq"] or keys["rope_theta"],
        "query_pre_attn_scalar": keys["query_pre_attn_scalar"] or keys["head_dim"],
    }


GEMMA3 = dataclasses.replace(
    QWEN3,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    settings={
        **{key: setting for key, setting in QWEN3.settings.items() if key != "hidden_act"},
        "hidden_activation": "activation",
        "query_pre_attn_scalar": "attention_scale_width",
        "rope_local_base_freq": "sliding_rotary_base",
    },
    fixed={**QWEN3.fixed, "norm_place": "sandwich", "scale_embeddings": True},
    defaults={
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    required={"final_logit_softcapping": None, "attn_logit_softcapping": None, "use_bidirectional_attention": False},
    names={
        **QWEN3.names,
        "layer.attention.post_norm": "model.layers.{n}.post_attention_layernorm",
        "layer.feed_forward.norm": "model.layers.{n}.pre_feedforward_layernorm",
        "layer.feed_forward.post_norm": "model.layers.{n}.post_feedforward_layernorm",
    },
    norm_offset=1.0,
    heads_divide_width=True,
    complete=complete_gemma3,
    derive=derive_gemma3,
)
