"""Transformers' encoder-decoder families: their keys and tensor names, as data. `family.py` explains the fields."""

import dataclasses

from mpitrain.weights.huggingface.family import Family, Json, attention


def complete_t5(keys: Json) -> Json:
    kind = str(keys["feed_forward_proj"])
    return {
        "num_decoder_layers": keys.get("num_layers"),
        "is_gated_act": kind.startswith("gated-"),
        "dense_act_fn": "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        "scale_decoder_outputs": keys["tie_word_embeddings"],
    } | keys


def derive_t5(keys: Json) -> Json:
    kind = f"gated-{keys['dense_act_fn']}" if keys["is_gated_act"] else keys["dense_act_fn"]
    return keys | {"feed_forward_proj": "gated-gelu" if kind == "gated-gelu_new" else kind}


T5 = Family(
    "t5",
    "T5ForConditionalGeneration",
    settings={
        "vocab_size": "vocab_size",
        "n_positions": "context",
        "d_model": "width",
        "num_layers": "encoder_layers",
        "num_decoder_layers": "decoder_layers",
        "num_heads": "heads",
        "d_kv": "head_width",
        "d_ff": "ffn_width",
        "dense_act_fn": "activation",
        "is_gated_act": "gated",
        "layer_norm_epsilon": "norm_epsilon",
        "relative_attention_num_buckets": "relative_buckets",
        "relative_attention_max_distance": "relative_distance",
        "scale_decoder_outputs": "scale_logits",
        "tie_word_embeddings": "tied_embeddings",
    },
    fixed={
        "positions": "relative",
        "norm": "rms",
        "biases": False,
        "scale_embeddings": False,
        "scale_attention": False,
    },
    defaults={
        "n_positions": 512,
        "feed_forward_proj": "relu",
        "layer_norm_epsilon": 1e-6,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "tie_word_embeddings": True,
    },
    required={"is_encoder_decoder": True},
    dropouts={"dropout_rate": "dropout"},
    names={
        "embedding": "shared",
        "relative_bias": "{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        "layer.attention.norm": "{stack}.block.{n}.layer.0.layer_norm",
        **attention("attention", "{stack}.block.{n}.layer.0.SelfAttention", *"qkvo"),
        "layer.cross_attention.norm": "decoder.block.{n}.layer.1.layer_norm",
        **attention("cross_attention", "decoder.block.{n}.layer.1.EncDecAttention", *"qkvo"),
        "layer.feed_forward.norm": "{stack}.block.{n}.layer.{last}.layer_norm",
        "layer.feed_forward.gate": "{stack}.block.{n}.layer.{last}.DenseReluDense.wi_0",
        "layer.feed_forward.up": "{stack}.block.{n}.layer.{last}.DenseReluDense.wi{up}",
        "layer.feed_forward.down": "{stack}.block.{n}.layer.{last}.DenseReluDense.wo",
        "norm": "{stack}.final_layer_norm",
        "head": "lm_head",
    },
    embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    unused=r"\.EncDecAttention\.relative_attention_bias\.weight$",
    complete=complete_t5,
    derive=derive_t5,
)

MT5 = dataclasses.replace(
    T5,
    model_type="mt5",
    architecture="MT5ForConditionalGeneration",
    settings={key: setting for key, setting in T5.settings.items() if setting != "scale_logits"},
    defaults={**T5.defaults, "feed_forward_proj": "gated-gelu"},
)

PEGASUS = Family(
    "pegasus",
    "PegasusForConditionalGeneration",
    settings={
        "vocab_size": "vocab_size",
        "max_position_embeddings": "context",
        "d_model": "width",
        "encoder_layers": "encoder_layers",
        "decoder_layers": "decoder_layers",
        "encoder_attention_heads": "heads",
        "decoder_attention_heads": "heads",
        "encoder_ffn_dim": "ffn_width",
        "decoder_ffn_dim": "ffn_width",
        "activation_function": "activation",
        "scale_embedding": "scale_embeddings",
        "tie_word_embeddings": "tied_embeddings",
    },
    fixed={},
    defaults={
        "max_position_embeddings": 1024,
        "activation_function": "gelu",
        "scale_embedding": False,
        "tie_word_embeddings": True,
    },
    required={"is_encoder_decoder": True},
    dropouts={key: key for key in ("dropout", "attention_dropout", "activation_dropout")},
    names={
        "embedding": "model.shared",
        "layer.attention.norm": "model.{stack}.layers.{n}.self_attn_layer_norm",
        **attention("attention", "model.{stack}.layers.{n}.self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
        "layer.cross_attention.norm": "model.decoder.layers.{n}.encoder_attn_layer_norm",
        **attention(
            "cross_attention", "model.decoder.layers.{n}.encoder_attn", "q_proj", "k_proj", "v_proj", "out_proj"
        ),
        "layer.feed_forward.norm": "model.{stack}.layers.{n}.final_layer_norm",
        "layer.feed_forward.up": "model.{stack}.layers.{n}.fc1",
        "layer.feed_forward.down": "model.{stack}.layers.{n}.fc2",
        "norm": "model.{stack}.layer_norm",
        "head": "lm_head",
        "head.bias": "final_logits_bias",
    },
    prefix="model.",
    embedding_copies=("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"),
    sinusoid_tables=("model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight"),
    # Transformers no longer reads these two, but CTranslate2's converter does.
    derive=lambda keys: keys | {"normalize_before": True, "normalize_embedding": False},
)

MARIAN = dataclasses.replace(
    PEGASUS,
    model_type="marian",
    architecture="MarianMTModel",
    fixed={"norm_place": "post"},
    required={"is_encoder_decoder": True, "share_encoder_decoder_embeddings": True},
    derive=dict,
)

MBART = dataclasses.replace(
    PEGASUS,
    model_type="mbart",
    architecture="MBartForConditionalGeneration",
    fixed={"positions": "learned", "embedding_norm": True},
    names={
        **PEGASUS.names,
        "positions": "model.{stack}.embed_positions",
        "embedding.norm": "model.{stack}.layernorm_embedding",
    },
    position_offset=2,
    sinusoid_tables=(),
    unused=r"coder\.version$",
    derive=lambda keys: keys | {"normalize_before": True, "normalize_embedding": True},
)

BART = dataclasses.replace(
    MBART,
    model_type="bart",
    architecture="BartForConditionalGeneration",
    fixed={**MBART.fixed, "norm_place": "post"},
    derive=dict,
)

M2M100 = dataclasses.replace(
    PEGASUS,
    model_type="m2m_100",
    architecture="M2M100ForConditionalGeneration",
    settings={**PEGASUS.settings, "_first_position": "first_sinusoid"},
    fixed={"sinusoids": "fairseq"},
    defaults={**PEGASUS.defaults, "activation_function": "relu", "scale_embedding": True, "pad_token_id": 1},
    names={ours: theirs for ours, theirs in PEGASUS.names.items() if ours != "head.bias"},
    sinusoid_tables=(),
    unused=r"\.embed_positions\.(weights|_float_tensor)$",
    # Its positions count from the padding token's id.
    complete=lambda keys: keys | {"_first_position": keys["pad_token_id"] + 1},
    derive=lambda keys: (
        keys | {"pad_token_id": keys["_first_position"] - 1, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
    ),
)
