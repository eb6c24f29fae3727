"""Named starting points. A recipe and flags change them."""

from typing import Any

from mpitrain.config.settings import Config, ModelConfig, TrainConfig
from mpitrain.errors import InputError


def translator(name: str, layers: int, width: int, heads: int, ffn_width: int, **train: Any) -> Config:
    model = ModelConfig(encoder_layers=layers, decoder_layers=layers, width=width, heads=heads, ffn_width=ffn_width)
    return Config(model=model, train=TrainConfig(preset=name, **train))


LONG_RUN = {"steps": 100_000, "batch_tokens": 25_000, "warmup": 4000, "eval_every": 2000, "save_every": 2000}

PRESETS = {
    "tiny": translator("tiny", 4, 128, 4, 256),
    "small": translator("small", 3, 256, 4, 1024, steps=8000, lr=0.002, warmup=800),
    "base": translator("base", 6, 512, 8, 2048, lr=0.001, **LONG_RUN),
    "big": translator("big", 6, 1024, 16, 4096, lr=0.0007, **LONG_RUN),
    "gpt2": Config(
        model=ModelConfig(
            encoder_layers=0,
            decoder_layers=12,
            width=768,
            heads=12,
            ffn_width=3072,
            positions="learned",
            activation="gelu_tanh",
            scale_embeddings=False,
            initial_weights="gpt2",
        ),
        train=TrainConfig(
            preset="gpt2",
            steps=20_000,
            batch_tokens=32_768,
            lr=6e-4,
            warmup=700,
            decay="cosine",
            beta2=0.95,
            epsilon=1e-8,
            weight_decay=0.1,
            label_smoothing=0.0,
            dropout=0.0,
        ),
    ),
}


def preset_named(name: str) -> Config:
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
