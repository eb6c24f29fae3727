"""Small training runs for the emulated and the real GPU."""

import json

import numpy as np

SMALL = {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.width": 64, "model.heads": 2}
SMALL |= {"model.ffn_width": 64, "train.warmup": 2, "train.eval_every": 0}
WINDOWS = {"model.positions": "rotary", "model.norm": "rms", "model.gated": True, "model.activation": "gelu_tanh"}
WINDOWS |= {"model.kv_heads": 1, "model.qk_norm": True, "model.norm_place": "sandwich", "model.sliding_window": 5}
GATED = {"model.gated_attention": True, "model.positions": "rotary", "model.rotary_fraction": 0.5}
FEATURES = {
    "windows": WINDOWS,
    "delta": {"model.delta_layers": [0], "model.delta_key_width": 16, "model.delta_value_width": 8} | GATED,
    "lora": {"train.lora_rank": 8, "train.lora_dropout": 0.1},
    "muon": {"train.optimizer": "muon", "model.mup_base_width": 32, "train.weight_decay": 0.1},
    "r-drop": {"train.consistency": 1.0, "layout.offload": "host"},
    "experts": {"model.experts": 4, "model.experts_per_token": 3, "model.shared_expert_width": 32},
}
"""Settings that call kernels, or give them shapes and types, which the presets do not."""


def write_pairs(folder, count):
    """Returns the two files."""
    from mpitrain.data.synthetic import generate

    paths = folder / "train.en", folder / "train.de"
    for path, lines in zip(paths, zip(*generate(count, 0), strict=True), strict=True):
        path.write_text("\n".join(lines) + "\n", "utf-8")
    return paths


def curve(run):
    """Each step's loss and gradient norm."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return np.array([(line["loss"], line["grad_norm"]) for line in lines if "loss" in line], float)
