"""Prompts on which a tiny untrained model earns rewards that differ, and runs of GRPO on them."""

import numpy as np

import mpitrain
from mpitrain.data.synthetic import generate
from tests import tiny, toys

GRPO = {"rewards": ["chrf"], "batch_prompts": 5, "group_size": 3, "max_new_tokens": 12}
GRPO |= {"batch_tokens": None, "data.window": None}
GRPO |= dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0)
FOR_A_CARD = {
    "model.decoder_layers": 1,
    "model.width": 64,
    "model.heads": 2,
    "model.head_width": 32,
    "model.kv_heads": 2,
}
FOR_A_CARD |= {"model.ffn_width": 64, "steps": 2, "batch_prompts": 3, "max_new_tokens": 5}
"""So few draws that rounding flips none."""
METRICS = ("reward", "reward_std", "completion_tokens", "truncated", "tokens", "loss", "grad_norm")


def prepare(solo, corpora, folder, family):
    """13 prompts, so that an epoch ends in a smaller batch."""
    sentences = dict.fromkeys(source for source, _ in generate(40, seed=4))
    records = [{"prompt": text[: 10 + at], "answer": text, "id": at} for at, text in enumerate(sentences)]
    train = toys.write_records(folder / "prompts.jsonl", records[:13])
    valid = toys.write_records(folder / "valid-prompts.jsonl", records[13:17])
    out = folder / f"prompts-{corpora.of(family).stem}.h5"
    return mpitrain.prepare(out, comm=solo, prompts=train, valid_prompts=valid, vocab=corpora.of(family))


def train(comm, data, out, family="llama", layout=None, **changes):
    return tiny.train(comm, None, out, family, layout, data, **GRPO | changes)


def curve(run):
    return np.array([[record[key] for key in METRICS] for record in tiny.records(run)])
