"""Runs on preferences and with a teacher: their defaults, what they keep across resumes, and what they refuse."""

import math
import re
import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.errors import InputError, StoppedEarly
from mpitrain.resolve.batch_of_step import examples_of
from mpitrain.run.files import path_of
from mpitrain.stopping.monitor import Stop
from mpitrain.training import reference
from mpitrain.weights.choosing import open_checkpoint
from tests import commands, tiny
from tests.model.runs import assert_same


@pytest.fixture(scope="module")
def base(solo, corpora, tmp_path_factory):
    return tiny.train(solo, corpora, tmp_path_factory.mktemp("base"), steps=1)


@pytest.fixture(scope="module")
def preferences(solo, base, tmp_path_factory):
    return tiny.prepare_preferences(solo, tmp_path_factory.mktemp("preferences"), base, translates=True)


@pytest.fixture
def train(solo, base, preferences, tmp_path):
    def run(name, steps=3, settings=None, **flags):
        flags = {"init": base, "data": preferences, "lr": 0.01, "warmup": 1, "batch_tokens": 200} | flags
        settings = {"train.decay": "constant", "train.eval_sentences": 0} | (settings or {})
        return mpitrain.train(
            out=tmp_path / name, steps=steps, precision="float64", settings=settings, comm=solo, **flags
        )

    return run


@pytest.mark.parametrize("lora", [None, 2])
def test_dpo_is_the_default_and_starts_from_ln_2(train, lora):
    run = train("run", lora=lora, lr=None, settings={"train.best_by": "accuracy"})
    config = open_checkpoint(run).config.train
    assert (config.loss, config.beta, config.dropout, config.label_smoothing) == ("dpo", 0.1, 0, 0)
    assert config.lr < 5e-5
    step, before = tiny.records(run)[0], tiny.records(run, "valid")[0]
    assert (step["loss"], step["accuracy"], step["margin"]) == pytest.approx((math.log(2), 0.5, 0), abs=1e-12)
    assert (before["valid_loss"], before["valid_accuracy"]) == pytest.approx((math.log(2), 0.5), abs=1e-12)
    assert (run / "reference.h5").exists() == (not lora)
    assert all(example["text"] != example["rejected"] for example in examples_of(run, 2))


def test_adapters_that_go_on_training_are_part_of_the_reference(train):
    run = train("second", init=train("first", lora=2))
    assert tiny.records(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-12)


def test_the_reference_is_kept_and_is_never_scored_with_trained_weights(train, base, tmp_path):
    whole, start = train("whole"), shutil.copytree(base, tmp_path / "start")
    for name in "kept", "lost", "both lost":
        train(name, steps=2, init=start)
    (tmp_path / "lost/reference.h5").write_bytes(b"damaged")
    (tmp_path / "both lost/reference.h5").unlink()
    assert_same(train("lost", init=start), whole)
    shutil.rmtree(start)
    assert_same(train("branch", init=None, branch=tmp_path / "kept"), whole)
    assert_same(train("kept", init=start), whole)
    with pytest.raises(InputError, match="needs its reference"):
        train("both lost", init=start)


def test_a_stop_keeps_the_scores_so_far(train, monkeypatch):
    whole, keys_of, scored = train("whole"), reference.keys_of, []

    def stop_after_two_batches(monitor, *_):
        if len(scored) == 2:
            monitor.reason = "a test"
            raise Stop

    with monkeypatch.context() as patch:
        patch.setattr(reference, "keys_of", lambda batch: scored.append(len(batch)) or keys_of(batch))
        patch.setattr("mpitrain.stopping.monitor.StopMonitor.check", stop_after_two_batches)
        with pytest.raises(StoppedEarly):
            train("run")
    in_order, left = reference.in_order, []
    monkeypatch.setattr(reference, "in_order", lambda spans, *rest: left.append(len(spans)) or in_order(spans, *rest))
    assert_same(train("run"), whole)
    assert left == [19 - sum(scored), 5]


def test_corpora_of_preferences_mix_without_parting_a_pair(train, preferences):
    once, twice = train("once", steps=1, loss="simpo"), train("twice", loss="dpo", data=[preferences] * 2)
    assert tiny.records(twice)[0]["loss"] == pytest.approx(math.log(2), abs=1e-12)
    with pytest.raises(InputError, match="began without a reference"):
        train(once.name, loss="dpo")


def test_a_teacher_of_no_weight_changes_nothing_and_the_student_itself_teaches_nothing(train, corpora, base):
    plain = train("plain", data=corpora.pairs)
    assert_same(train("idle", data=corpora.pairs, teacher=base, settings={"train.teacher_weight": 0}), plain)
    run = train("itself", data=corpora.pairs, teacher=base, dropout=0, settings={"train.teacher_weight": 1})
    assert tiny.curve(run)[0, 3:] == pytest.approx([0, 0], abs=1e-12)
    before, same = (tiny.records(each, "valid")[0]["valid_loss"] for each in (run, plain))
    assert before == pytest.approx(same, rel=1e-12)


def test_a_resumed_run_keeps_its_teacher_while_that_trains_on_and_prunes(train, solo, corpora, base, tmp_path):
    teacher = shutil.copytree(base, tmp_path / "teacher")
    whole = train("whole", data=corpora.pairs, teacher=teacher)
    train("run", steps=1, data=corpora.pairs, teacher=teacher)
    tiny.train(solo, corpora, teacher, steps=2)
    path_of(teacher, 1).unlink()
    assert_same(train("run", data=corpora.pairs, teacher=teacher), whole)
    next((tmp_path / "run").glob("model-*.h5")).unlink()
    with pytest.raises(InputError, match="needs its teacher"):
        train("run", steps=4, data=corpora.pairs)
    assert np.isfinite(tiny.curve(train("run", steps=4, data=corpora.pairs, loss="cross-entropy"))).all()


def test_rounding_is_held_against_the_checkpoint_that_the_run_began_from(launch, solo, corpora, tmp_path, capsys):
    start = tiny.train(solo, corpora, tmp_path / "start", "llama", steps=1)
    run = tiny.train(solo, corpora, tmp_path / "run", "llama", steps=1, init=start, lr=1e-5)
    tiny.train(solo, corpora, start, "llama", steps=2)
    commands.run("export", run, "--out", tmp_path / "out", "--dtype", "bfloat16")
    assert float(re.search(r"lost (\S+)% of the change", capsys.readouterr().err)[1]) > 100


def test_what_does_not_suit_is_refused_before_the_run_exists(train, solo, corpora, base, tmp_path):
    writer = tiny.train(solo, corpora, tmp_path / "writer", "gpt2", steps=1)
    for flags, message in [
        ({"loss": "cross-entropy"}, "holds translation preferences, which suits --loss dpo, ipo"),
        ({"teacher": base}, "the loss distill needs a corpus that was prepared with"),
        ({"loss": "dpo", "data": corpora.pairs}, "prepared with --preferences"),
        ({"loss": "ipo", "settings": {"train.label_smoothing": 0.2}}, "train.label_smoothing would have no effect"),
        ({"loss": "dop"}, "Built in are cross-entropy, dpo"),
        ({"loss": "dpo", "teacher": base}, "--teacher is for the loss distill"),
        ({"loss": "distill", "data": corpora.pairs}, "needs a teacher"),
        ({"teacher": writer, "data": corpora.pairs}, "another vocabulary than the teacher"),
        ({"settings": {"train.beta": 0}}, "train.beta above 0"),
        ({"settings": {"train.cpo_alpha": 2}}, "it needs --loss cpo"),
        ({"settings": {"data.subword_dropout": 0.1}}, "needs pairs or text"),
        ({"settings": {"train.best_by": "accuracy"}, "data": corpora.pairs}, "suits --loss dpo"),
    ]:
        with pytest.raises(InputError, match=message):
            train("run", **flags)
        assert not (tmp_path / "run").exists()
