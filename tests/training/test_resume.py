import re
import shutil
import tomllib

import numpy as np
import pytest

import mpitrain
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.resolve import resuming
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.choosing import open_checkpoint
from tests import tiny
from tests.launch import ROOT

FAST = {"precision": "float32"}


@pytest.mark.parametrize("family", ["translator", "gpt2"])
@pytest.mark.parametrize("stop", [7, "the epoch's edge"])
def test_twenty_steps_equal_two_parts_bit_for_bit(solo, corpora, tmp_path, family, stop):
    whole = tiny.train(solo, corpora, tmp_path / "whole", family, FAST, steps=20, save_every=1, keep=0)
    if stop != 7:
        checkpoints = map(Checkpoint, sorted((whole / "checkpoints").glob("*.h5")))
        stop = next(each.step for each in checkpoints if each.progress["position"] == [[1, 0]])
    for steps in (stop, 20):
        parts = tiny.train(solo, corpora, tmp_path / "parts", family, FAST, steps=steps)
    np.testing.assert_array_equal(tiny.curve(parts), tiny.curve(whole))
    np.testing.assert_array_equal(tiny.tensors(parts, ""), tiny.tensors(whole, ""))


def test_validation_does_not_alter_training(solo, corpora, tmp_path):
    runs = [tiny.train(solo, corpora, tmp_path / str(every), layout=FAST, eval_every=every) for every in (0, 1)]
    assert [record["step"] for record in tiny.records(runs[1], "valid_bleu")] == [1, 2, 3]
    np.testing.assert_array_equal(*map(tiny.tensors, runs))


def test_settings_that_are_not_given_again_stay(solo, corpora, tmp_path, capsys):
    tiny.train(solo, corpora, tmp_path, decay="constant", layout={"micro_batches": 2})
    mpitrain.train(comm=solo, out=tmp_path, steps=4, lr=0.5)
    assert "From step 4, changing train.lr from 0.01 to 0.5" in capsys.readouterr().err
    assert tiny.curve(tmp_path)[:, 2].tolist() == [0.005, 0.01, 0.01, 0.5]
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (config["model"]["width"], config["layout"]["micro_batches"]) == (12, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 2}, "train.seed from 1 to 2"),
        ({"settings": {"model.width": 24}}, "model.width from 12 to 24"),
        ({"preset": "small"}, "model.width from 12 to 256"),
        ({"data": "text"}, "the corpus is not the one"),
    ],
)
def test_a_changed_model_corpus_or_seed_is_refused(solo, corpora, tmp_path, change, message):
    tiny.train(solo, corpora, tmp_path, steps=1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        mpitrain.train(comm=solo, out=tmp_path, steps=2, **({"data": corpora.text} if "data" in change else change))
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_init_starts_a_new_run_from_old_weights(solo, corpora, tmp_path):
    old = tiny.train(solo, corpora, tmp_path / "old")
    new = mpitrain.train(comm=solo, data=corpora.pairs, out=tmp_path / "new", init=old, steps=1, lr=0, eval_every=0)
    np.testing.assert_array_equal(tiny.tensors(new), tiny.tensors(old).astype(np.float32))
    with pytest.raises(InputError, match="another vocabulary"):
        mpitrain.train(comm=solo, data=corpora.text, out=tmp_path / "other", init=old)


def test_ranks_with_different_settings_are_refused(comm, corpora, common_path):
    if comm.size == 1:
        pytest.skip("needs 2 ranks")
    with pytest.raises(InputError, match=r"differ in train\.lr: rank 0 .* 0\.0, rank 1 .* 1\.0"):
        mpitrain.train(comm=comm, data=comm.broadcast_object(corpora.pairs), out=common_path, lr=float(comm.rank))


def test_a_damaged_corpus_is_refused(solo, corpora, tmp_path):
    data = bytearray(corpora.pairs.read_bytes())
    data[data.index(Corpus(corpora.pairs).file.read("train/tokens").tobytes())] ^= 1
    (tmp_path / "corpus.h5").write_bytes(data)
    with pytest.raises(InputError, match="train/tokens fails its checksum"):
        mpitrain.train(comm=solo, data=tmp_path / "corpus.h5", out=tmp_path / "run")


@pytest.mark.parametrize("precision", ["float64", "float16"])
def test_a_precision_that_was_asked_for_stays_and_a_change_is_logged(solo, corpora, tmp_path, capsys, precision):
    tiny.train(solo, corpora, tmp_path, layout={"precision": precision}, steps=1)
    mpitrain.train(comm=solo, out=tmp_path, steps=2, device="cpu")
    assert open_checkpoint(tmp_path).progress["precision"] == precision
    assert "changing the precision" not in capsys.readouterr().err
    mpitrain.train(comm=solo, out=tmp_path, steps=3, device="cpu", precision="auto")
    assert f"From step 3, changing the precision from {precision} to float32" in capsys.readouterr().err


def test_a_gpus_precision_is_not_kept_on_a_cpu(solo, corpora, tmp_path):
    checkpoint = open_checkpoint(tiny.train(solo, corpora, tmp_path, layout={"precision": "bfloat16"}, steps=1))
    checkpoint.progress["device"] = "cuda"
    assert "layout.precision" not in resuming.completed(solo, {"layout.device": "cpu"}, checkpoint)
    assert resuming.completed(solo, {"layout.device": "cuda"}, checkpoint)["layout.precision"] == "bfloat16"


@pytest.mark.parametrize("move", ["nothing", "the run", "both", "both, from an earlier release"])
def test_resuming_from_another_folder_finds_the_corpus(solo, corpora, tmp_path, monkeypatch, move):
    for name in "project/data", "elsewhere/data":
        (tmp_path / name).mkdir(parents=True)
    shutil.copy(corpora.pairs, tmp_path / "project/data/corpus.h5")
    shutil.copy(corpora.text, tmp_path / "elsewhere/data/corpus.h5")  # The same name, but not the same corpus.
    monkeypatch.chdir(tmp_path / "project")
    given = "data/corpus.h5" if move != "both" else tmp_path / "project/data/corpus.h5"
    run = mpitrain.train(comm=solo, data=given, out="runs/first", settings=tiny.settings(steps=1)).resolve()
    monkeypatch.chdir(tmp_path / "elsewhere")
    if move == "the run":
        run = run.rename(tmp_path / "moved")
    elif move != "nothing":
        run = (tmp_path / "project").rename(tmp_path / "moved") / "runs/first"
    if "earlier" in move:
        shutil.copy(ROOT / "tests/formats/starts-v1.jsonl", run / "starts.jsonl")
    mpitrain.train(comm=solo, out=run, steps=2)
    assert len(tiny.records(run)) == 2


def test_a_corpus_that_is_gone_is_asked_for(solo, corpora, tmp_path):
    copy = shutil.copy(corpora.pairs, tmp_path / "copy.h5")
    mpitrain.train(comm=solo, data=copy, out=tmp_path / "run", settings=tiny.settings(steps=1))
    copy.unlink()
    with pytest.raises(InputError, match=r"copy\.h5 is neither where it was nor beside the run; name it with --data"):
        mpitrain.train(comm=solo, out=tmp_path / "run", steps=2)


def test_lora_resumes_bit_for_bit_from_a_base_that_has_moved(solo, corpora, tmp_path, capsys):
    base = tiny.train(solo, corpora, tmp_path / "base", "llama", steps=1)

    def tune(name, steps, init):
        options = {"lora": 2, "lr": 0.01, "warmup": 1, "batch_tokens": 64, "eval_every": 0}
        options["settings"] = {"train.decay": "constant"}
        return mpitrain.train(comm=solo, data=corpora.text, out=tmp_path / name, init=init, steps=steps, **options)

    whole = tune("whole", 4, base)
    tune("parts", 2, base)
    assert re.search(r"parameters, of which [\d,]+ train", capsys.readouterr().err)
    parts = tune("parts", 4, base.rename(tmp_path / "moved"))
    np.testing.assert_array_equal(tiny.tensors(parts, ""), tiny.tensors(whole, ""))
    assert all(".lora_" in name for name in open_checkpoint(parts).file.datasets if name.startswith("weights"))
    assert "moved" in open_checkpoint(parts).progress["base"]["source"]
    with pytest.raises(InputError, match=r"cannot change train\.lora_rank from 2 to 4"):
        mpitrain.train(comm=solo, out=parts, steps=5, lora=4)
