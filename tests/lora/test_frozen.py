"""LoRA and frozen weights: what trains, what is stored, and that no layout changes it. None of it needs PEFT."""

import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.kernels.reference import ReferenceKernels
from mpitrain.model import Transformer
from mpitrain.weights.choosing import open_checkpoint
from mpitrain.weights.huggingface import export, export_adapter
from mpitrain.weights.opening import open_model
from tests import tiny
from tests.model.runs import SP, assert_layout_matches, assert_same, ids, train
from tests.parallel.steps import first_ranks

SILENT = Console(False)
LORA = {"train.lora_rank": 3, "train.lora_dropout": 0.1}
TUNINGS = {
    "lora": LORA,
    "two targets": LORA | {"train.lora_targets": ["q_proj", "decoder.1.*.down"], "train.lora_alpha": 5},
    "some frozen": {"train.freeze": ["encoder.*", "*.key.weight", "*.up.bias", "*.norm.bias"]},
    "only the top": {"train.freeze": ["embedding.*", "encoder.*", "decoder.0.*", "*relative_bias*"]},
}


@pytest.fixture(scope="module")
def base_of(solo, corpora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")

    def base(family):
        if not (folder / family).exists():
            train(solo, corpora, folder / family, family, {}, steps=1, seed=7)
        return folder / family

    return base


def weights(saved):
    return {name: saved.read(p, p.box) for name, p in Transformer(saved.model).parameters.items()}


@pytest.mark.parametrize(
    ("family", "tuning", "ranks", "layout"),
    [
        ("llama", "lora", 1, {"micro_batches": 3, "recompute": True, "tiles": 2, "offload": "disk"}),
        ("llama", "lora", 3, {"tp": 3}),
        ("llama", "lora", 4, {"zero": 3}),
        ("gpt2", "lora", 4, {"tp": 2, "zero": 1}),
        ("t5", "lora", 4, {"pp": 2, "zero": 2, "micro_batches": 2}),
        ("llama", "two targets", 4, {"tp": 2, "pp": 2, "cuts": [1], "micro_batches": 2}),  # a stage trains nothing
        ("translator", "some frozen", 4, {"tp": 2, **SP, "zero": 3}),
        ("t5", "only the top", 4, {"pp": 2, "schedule": "zero-bubble", "zero": 3, "recompute": True}),
    ],
    ids=ids,
)
def test_layout_matches_one_process(comm, solo, corpora, base_of, common_path, family, tuning, ranks, layout):
    settings = TUNINGS[tuning] | {"train.init": comm.on_root(lambda: base_of(family))}
    assert_layout_matches(comm, solo, corpora, common_path, family, settings, ranks, layout, steps=4)


@pytest.mark.parametrize("tuning", ["lora", "some frozen"])
def test_the_fast_kernels_agree(solo, corpora, base_of, tmp_path, tuning):
    settings = TUNINGS[tuning] | {"train.init": base_of("translator")}
    fast = train(solo, corpora, tmp_path / "fast", "translator", settings, {"precision": "float32"})
    assert_same(fast, train(solo, corpora, tmp_path / "exact", "translator", settings), bound=1e-4)


@pytest.mark.parametrize("init", [True, False])
def test_a_frozen_weight_stays_and_is_not_stored(solo, corpora, base_of, tmp_path, init):
    settings = {"train.freeze": ["encoder.*"]} | ({"train.init": base_of("marian")} if init else {})
    run = train(solo, corpora, tmp_path, "marian", settings)
    tuned = open_model(solo, run, SILENT)
    start = {name: p.initial(1, p.box) for name, p in Transformer(tuned.model).parameters.items()}
    start = weights(open_model(solo, base_of("marian"), SILENT)) if init else start
    stored = open_checkpoint(run).file.datasets
    for name, values in weights(tuned).items():
        frozen = name.startswith("encoder.")
        assert np.array_equal(values, start[name]) == frozen or name.endswith("key.bias")
        assert [f"{group}/{name}" not in stored for group in ("weights", "first_moment")] == [frozen, frozen]


@pytest.fixture(scope="module")
def with_symbols(solo, corpora, tmp_path_factory):
    """A corpus in which every document has two tokens that the bases lack."""
    folder = tmp_path_factory.mktemp("symbols")
    (folder / "text.txt").write_text("The cat§ sat¶. " * 20)
    text = folder / "text.txt"
    options = {"text": text, "valid_text": text, "vocab": corpora.text, "symbols": ["§", "¶"]}
    return mpitrain.prepare(folder / "text.h5", comm=solo, **options)


@pytest.mark.parametrize(
    ("family", "tuning", "ranks", "layout"),
    [
        ("llama", {"lora_rank": 2}, 1, {"tiles": 3}),
        ("gpt2", {"freeze": ["embedding.*"]}, 4, {"tp": 2, "pp": 2, **SP, "micro_batches": 2}),
        ("gpt2", {"lora_rank": 2}, 2, {"zero": 3, "tiles": 2}),
    ],
    ids=ids,
)
def test_new_symbols_are_learnt_and_merged_whatever_is_frozen(
    comm, solo, corpora, base_of, with_symbols, common_path, family, tuning, ranks, layout
):
    base, data = comm.on_root(lambda: (base_of(family), with_symbols))
    settings = tuning | {"data": data, "init": base, "eval_every": 3}
    with first_ranks(comm, ranks) as group:
        if group:
            tiny.train(group, corpora, common_path / "run", family, layout, **settings)
    if comm.rank > 0:
        return
    run = tiny.train(solo, corpora, common_path / "alone", family, **settings)
    assert_same(common_path / "run", run)
    stored = open_checkpoint(run).file
    tables = ["embedding"] if family == "gpt2" else ["embedding", "head"]
    for table in tables:
        assert f"weights/{table}.weight" not in stored.datasets
        assert np.abs(stored.read(f"weights/{table}.new_rows")).max(axis=1).min() > 1e-3
    merged = tiny.train(solo, corpora, common_path / "merged", family, data=data, init=run, lora_rank=0, eval_every=3)
    last = tiny.records(run, "valid_loss")[-1]["valid_loss"]
    assert tiny.records(merged, "valid_loss")[0]["valid_loss"] == pytest.approx(last, rel=1e-12)


def test_a_frozen_weight_costs_no_matmul(solo, corpora, base_of, tmp_path, monkeypatch):
    """A weight's gradient is the only matmul that sums over the rows."""
    base, matmul, outputs = base_of("llama"), ReferenceKernels.matmul, set()

    def noting(self, out, a, *rest, **keywords):
        if not a.flags.c_contiguous and a.strides[0] < a.strides[1]:
            outputs.add(out.shape)
        matmul(self, out, a, *rest, **keywords)

    monkeypatch.setattr(ReferenceKernels, "matmul", noting)
    train(solo, corpora, tmp_path, "llama", LORA, init=base, steps=1)
    assert outputs and all(3 in shape for shape in outputs)


def test_merged_weights_give_the_loss_of_the_adapters(solo, corpora, base_of, tmp_path):
    run = train(solo, corpora, tmp_path / "run", "llama", LORA, init=base_of("llama"), eval_every=3, lr=0.1)
    merged = train(solo, corpora, tmp_path / "merged", "llama", {}, init=run, lora_rank=0, eval_every=1, steps=1)
    first, *_, last = (record["valid_loss"] for record in tiny.records(run, "valid_loss"))
    assert tiny.records(merged, "valid_loss")[0]["valid_loss"] == pytest.approx(last, rel=1e-12) != first


def test_an_average_is_of_the_merged_weights(solo, corpora, base_of, tmp_path):
    run = train(solo, corpora, tmp_path / "run", "llama", LORA, init=base_of("llama"), save_every=1, lr=0.1)
    each = [weights(open_model(solo, run / f"checkpoints/step-0000000{step}.h5", SILENT)) for step in (2, 3)]
    mean = open_model(solo, run, SILENT, average=2)
    for name, values in weights(mean).items():
        np.testing.assert_allclose(values, (each[0][name] + each[1][name]) / 2, atol=1e-12)
    with pytest.raises(InputError, match="leave out --adapter or --average"):
        export_adapter(solo, mean, tmp_path / "adapter", SILENT)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_an_adapter_is_a_model_and_goes_on_training(comm, solo, corpora, base_of, common_path, family):
    def first_run():
        return train(solo, corpora, common_path / "run", family, TUNINGS["two targets"], init=base_of(family), lr=0.1)

    tuned = open_model(comm, comm.on_root(first_run), SILENT)
    export_adapter(comm, tuned, common_path / "adapter", SILENT)
    export(comm, tuned, common_path / "merged", SILENT)
    for name in ("adapter", "merged"):
        again = weights(open_model(comm, common_path / name, SILENT))
        for key, values in weights(tuned).items():
            np.testing.assert_allclose(again[key], values, atol=1e-6)
    if comm.rank == 0:
        runs = [  # With the run's own seed, the first would go on from its place in the data.
            train(solo, corpora, common_path / f"from {name}", family, {}, init=common_path / name, seed=2)
            for name in ("run", "adapter")
        ]
        assert_same(*runs, bound=1e-5)
        bases = [open_checkpoint(run).progress["base"] for run in (runs[1], common_path / "run")]
        assert bases[0]["digest"] == bases[1]["digest"]
        with pytest.raises(InputError, match=r"their rank \(3\), alpha and targets stay"):
            train(solo, corpora, common_path / "wider", family, {}, init=common_path / "adapter", lora_rank=4)


def test_the_base_is_named_checked_and_may_move(solo, corpora, base_of, tmp_path):
    base = shutil.copytree(base_of("gpt2"), tmp_path / "base")
    run = train(solo, corpora, tmp_path / "run", "gpt2", LORA, init=base, steps=2)
    moved = base.rename(tmp_path / "moved")
    (run / "base.h5").unlink()
    with pytest.raises(InputError, match=f"needs its base model {base}/checkpoints/step-00000001.h5"):
        mpitrain.load(run, comm=solo)
    train(solo, corpora, base, "gpt2", {}, steps=1, seed=8)
    with pytest.raises(InputError, match="has other weights than those that this run began from"):
        mpitrain.train(comm=solo, out=run, steps=3)
    train(solo, corpora, run, "gpt2", LORA, init=moved)
    assert_same(run, train(solo, corpora, tmp_path / "whole", "gpt2", LORA, init=moved))
    assert open_checkpoint(run).progress["base"]["source"].startswith(str(moved))


def test_an_export_never_replaces_the_base(solo, corpora, base_of, tmp_path):
    export(solo, open_model(solo, base_of("llama"), SILENT), tmp_path / "base", SILENT)
    tuned = open_model(solo, train(solo, corpora, tmp_path / "run", "llama", LORA, init=tmp_path / "base"), SILENT)
    for write in (export, export_adapter):
        with pytest.raises(InputError, match="the base model that it needs"):
            write(solo, tuned, tmp_path / "base", SILENT)
    with pytest.raises(InputError, match="--adapter needs a model that was trained with --lora"):
        export_adapter(solo, tuned.base, tmp_path / "adapter", SILENT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freeze": ["encoder"]}, "'encoder' matches no parameter's whole name; the nearest are encoder"),
        ({"freeze": ["*"]}, "leaves no parameter to train"),
        ({"lora_rank": 2, "lora_targets": ["gate_proj"]}, "'gate_proj' names no projection; this model has qkv"),
        ({"lora_rank": 2}, "name it with --init"),
        ({"lora_targets": ["query"]}, "need a rank"),
        ({"model.full_attention_layers": [0]}, "need a model.sliding_window"),
        ({"model.full_attention_layers": [2], "model.sliding_window": 3}, "so it ends at 1"),
        ({"model.family": "lama"}, "'lama' is not supported"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(solo, corpora, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(solo, corpora, tmp_path, "translator", {}, **changes)
