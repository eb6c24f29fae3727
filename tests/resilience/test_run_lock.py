"""Two live jobs cannot write one folder, and a dead job does not block the next."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError
from mpitrain.run.files import saved_steps
from mpitrain.slurm import queries
from mpitrain.storage import lock as run_lock
from mpitrain.storage.lock import RunLock
from mpitrain.training import loop
from mpitrain.training.step import Stepper
from tests.launch import ROOT
from tests.resilience import runs
from tests.resilience.test_stopping import interrupt


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name, seconds in {"DYING_SECONDS": 0.05, "TOUCH_SECONDS": 0.02, "SILENT_SECONDS": 0.3}.items():
        monkeypatch.setattr(run_lock, name, seconds)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@contextlib.contextmanager
def holding(run):
    held = RunLock(run, Console(True))
    try:
        held.take()
        yield held
    finally:
        held.release()


def leave_claim(run, **changes):
    (path := run / ".claim-left.json").write_text(json.dumps(run_lock.identity(run) | changes))
    return path


def test_a_second_job_is_refused_but_may_train_in_a_copy(solo, corpora, tmp_path):
    run = runs.train(solo, corpora, tmp_path / "run", steps=1)
    with holding(run) as held:
        before = runs.contents(run)
        with pytest.raises(InputError, match=f"in use: process {os.getpid()}"):
            runs.train(solo, corpora, run, steps=2)
        assert runs.contents(run) | {held.path: None} == before | {held.path: None}
        copy = runs.train(solo, corpora, shutil.copytree(run, tmp_path / "copy"), steps=2)
    assert sorted(os.listdir(copy)) == ["checkpoints", "config.toml", "end.json", "metrics.jsonl", "starts.jsonl"]


def test_of_many_that_come_at_once_exactly_one_wins(tmp_path, monkeypatch):
    claims, gate, write = (
        [RunLock(tmp_path, Console(False)) for _ in range(4)],
        threading.Barrier(4),
        run_lock.write_whole,
    )
    waited = set()

    def write_together(path, data):
        if path not in waited:
            waited.add(path)
            gate.wait()
            write(path, data)
            gate.wait()
        else:
            write(path, data)

    def wins(one):
        with contextlib.suppress(InputError):
            return one.take() or True
        return False

    monkeypatch.setattr(run_lock, "write_whole", write_together)
    monkeypatch.setattr(run_lock, "DYING_SECONDS", 0.5)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(wins, claims)) == 1
    for one in claims:
        one.release()


@pytest.mark.parametrize("fate", ["gone", "zombie", "id reused", "long silent"])
def test_a_dead_owner_is_not_waited_for(tmp_path, capsys, fate):
    with subprocess.Popen(["sleep", "60"]) as child:
        owner = {"process": child.pid, "birth": run_lock.start_time(child.pid)}
        child.kill()
        if fate == "gone":
            child.wait()
        runs.wait_for(lambda: run_lock.start_time(child.pid) is None)
        left = leave_claim(tmp_path, **{"id reused": {"birth": 1}, "long silent": {"kernel": "x"}}.get(fate, owner))
        if fate == "long silent":
            os.utime(left, (0, time.time() - 700))
        with holding(tmp_path):
            assert not left.exists() and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("job", "restarts", "state", "at_once"),
    [("5", 0, "RUNNING", True), ("4", 0, "TIMEOUT", True), ("4", 0, "", True)]
    + [("4", 0, state, False) for state in ("RUNNING", "COMPLETING", None)]
    + [("5", 1, "RUNNING", False)],
)
def test_slurm_vouches_for_a_death_on_another_node(tmp_path, monkeypatch, capsys, job, restarts, state, at_once):
    for name, value in {"JOB_ID": "5", "RESTART_COUNT": "1", "CLUSTER_NAME": "c"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(queries, "ask", lambda job, field: state)
    leave_claim(tmp_path, kernel="another", job=job, restarts=restarts)
    with holding(tmp_path):
        assert ("waiting" not in capsys.readouterr().err) == at_once


def test_a_live_job_on_another_host_is_known_by_its_touches(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "SILENT_SECONDS", 30)
    with holding(tmp_path):
        monkeypatch.setattr(run_lock, "pid_namespace", lambda: "another")
        with pytest.raises(InputError, match="in use"):
            RunLock(tmp_path, Console(False)).take()


@pytest.mark.parametrize("content", [b"", b"[1]", (ROOT / "tests/formats/claim-v1.json").read_bytes()], ids=len)
def test_an_unreadable_or_foreign_claim_passes(tmp_path, content):
    (left := tmp_path / ".claim-left.json").write_bytes(content)
    with holding(tmp_path):
        assert not left.exists()


def test_a_job_that_was_taken_for_dead_writes_no_more(solo, corpora, tmp_path, monkeypatch):
    interrupt(monkeypatch, Stepper, "step", 2, lambda: next(tmp_path.glob(".claim-*")).unlink())
    with pytest.raises(MpitrainError, match="took it over"):
        runs.train(solo, corpora, tmp_path, save_every=1)
    assert saved_steps(tmp_path) == [runs.last_step(tmp_path)] == [1]


def test_work_done_while_a_job_was_starting_is_not_overwritten(solo, corpora, tmp_path, monkeypatch):
    interrupt(monkeypatch, loop, "choose_kernels", 1, lambda: runs.train(solo, corpora, tmp_path, steps=2))
    with pytest.raises(InputError, match="while this one was starting"):
        runs.train(solo, corpora, tmp_path)
    assert saved_steps(tmp_path) == [runs.last_step(tmp_path)] == [2]


def test_a_live_holder_is_seen_without_waiting(tmp_path):
    leave_claim(tmp_path, birth=1)
    assert run_lock.live_holder(tmp_path) is None
    with holding(tmp_path):
        assert run_lock.live_holder(tmp_path)["process"] == os.getpid()
    far = leave_claim(tmp_path, kernel="another", job="7")
    assert run_lock.live_holder(tmp_path)["job"] == "7"
    os.utime(far, (0, time.time() - 60))
    assert run_lock.live_holder(tmp_path) is None
