"""Models and corpora so small that a training run takes a fraction of a second."""

import json

import numpy as np

import mpitrain
from mpitrain.config import Config, changed
from mpitrain.data.synthetic import generate
from mpitrain.weights.choosing import open_checkpoint

SHAPE = {"decoder_layers": 2, "width": 12, "heads": 12, "head_width": 2, "ffn_width": 22, "context": 64}
FAMILIES = {
    "translator": {"encoder_layers": 2},
    "marian": {"encoder_layers": 1, "norm_place": "post", "activation": "silu", "head_bias": True},
    "t5": {
        "encoder_layers": 2,
        "positions": "relative",
        "relative_buckets": 8,
        "relative_distance": 12,
        "norm": "rms",
        "biases": False,
        "activation": "gelu",
        "gated": True,
        "scale_embeddings": False,
        "scale_attention": False,
        "scale_logits": True,
    },
    "gpt2": {"encoder_layers": 0, "positions": "learned", "activation": "gelu_tanh", "scale_embeddings": False},
    "llama": {
        "encoder_layers": 0,
        "positions": "rotary",
        "norm": "rms",
        "biases": False,
        "activation": "silu",
        "gated": True,
        "kv_heads": 6,
        "head_width": 4,
        "tied_embeddings": False,
    },
}
FAMILIES["experts"] = FAMILIES["llama"] | {"experts": 5, "expert_width": 7}
BART = {"encoder_layers": 1, "decoder_layers": 1, "positions": "learned", "activation": "gelu", "embedding_norm": True}
LLAMA = FAMILIES["llama"]
DELTA = {"delta_layers": [0], "delta_key_heads": 6, "delta_key_width": 3, "delta_value_width": 2}
QWEN3_5 = LLAMA | DELTA | {"qk_norm": True, "gated_attention": True, "rotary_fraction": 0.5}
RELATIVES = {
    "llama3": LLAMA | {"rotary_scaling": "llama3", "rotary_factor": 8.0, "rotary_original_context": 1024},
    "qwen2": LLAMA | {"biased_projections": ["query", "key", "value"], "tied_embeddings": True},
    "qwen3": LLAMA | {"qk_norm": True},
    "qwen3.5": QWEN3_5,
    "qwen3.5-moe": QWEN3_5 | {"experts": 4, "shared_expert_width": 9},
    "delta-translator": DELTA | {"encoder_layers": 1},
    "mistral": LLAMA | {"sliding_window": 5},
    "gemma3": LLAMA
    | {
        "qk_norm": True,
        "norm_place": "sandwich",
        "activation": "gelu_tanh",
        "sliding_window": 5,
        "full_attention_layers": [1],
        "sliding_rotary_base": 100.0,
        "attention_scale_width": 6.0,
        "tied_embeddings": True,
    },
    "shared": FAMILIES["experts"] | {"shared_expert_width": 9},
    "olmoe": LLAMA | {"experts": 4, "gates_sum_to_one": False, "qk_norm": True, "qk_norm_over_heads": True},
    "switch": {"encoder_layers": 1, "experts": 3, "experts_per_token": 1, "gates_sum_to_one": False},
    "bart": BART | {"norm_place": "post", "head_bias": True, "scale_embeddings": False},
    "mbart": BART | {"head_bias": True},
    "nllb": {"encoder_layers": 1, "decoder_layers": 1, "sinusoids": "fairseq"},
    "mt5": FAMILIES["t5"] | {"encoder_layers": 1, "tied_embeddings": False, "scale_logits": False},
}
"""Families that differ from one of the above by a few settings. Not every test runs through these."""
TRAINING = {
    "steps": 3,
    "batch_tokens": 100,
    "lr": 0.01,
    "warmup": 2,
    "decay": "inverse-sqrt",
    "clip": 0.1,
    "weight_decay": 0.05,
    "dropout": 0.1,
    "attention_dropout": 0.1,
    "activation_dropout": 0.1,
    "eval_every": 0,
    "eval_sentences": 3,
}


def settings(family="translator", **train):
    """Every kind of dropout is on, and clipping is active. A key without a section is one of `[train]`."""
    changes = {f"model.{key}": value for key, value in (SHAPE | (FAMILIES | RELATIVES)[family]).items()}
    changes |= {key if "." in key else f"train.{key}": value for key, value in (TRAINING | train).items()}
    if changes.get("model.experts"):
        changes = {"train.balance": 0.5} | changes | {"train.activation_dropout": 0}
    return changes if changes["model.encoder_layers"] else {"data.window": 17} | changes


def model_config(family, vocab_size=23):
    return changed(Config(), settings(family) | {"model.vocab_size": vocab_size}).model


def as_flags(changes):
    return [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]


def write_pairs(folder, name, pairs):
    paths = folder / f"{name}.en", folder / f"{name}.de"
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("".join(line + "\n" for line in lines), "utf-8")
    return paths


def prepare_pairs(solo, folder, count=60, **options):
    pairs = generate(count + 5, seed=3)
    (source, target), valid = write_pairs(folder, "train", pairs[5:]), write_pairs(folder, "valid", pairs[:5])
    options = options or {"vocab_size": 401, "vocab_type": "bpe"}
    files = {"source": source, "target": target, "valid_source": valid[0], "valid_target": valid[1]}
    return mpitrain.prepare(folder / "pairs.h5", comm=solo, **files, **options)


def prepare_text(solo, folder):
    text, _ = write_pairs(folder, "text", generate(40, seed=4))
    return mpitrain.prepare(folder / "text.h5", comm=solo, text=text, vocab_type="char", valid_fraction=0.05)


def prepare_preferences(solo, folder, vocab, translates):
    """The rejected answer is another pair's. A language model's vocabulary is that of `prepare_text`."""
    pairs = generate(24, seed=4)
    pairs = pairs if translates else [(source[:9], source[9:50]) for source, _ in pairs]
    records = [
        json.dumps({"prompt": prompt, "chosen": answer, "rejected": pairs[number - 1][1]}) + "\n"
        for number, (prompt, answer) in enumerate(pairs)
    ]
    files = {"preferences": folder / "preferences.jsonl", "valid_preferences": folder / "held-out.jsonl"}
    for path, lines in zip(files.values(), (records[5:], records[:5]), strict=True):
        path.write_text("".join(lines))
    return mpitrain.prepare(folder / f"preferences-{vocab.stem}.h5", comm=solo, vocab=vocab, **files)


class Corpora:
    def __init__(self, solo, folder):
        self.pairs, self.text = prepare_pairs(solo, folder), prepare_text(solo, folder)

    def of(self, family):
        return self.pairs if (FAMILIES | RELATIVES)[family]["encoder_layers"] else self.text


def train(comm, corpora, out, family="translator", layout=None, data=None, callbacks=(), **changes):
    layout = {f"layout.{key}": value for key, value in ({"precision": "float64"} | (layout or {})).items()}
    chosen = settings(family, **changes) | layout
    return mpitrain.train(comm=comm, data=data or corpora.of(family), out=out, settings=chosen, callbacks=callbacks)


def records(run, having="loss"):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if having in record]


def curve(run):
    return np.array([[record[key] for key in ("step", "tokens", "lr", "loss", "grad_norm")] for record in records(run)])


def tensors(run, prefix="weights"):
    """All of a checkpoint's values, joined."""
    file = open_checkpoint(run).file
    return np.concatenate([file.read(name).ravel() for name in file.datasets if name.startswith(prefix)])
