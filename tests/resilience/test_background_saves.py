"""Saves that go on beside training give the same files, and keep every promise of a plain save."""

import errno
import os
import shutil
import signal
import threading

import h5py
import numpy as np
import pytest

import mpitrain
from mpitrain.errors import MpitrainError, StoppedEarly
from mpitrain.run.files import path_of, saved_steps
from mpitrain.storage import ChangedError, writer
from mpitrain.training import background, saving
from mpitrain.weights.checkpoint import Checkpoint
from tests import tiny
from tests.resilience import runs


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(saving, "SMALL_BYTES", 0)


class AtStep:
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, metrics):
        if run.step == self.step:
            self.action()


def train(comm, corpus, out, *callbacks, layout=None, **changes):
    settings = runs.settings(**{"steps": 5, "save_every": 2, "keep": 0} | changes)
    settings |= {f"layout.{name}": value for name, value in (layout or {}).items()}
    return mpitrain.train(
        comm=comm, data=comm.broadcast_object(corpus), out=out, settings=settings, callbacks=callbacks
    )


@pytest.fixture
def gate(monkeypatch):
    """A save in the background writes nothing until this is set."""
    opened, write = threading.Event(), writer.Writer.write_pieces

    def held(self, pieces):
        assert threading.current_thread() is threading.main_thread() or opened.wait(60)
        write(self, pieces)

    monkeypatch.setattr(writer.Writer, "write_pieces", held)
    return opened


def digests(run):
    return {step: Checkpoint(path_of(run, step)).file.digest() for step in saved_steps(run)}


def test_training_goes_on_and_the_file_holds_the_step_at_which_it_began(comm, corpora, common_path, gate):
    seen = []
    release = AtStep(4, lambda: (seen.extend(saved_steps(common_path / "beside")), comm.barrier(), gate.set()))
    beside = train(comm, corpora.pairs, common_path / "beside", release, layout={"zero": 1})
    plain = train(comm, corpora.pairs, common_path / "plain", layout={"zero": 1, "async_save": False})
    assert seen == [] and saved_steps(beside) == [2, 4, 5] and digests(beside) == digests(plain)


def test_a_failure_waits_for_the_save(solo, corpora, tmp_path, gate):
    def fail():
        threading.Timer(0.1, gate.set).start()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(solo, corpora.pairs, tmp_path, AtStep(3, fail))
    assert os.listdir(tmp_path / "checkpoints") == [path_of(tmp_path, 2).name]


def test_a_signal_waits_for_the_save_and_then_saves_its_own_step(solo, corpora, tmp_path, gate):
    def warn():
        threading.Timer(0.1, gate.set).start()
        signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(StoppedEarly):
        train(solo, corpora.pairs, tmp_path, AtStep(3, warn))
    assert saved_steps(tmp_path) == [2, 3]


def test_a_save_that_fails_reaches_all_ranks_and_nothing_is_pruned(comm, corpora, common_path, monkeypatch):
    publish = writer.publish

    def full_at_step_4(draft, path):
        if path.name == path_of(common_path, 4).name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        publish(draft, path)

    monkeypatch.setattr(writer, "publish", full_at_step_4)
    with pytest.raises(MpitrainError, match=r"step-00000004\.h5: No space.*last good checkpoint is .*00002\.h5"):
        train(comm, corpora.pairs, common_path, steps=9, keep=1)
    assert saved_steps(common_path) == [2]


def test_only_the_first_checkpoint_of_a_start_is_read_back_and_a_bad_one_prunes_none(
    solo, corpora, tmp_path, monkeypatch
):
    read_back, drafts = writer._read_back, []
    monkeypatch.setattr(writer, "_read_back", lambda comm, draft: (drafts.append(draft), read_back(comm, draft)))
    train(solo, corpora.pairs, tmp_path, keep=2)
    assert len(drafts) == 1 and saved_steps(tmp_path) == [4, 5]
    monkeypatch.setattr(writer, "_read_back", lambda comm, draft: (os.truncate(draft, 9999), read_back(comm, draft)))
    with pytest.raises(MpitrainError, match="did not keep what was written"):
        train(solo, corpora.pairs, tmp_path, steps=9, keep=1)
    assert saved_steps(tmp_path) == [4, 5]


def test_without_memory_for_a_copy_the_save_is_plain(solo, corpora, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "20")
    monkeypatch.delattr(background.Snapshot, "take")
    assert saved_steps(train(solo, corpora.pairs, tmp_path)) == [2, 4, 5]
    assert "Saves will pause training" in capsys.readouterr().err


def test_a_snapshot_reuses_its_memory(monkeypatch):
    monkeypatch.setattr(background, "BLOCK_BYTES", 256)
    snapshot, buffer = background.Snapshot(), np.empty(100)

    def pieces(value):
        for count in 3, 30, 100, 7:
            buffer[:] = value + count
            yield "name", (), 0, buffer[:count]

    first, second = snapshot.take(pieces(0)), snapshot.take(pieces(1))
    assert [set(values) for *_, values in second] == [{4}, {31}, {101}, {8}]
    assert all(np.shares_memory(old[-1], new[-1]) for old, new in zip(first, second, strict=True))


def test_a_removed_run_is_not_said_to_hold_a_checkpoint(solo, corpora, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(MpitrainError, match=r"was removed.*No checkpoint is left"):
        train(solo, corpora.pairs, run, AtStep(3, lambda: shutil.rmtree(run)), layout={"async_save": False})
    assert not run.exists()


def edit_in_place(path):
    with h5py.File(path, "r+", locking=False) as file:
        file["train/tokens"][:] = file["train/tokens"][:][::-1]


@pytest.mark.parametrize("how", ["copied over", "emptied", "edited"])
def test_a_corpus_that_is_overwritten_fails_by_name_and_reaches_no_checkpoint(solo, corpora, tmp_path, how):
    corpus = shutil.copy(corpora.pairs, tmp_path / "corpus.h5")
    os.utime(corpus, (0, 0))
    overwrite = {
        "copied over": lambda: shutil.copy(corpora.text, corpus),
        "emptied": lambda: os.truncate(corpus, 0),
        "edited": lambda: edit_in_place(corpus),
    }
    with pytest.raises(ChangedError, match=r"corpus\.h5 was overwritten.*last good checkpoint is .*00002\.h5"):
        train(solo, corpus, tmp_path / "run", AtStep(3, overwrite[how]))
    assert saved_steps(tmp_path / "run") == [2]


def test_a_corpus_may_be_touched_or_renamed_over(solo, corpora, tmp_path):
    corpus, other = shutil.copy(corpora.pairs, tmp_path / "corpus.h5"), shutil.copy(corpora.text, tmp_path / "other")
    disturbances = AtStep(1, lambda: os.utime(corpus, (0, 0))), AtStep(3, lambda: os.replace(other, corpus))
    disturbed = train(solo, corpus, tmp_path / "run", *disturbances)
    np.testing.assert_array_equal(tiny.curve(disturbed), tiny.curve(train(solo, corpora.pairs, tmp_path / "alone")))
