"""Which checkpoints are kept, and what happens when one is damaged or cannot be written."""

import errno
import json
import os
from datetime import datetime

import numpy as np
import pytest

import mpitrain
from mpitrain.errors import InputError, MpitrainError
from mpitrain.optim.adamw import AdamW
from mpitrain.run.files import path_of, saved_steps
from mpitrain.run.folder import RunFolder
from mpitrain.run.progress import NotFiniteError
from mpitrain.run.records import read_records
from mpitrain.training.step import Stepper
from mpitrain.training.validation import Validator
from mpitrain.weights.choosing import open_checkpoint
from tests import tiny
from tests.launch import ROOT
from tests.resilience import runs

TRAINING = {"steps": 6, "save_every": 2, "eval_every": 3, "keep": 2}


@pytest.fixture(scope="module")
def left_alone(solo, corpora, tmp_path_factory):
    return runs.outcome(runs.train(solo, corpora, tmp_path_factory.mktemp("alone"), **TRAINING))


def scripted(monkeypatch, losses, bleus=None):
    def validate(self, step, check):
        return {"step": step, "valid_loss": losses[step - 1], "valid_bleu": bleus and bleus[step - 1], "samples": []}

    monkeypatch.setattr(Validator, "validate", validate)


def test_the_best_is_saved_and_kept_beside_the_newest(solo, corpora, tmp_path, monkeypatch):
    scripted(monkeypatch, [5, 4, 3, 3, 4, 5, 6, 7, 8])
    for steps in 5, 9:
        runs.train(solo, corpora, tmp_path, steps=steps, eval_every=1, save_every=4, keep=2)
    assert saved_steps(tmp_path) == [3, 5, 8, 9]  # It had finished at 5.
    assert open_checkpoint(tmp_path).progress["best"] == {"step": 3, "valid_loss": 3, "valid_bleu": None}


@pytest.mark.parametrize(("best_by", "best", "last"), [("loss", 3, 5), ("bleu", 2, 4)])
def test_patience_ends_a_run_for_good(solo, corpora, tmp_path, monkeypatch, capsys, best_by, best, last):
    scripted(monkeypatch, [5, 6, 3, 4, 4, 1, 2, 2, 2, 2], [1, 9, 8, 7, 10, 1, 1, 1, 1, 1])
    changes = {"steps": 10, "eval_every": 1, "eval_sentences": 1, "best_by": best_by, "keep": 1}
    for _ in range(2):
        runs.train(solo, corpora, tmp_path, patience=2, **changes)
        assert f"has not improved on step {best}" in capsys.readouterr().err
        assert saved_steps(tmp_path) == [best, last]
    runs.train(solo, corpora, tmp_path, patience=3, **changes)
    assert saved_steps(tmp_path) == [best, last, last + 1, last + 4]


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]


DAMAGE = {
    "flipped": lambda data: flip(data, len(data) * 9 // 10),
    "flipped signature": lambda data: flip(data, 1),
    "truncated": lambda data: data[:-100],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_is_set_aside_loudly(solo, corpora, tmp_path, capsys, left_alone, damage):
    runs.train(solo, corpora, tmp_path, **TRAINING)
    newest = path_of(tmp_path, 6)
    newest.write_bytes(broken := DAMAGE[damage](newest.read_bytes()))
    capsys.readouterr()
    runs.train(solo, corpora, tmp_path, **TRAINING)
    assert f"WARNING: {newest} is damaged" in capsys.readouterr().err
    assert runs.outcome(tmp_path) == left_alone
    assert runs.starts(tmp_path)[1]["step"] == 4
    assert newest.with_suffix(".h5.damaged").read_bytes() == broken


def test_a_damaged_one_never_displaces_a_whole_one(solo, corpora, tmp_path):
    runs.train(solo, corpora, tmp_path, steps=2)
    path_of(tmp_path, 50).write_bytes(b"")
    runs.train(solo, corpora, tmp_path, steps=4, keep=1)
    assert saved_steps(tmp_path) == [2, 4]


def test_a_finished_or_refused_start_changes_nothing(solo, corpora, tmp_path, capsys):
    runs.train(solo, corpora, tmp_path, steps=4, save_every=1)
    before = runs.contents(tmp_path)
    for steps in 4, 2:
        runs.train(solo, corpora, tmp_path, steps=steps, keep=1)
        assert "already finished, at step 4" in capsys.readouterr().err
    with pytest.raises(InputError, match="seed"):
        runs.train(solo, corpora, tmp_path, steps=9, seed=2)
    with pytest.raises(InputError):
        mpitrain.train(comm=solo, out=tmp_path, steps=9, tp=2)
    assert runs.contents(tmp_path) == before
    for step in saved_steps(tmp_path):
        os.truncate(path_of(tmp_path, step), 999)
    before = runs.contents(tmp_path)
    with pytest.raises(InputError, match="no other whole checkpoint"):
        runs.train(solo, corpora, tmp_path, steps=9)
    assert runs.contents(tmp_path) == before


def test_a_folder_that_cannot_be_a_run_is_refused(solo, corpora, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.toml").write_text("another tool's")
    before = runs.contents(tmp_path)
    with pytest.raises(InputError, match="is not a run"):
        runs.train(solo, corpora, tmp_path)
    with pytest.raises(InputError, match="is not a folder"):
        runs.train(solo, corpora, tmp_path / "config.toml" / "run")
    assert runs.contents(tmp_path) == before


def test_an_unshared_folder_fails_before_step_1(comm, corpora, common_path, monkeypatch):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    monkeypatch.setattr("mpitrain.storage.visibility.VISIBLE_SECONDS", 0.2)
    if comm.rank:
        exists = os.path.exists
        monkeypatch.setattr(os.path, "exists", lambda path: "local-to-a-node" not in str(path) and exists(path))
    with pytest.raises(InputError, match="shared storage"):
        runs.train(comm, corpora, common_path / "local-to-a-node/run")
    comm.barrier()
    assert not list(common_path.iterdir())


def test_a_folder_may_have_a_long_name_with_a_colon(comm, corpora, common_path):
    run = runs.train(comm, corpora, common_path / ("a" * 250) / ("b:" * 120), steps=1)
    assert os.listdir(run / "checkpoints") == [open_checkpoint(run).path.name]


def test_torn_lines_are_dropped_on_resuming(solo, corpora, tmp_path, left_alone):
    runs.train(solo, corpora, tmp_path, **TRAINING)
    path_of(tmp_path, 6).unlink()
    for name in "metrics.jsonl", "starts.jsonl":
        with (tmp_path / name).open("ab") as file:
            file.write(b'17\n\0\0\xff\n{"step": 7, "lo')
    assert runs.outcome(runs.train(solo, corpora, tmp_path, **TRAINING)) == left_alone
    assert [json.loads(line)["step"] for line in (tmp_path / "starts.jsonl").read_text().splitlines()] == [0, 4]


def test_each_start_is_recorded(comm, corpora, common_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "99999999999")
    (start,) = runs.starts(runs.train(comm, corpora, common_path, steps=1))
    assert (start["step"], start["ranks"], start["job"], start["layout"]["tp"]) == (0, comm.size, "41", 1)
    assert set(start["hosts"]) == set(comm.hosts) and datetime.fromisoformat(start["time"]).tzinfo
    assert start["versions"]["mpitrain"] == mpitrain.__version__ and "MPI" in start["versions"]["mpi"]
    assert start.keys() >= next(read_records(ROOT / "tests/formats/starts-v1.jsonl")).keys()


def test_a_full_disk_under_the_metrics_reaches_all_ranks(comm, corpora, common_path, monkeypatch):
    log = RunFolder.log

    def fill_at_step_3(self, record):
        if self._log and record["step"] == 3:
            with open("/dev/full", "w") as full:
                os.dup2(full.fileno(), self._log._file.fileno())
        log(self, record)

    monkeypatch.setattr(RunFolder, "log", fill_at_step_3)
    with pytest.raises(MpitrainError, match=f"metrics.jsonl: {os.strerror(errno.ENOSPC)}.*step-00000002.h5"):
        runs.train(comm, corpora, common_path, **TRAINING)
    assert saved_steps(common_path) == [2]


@pytest.mark.parametrize(("poisoned", "good"), [(4, 2), (5, 4)], ids=["at a save", "between saves"])
def test_weights_that_are_not_finite_are_never_saved(comm, corpora, common_path, monkeypatch, poisoned, good):
    step = AdamW.step

    def poison(self, lr, number, gradient_scale):
        step(self, np.nan if number == poisoned else lr, number, gradient_scale)

    monkeypatch.setattr(AdamW, "step", poison)
    with pytest.raises(NotFiniteError, match=f"last good checkpoint is .*step-0000000{good}.h5.*lower --lr"):
        runs.train(comm, corpora, common_path, steps=9, save_every=2, keep=1)
    comm.barrier()  # rank 0 removes the draft
    assert os.listdir(common_path / "checkpoints") == [path_of(common_path, good).name]
    assert np.isfinite(tiny.tensors(common_path, "")).all() and np.isfinite(tiny.curve(common_path)).all()


def test_the_checkpoint_before_stays_until_the_newest_has_taken_a_step(solo, corpora, tmp_path, monkeypatch):
    step = Stepper.step

    def diverge(self, progress):
        if progress.step == 4:
            raise NotFiniteError("step 5 is not finite")
        return step(self, progress)

    monkeypatch.setattr(Stepper, "step", diverge)
    with pytest.raises(NotFiniteError, match="go back further"):
        runs.train(solo, corpora, tmp_path, steps=9, save_every=2, keep=1)
    assert saved_steps(tmp_path) == [2, 4]


def test_a_rate_that_is_too_high_can_be_taken_back(solo, corpora, tmp_path, left_alone):
    runs.train(solo, corpora, tmp_path, **TRAINING | {"steps": 3})
    with pytest.raises(NotFiniteError, match=r"step-00000003\.h5"):
        runs.train(solo, corpora, tmp_path, **TRAINING | {"lr": 1e30, "keep": 1})
    assert runs.outcome(runs.train(solo, corpora, tmp_path, **TRAINING)) == left_alone


def test_a_validation_that_is_not_finite_stops_the_run(solo, corpora, tmp_path, monkeypatch):
    scripted(monkeypatch, [5, float("nan")])
    with pytest.raises(NotFiniteError, match=r"validation loss at step 2.*step-00000001\.h5"):
        runs.train(solo, corpora, tmp_path, eval_every=1)
