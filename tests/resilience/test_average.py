import os
import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.run.files import path_of
from mpitrain.weights import choosing
from mpitrain.weights.average import Averaged, open_average
from mpitrain.weights.checkpoint import Checkpoint
from tests import tiny
from tests.resilience import runs


@pytest.fixture(scope="module")
def run(solo, corpora, tmp_path_factory):
    return tiny.train(solo, corpora, tmp_path_factory.mktemp("run"), "gpt2", steps=4, save_every=1)


def test_every_box_is_the_mean_of_the_newest(run):
    averaged = open_average(None, run, 3, Console(False))
    for bucket in (bucket for unit in Transformer(averaged.model, 1, 2).units for bucket in unit.buckets):
        for parameter in bucket.parameters:
            parts = [Checkpoint(path_of(run, step)).read(parameter, parameter.box) for step in (2, 3, 4)]
            np.testing.assert_allclose(averaged.read(parameter, parameter.box), np.mean(parts, 0), rtol=1e-14)


def test_load_takes_the_average(solo, run):
    def loss(**options):
        return mpitrain.load(run, comm=solo, precision="float64", **options).evaluate_text(["the dog sees"])["loss"]

    assert loss(last=True) == loss(average=1) != loss(average=4)


def test_a_damaged_checkpoint_is_refused(solo, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    os.truncate(path_of(copy, 3), 5000)
    with pytest.raises(InputError, match=r"step-00000003\.h5.*copy@STEP"):
        open_average(solo, copy, 2, Console(True))


@pytest.mark.parametrize(("moment", "steps"), [("saved_steps", [2, 3, 4]), ("verify", [1, 2, 3])])
def test_training_may_prune_meanwhile(solo, run, tmp_path, monkeypatch, moment, steps):
    copy = shutil.copytree(run, tmp_path / "copy")
    newer = path_of(copy, 4).rename(tmp_path / "newer")
    owner = choosing if moment == "saved_steps" else choosing.storage.StoredFile
    real = getattr(owner, moment)

    def then_prune(*arguments):
        result = real(*arguments)
        if newer.exists():
            newer.rename(path_of(copy, 4))
            path_of(copy, 1).unlink()
        return result

    monkeypatch.setattr(owner, moment, then_prune)
    assert [one.step for one in open_average(solo, copy, 3, Console(False)).checkpoints] == steps


def test_what_cannot_be_averaged_is_refused(solo, corpora, run, tmp_path):
    for path, count, message in (run, 5, "has 4"), (run, 0, "1 or more"), (path_of(run, 4), 2, "run folder"):
        with pytest.raises(InputError, match=message):
            open_average(solo, path, count, Console(False))
    other = runs.train(solo, corpora, tmp_path, steps=1)
    with pytest.raises(InputError, match="differ"):
        Averaged([Checkpoint(path_of(other, 1)), Checkpoint(path_of(run, 4))])


def test_the_commands_pass_the_count_on(launch, run, tmp_path):
    (text := tmp_path / "text").write_text("the dog\n")
    for command in ["translate", run, "--input", text], ["evaluate", run, "--text", text]:
        assert "cannot average 9" in launch.mpitrain(0, *command, "--average", 9, status=2).stderr
