"""SIGKILL at seeded moments, and real disks that fill: each loses only the steps since the last save."""

import os
import random
import signal
import subprocess
import time

import pytest

from mpitrain.errors import InputError, MpitrainError
from mpitrain.run.files import path_of, saved_steps
from mpitrain.run.records import read_records
from mpitrain.system.processes import is_alive
from mpitrain.weights.checkpoint import Checkpoint
from tests.resilience import runs

KILLS = int(os.environ.get("MPITRAIN_KILLS", 6))
TRAINING = {"save_every": 2, "eval_every": 5, "keep": 2}  # so that much of the time goes to saving


IN_THE_BACKGROUND = "from mpitrain import cli; from mpitrain.training import saving; saving.SMALL_BYTES = 0; cli.main()"


def kill_again_and_again(launch, corpora, folder, ranks, kills):
    """Some starts save in the background, and the others plainly."""
    chance, run = random.Random(ranks), folder / "run"
    arguments = "train", *runs.arguments(corpora, run, steps=10**6, **TRAINING)
    for kill in range(kills):
        in_background = kill % 4 != 1
        program = ("-c", IN_THE_BACKGROUND) if in_background else ("-m", "mpitrain")
        saved = max(saved_steps(run), default=0)
        with launch.start(ranks, *program, *arguments) as job:
            runs.wait_for(lambda kill=kill: len(runs.starts(run)) > kill or job.poll() is not None)
            assert job.poll() is None, job.stderr.read()
            if kill % 3:  # On a loaded machine, every kill would otherwise come before the first save.
                runs.wait_for(lambda saved=saved: max(saved_steps(run), default=0) > saved)
            time.sleep(chance.uniform(0, 0.6))
            children = subprocess.run(["pgrep", "-P", str(job.pid)], capture_output=True).stdout.split()
            victims = [*map(int, children), job.pid] if ranks else [job.pid]
            for victim in chance.choice([victims, [chance.choice(victims)]]):  # all, one rank, or the launcher
                os.kill(victim, signal.SIGKILL)
            assert "waiting" not in job.communicate(timeout=60)[1]
        runs.wait_for(lambda victims=victims: not any(map(is_alive, victims)))  # ranks outlive their launcher briefly
        assert runs.starts(run)[kill]["step"] == saved
        # Beside a save that the kill cut short, training had gone on, but never past the next one.
        assert runs.last_step(run) - max(saved_steps(run), default=0) <= TRAINING["save_every"] * (1 + in_background)
        for step in saved_steps(run):
            Checkpoint(path_of(run, step)).file.verify()
    steps = runs.last_step(run) + 3
    for out in run, folder / "alone":
        launch.mpitrain(ranks, "train", *runs.arguments(corpora, out, steps=steps, **TRAINING))
    assert runs.outcome(run) == runs.outcome(folder / "alone")
    assert not list(run.rglob(".*"))


def test_a_killed_run_resumes_at_once(launch, corpora, tmp_path):
    kill_again_and_again(launch, corpora, tmp_path, 0, 2)


@pytest.mark.slow
@pytest.mark.timeout(120 + 60 * KILLS)
def test_kills_at_random_moments(launch, corpora, tmp_path):
    kill_again_and_again(launch, corpora, tmp_path, 2, KILLS)


@pytest.fixture
def disk(tmp_path):
    """Yields a folder on a small file system, and a function that changes its mount options."""
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder, lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.cluster
def test_a_disk_that_fills_during_a_save_on_two_ranks(launch, corpora, tmp_path, disk):
    folder, remount = disk
    changes, run = {"steps": 12, "save_every": 2, "keep": 0}, folder / "run"
    launch.mpitrain(2, "train", *runs.arguments(corpora, tmp_path / "alone", **changes))
    remount(f"size={path_of(tmp_path / 'alone', 2).stat().st_size * 11 // 4}")
    said = launch.mpitrain(2, "train", *runs.arguments(corpora, run, **changes), status=1).stderr
    assert "WARNING: the disk" in said and "Traceback" not in said
    assert f"cannot write {path_of(run, 6)}" in said and f"last good checkpoint is {path_of(run, 4)}" in said
    assert sorted(os.listdir(run / "checkpoints")) == [path_of(run, step).name for step in (2, 4)]
    remount("size=4m")
    launch.mpitrain(2, "train", *runs.arguments(corpora, run, **changes))
    assert runs.outcome(run) == runs.outcome(tmp_path / "alone")


@pytest.mark.cluster
def test_a_disk_that_fills_at_any_moment(solo, corpora, tmp_path, disk):
    folder, remount = disk
    changes, run = {"steps": 8, "save_every": 2, "keep": 0, "eval_every": 3}, folder / "run"
    alone = runs.train(solo, corpora, tmp_path / "alone", **changes)
    size = path_of(alone, 2).stat().st_size
    for room in [*range(4096, 24576, 4096), *sorted(random.Random(1).sample(range(size // 4, 4 * size), 8))]:
        remount(f"size={room}")
        saved = saved_steps(run)
        with pytest.raises(MpitrainError, match=f"cannot write {run}.*(No space left|full)"):
            runs.train(solo, corpora, run, **changes)
        assert saved_steps(run)[: len(saved)] == saved
        assert len(list(read_records(run / "metrics.jsonl"))) >= max(saved, default=0)
    remount("size=4m")
    assert runs.outcome(runs.train(solo, corpora, run, **changes)) == runs.outcome(alone)


@pytest.mark.cluster
def test_a_read_only_folder_fails_before_step_1(solo, corpora, disk):
    folder, remount = disk
    run = runs.train(solo, corpora, folder / "run")
    remount("ro")
    runs.train(solo, corpora, run)  # finished, so there is nothing to write
    for out in run, folder / "new":
        with pytest.raises(InputError, match=r"(?i)read-only"):
            runs.train(solo, corpora, out, steps=9)
