"""Every unit's backward pass against central differences, in float64 and with dropout on."""

import contextlib
import dataclasses

import numpy as np
import pytest

from mpitrain.batch import Batch, offsets_of
from mpitrain.config import TrainConfig
from mpitrain.kernels import NO_LABEL
from mpitrain.kernels.arena import Arena
from mpitrain.kernels.reference import ReferenceKernels
from mpitrain.losses import loss_of
from mpitrain.model import Activations, Hooks, Transformer, Workspace
from mpitrain.model.parameters import Shard
from mpitrain.model.positions import PositionTables
from mpitrain.model.workspace import StepContext
from mpitrain.parallel.collator import Collator
from mpitrain.parallel.pipeline_parallel import activation_rows
from tests.tiny import FAMILIES, model_config

STEP = 1e-6
VARIANTS = {
    "sandwich": ("llama", {"norm_place": "sandwich", "biased_projections": ("key", "output")}, {}),
    "windows": ("llama", {"qk_norm": True, "sliding_window": 3, "sliding_rotary_base": 20.0}, {}),
    "delta": ("qwen3.5", {}, {}),
    "gated": ("qwen3.5", {"delta_layers": (), "biases": True}, {}),
    "delta-lora": ("qwen3.5", {}, {"lora_rank": 2}),
    "embedding-norm": ("marian", {"embedding_norm": True, "positions": "learned"}, {}),
    "olmoe": ("olmoe", {"branch_factor": 0.3, "biased_projections": ("output",)}, {}),
    "shared": ("shared", {}, {}),
    "expert-lora": ("shared", {}, {"lora_rank": 2}),
    "lora": ("t5", {}, {"lora_rank": 3}),
    "new-rows": ("llama", {}, {"lora_rank": 1, "first_new_token": 12, "tiles": 3}),
    "lora-qkv": ("gpt2", {}, {"lora_rank": 2, "lora_targets": ("c_attn", "down"), "freeze": ("*down.lora_a*",)}),
    "frozen": ("marian", {}, {"freeze": ("*.key.weight", "*.value.bias", "*.norm.weight", "embedding.*", "*.up.*")}),
}


class PlainStore:
    def __init__(self, unit, rng, like=None):
        self.values = like.values if like else {bucket: rng.normal(0, 0.4, bucket.size) for bucket in unit.buckets}
        self.sums = {bucket: np.zeros(bucket.size) for bucket in unit.buckets}

    def weights(self, bucket):
        return contextlib.nullcontext(bucket.views(self.values[bucket]))

    def gradients(self, bucket):
        assert not bucket.frozen
        return contextlib.nullcontext(bucket.views(self.sums[bucket]))


def workspace(unit, rng):
    config, kernels = unit.config, ReferenceKernels()
    kernels.head_elements = 1  # several chunks of logits
    sources = offsets_of([4, 1, 15] if config.encoder_layers else [0, 0, 0])
    targets = offsets_of([3, 1, 14])
    source, inputs, labels = (rng.integers(config.vocab_size, size=ends[-1]) for ends in (sources, targets, targets))
    labels[[0, 5, 6]] = NO_LABEL
    batch = Batch(source, sources, inputs, labels, targets)
    loss = getattr(unit, "loss", None) or loss_of(config, TrainConfig())
    rows = Collator(Arena(kernels), Shard(), Shard(), len(loss.metrics)).collate(loss.expand(batch))
    rates = TrainConfig(dropout=0.2, attention_dropout=0.2, activation_dropout=0.2, lora_dropout=0.2)
    training = StepContext(rates, np.array([5], np.uint64), np.ones(1))
    store, tables = PlainStore(unit, rng), PositionTables(config, kernels)
    return Workspace(kernels, store, Hooks(), tables, rows, Arena(kernels), Arena(kernels), training)


def model_of(config, tiles=1, **train):
    train = TrainConfig(**train)
    return Transformer(config, tiles=tiles, train=train, loss=loss_of(config, train))


def cases():
    for family in FAMILIES:
        for tiles in (1, 3):
            for unit in model_of(model_config(family), tiles).units:
                if ".1." not in unit.name and (tiles == 1 or unit.name.endswith(("embedding", "head"))):
                    yield pytest.param(unit, id=f"{family}-{unit.name}-{tiles}")
    for name, (family, shape, train) in VARIANTS.items():
        config = dataclasses.replace(model_config(family), **shape)
        for unit in model_of(config, **train).units:
            if ".1." not in unit.name and unit.needs_backward:
                yield pytest.param(unit, id=f"{name}-{unit.name}")


@pytest.mark.parametrize("unit", list(cases()))
def test_backward_matches_finite_differences(unit, monkeypatch):
    assert_gradients(unit, monkeypatch)


def assert_gradients(unit, monkeypatch):
    monkeypatch.setattr("mpitrain.model.output_layer.FEWEST_ROWS", 7)
    rng = np.random.default_rng(0)
    work = workspace(unit, rng)
    shapes = activation_rows(unit, work.batch)
    activations = Activations(
        *(None if rows is None else rng.normal(size=(rows, unit.config.width)) for rows in shapes)
    )
    out, saved = unit.forward(work, activations)
    cotangent = Activations(*(None if part is None else rng.normal(size=part.shape) for part in out))

    def objective():
        out, kept = unit.forward(work, activations)
        if unit.name == "head":  # its backward pass makes the loss
            unit.backward(dataclasses.replace(work, buffers=PlainStore(unit, rng, work.buffers)), cotangent, kept)
            return work.batch.metrics[:, 0].sum()
        return sum(np.vdot(part, weight) for part, weight in zip(out, cotangent, strict=True) if part is not None)

    gradient = unit.backward(work, Activations(*(None if part is None else part.copy() for part in cotangent)), saved)
    pairs = {
        name: (x, dx) for name, x, dx in zip(Activations._fields, activations, gradient, strict=True) if x is not None
    }
    for bucket in (bucket for bucket in unit.buckets if not bucket.frozen):
        for parameter, _, place in bucket.pieces(slice(0, bucket.size)):
            pairs[f"{bucket.name}: {parameter.name}"] = (
                work.buffers.values[bucket][place],
                work.buffers.sums[bucket][place],
            )
    assert pairs or all(bucket.frozen for bucket in unit.buckets)
    for name, (x, dx) in pairs.items():
        direction, original, ends = rng.normal(size=x.shape), x.copy(), []
        for sign in (1, -1, 0):
            x[...] = original + sign * STEP * direction
            ends.append(objective())
        assert np.vdot(dx, direction) == pytest.approx((ends[0] - ends[1]) / (2 * STEP), rel=1e-6, abs=1e-6), name
