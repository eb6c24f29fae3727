"""What a run does when it is told nothing more, and what it keeps safe."""

import math
import os
import shutil
import tomllib

import numpy as np
import pytest

import mpitrain
from mpitrain.errors import InputError, MpitrainError
from mpitrain.resolve.defaults import Facts, Origin, resolve
from mpitrain.run.files import path_of, saved_steps
from mpitrain.weights.checkpoint import Checkpoint
from tests import tiny
from tests.training import runs


@pytest.fixture(scope="module")
def base(solo, corpora, tmp_path_factory):
    return runs.train(solo, corpora.text, tmp_path_factory.mktemp("base"), family="gpt2", steps=2)


def settings_of(run):
    return tomllib.loads((run / "config.toml").read_text())


def rates(run):
    return tiny.curve(run)[:, 2]


@pytest.mark.parametrize(("lora", "rate"), [(None, 5e-5), (2, 2e-4)])
def test_a_fine_tune_fits_its_corpus_and_its_config_runs_again(solo, corpora, base, tmp_path, lora, rate):
    run = mpitrain.train(comm=solo, data=corpora.text, init=base, out=tmp_path / "run", lora=lora, batch_tokens=170)
    *_, before, last = tiny.records(run)
    assert before["epoch"] < 3 <= last["epoch"]
    assert rates(run).max() == rate
    assert rates(run).argmax() + 1 == last["step"] // 10
    assert settings_of(run)["data"]["window"] == 17  # The base's, and not its context of 64.

    again = mpitrain.train(run / "config.toml", comm=solo, out=tmp_path / "again")
    np.testing.assert_array_equal(tiny.curve(again), tiny.curve(run))


@pytest.mark.parametrize(("tokens", "batch"), [(2000, 512), (100_000, 1000), (10**7, 4096)])
def test_a_fine_tune_on_few_examples_takes_smaller_batches(tokens, batch):
    origin = Origin(tiny.model_config("llama"), window=64, settings={})
    assert resolve({}, Facts(False, False, 23, origin, tokens)).train.batch_tokens == batch


def test_a_warm_up_that_was_not_given_follows_the_length_of_the_run(solo, corpora, tmp_path):
    runs.train(solo, corpora.pairs, tmp_path, steps=4, warmup=None)
    assert rates(tmp_path).argmax() + 1 == 2
    mpitrain.train(comm=solo, out=tmp_path, steps=12)
    assert settings_of(tmp_path)["train"]["warmup"] == 6
    mpitrain.train(comm=solo, out=tmp_path, steps=13, warmup=3)
    mpitrain.train(comm=solo, out=tmp_path, steps=14)
    assert settings_of(tmp_path)["train"]["warmup"] == 3


def test_a_rate_that_has_risen_is_climbed_to_across_a_stop(solo, corpora, tmp_path):
    class StopAtFive:
        def on_step(self, run, metrics):
            if run.step == 5:
                run.stop()

    runs.train(solo, corpora.pairs, tmp_path, steps=4, decay="constant")
    mpitrain.train(comm=solo, out=tmp_path, steps=12, lr=0.05, warmup=4, callbacks=[StopAtFive()])
    mpitrain.train(comm=solo, out=tmp_path)
    assert rates(tmp_path)[3:9] == pytest.approx([0.01, 0.02, 0.03, 0.04, 0.05, 0.05])


def test_a_finished_step_is_never_pruned(solo, corpora, tmp_path):
    for steps in (2, 5, 8):
        runs.train(solo, corpora.pairs, tmp_path, steps=steps, save_every=1, keep=1)
    assert saved_steps(tmp_path) == [2, 5, 8]


@pytest.mark.parametrize("can_link", [True, False])
def test_adapters_outlive_their_bases_run(solo, corpora, base, tmp_path, monkeypatch, can_link):
    def refuse(*_):
        raise OSError("another file system")

    if not can_link:
        monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)
    other = shutil.copytree(base, tmp_path / "other")
    run = mpitrain.train(comm=solo, data=corpora.text, init=other, out=tmp_path / "run", lora=2, steps=1)
    shutil.rmtree(other)
    mpitrain.train(comm=solo, out=run, steps=2)
    assert Checkpoint(run / "base.h5").digest == Checkpoint(path_of(base, 2)).digest


def test_a_models_folder_is_not_trained_into(solo, corpora, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="holds a model"):
        runs.train(solo, corpora.pairs, tmp_path)
    assert os.listdir(tmp_path) == ["config.json"]


def test_a_run_and_its_report_are_as_private_as_the_corpus(solo, corpora, tmp_path):
    from mpitrain.report.page import write_report

    corpus = shutil.copy(corpora.pairs, tmp_path / "corpus.h5")
    corpus.chmod(0o600)
    run = runs.train(solo, corpus, tmp_path / "run", steps=1)
    write_report([run], tmp_path / "report.html")
    assert {path.stat().st_mode & 0o077 for path in [run, *run.rglob("*"), tmp_path / "report.html"]} == {0}


@pytest.mark.parametrize("steps", [30, 200])
def test_a_run_that_diverges_fails_and_goes_back_to_its_last_healthy_checkpoint(solo, corpora, tmp_path, steps):
    runs.train(solo, corpora.text, tmp_path, family="gpt2", steps=20, decay="constant")
    with pytest.raises(MpitrainError, match=r"has diverged.*last good checkpoint is .*step-000000"):
        mpitrain.train(comm=solo, out=tmp_path, steps=steps, lr=20.0, save_every=1, settings={"train.keep": 1})
    losses = {record["step"]: record["loss"] for record in tiny.records(tmp_path)}
    newest = Checkpoint(path_of(tmp_path, saved_steps(tmp_path)[-1]))
    assert max(losses) < 100
    assert losses[newest.step] < math.log(newest.model.vocab_size) < losses[max(losses)]
