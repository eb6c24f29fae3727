"""Signals and time limits give one checkpoint at an agreed step, and change nothing else."""

import os
import signal
import threading
import time

import pytest

from mpitrain.comm import CommError, runtime
from mpitrain.errors import MpitrainError, StoppedEarly
from mpitrain.parallel.engine import Engine
from mpitrain.run.files import saved_steps
from mpitrain.slurm import notes
from mpitrain.slurm.durations import slurm_seconds
from mpitrain.stopping import monitor
from mpitrain.stopping.signals import STOPS, Signals
from mpitrain.training import loop
from mpitrain.training.step import Stepper
from mpitrain.weights import checkpoint
from tests.resilience import runs

TRAINING = {"steps": 6, "eval_every": 4, "save_every": 0, "keep": 0}


def interrupt(monkeypatch, owner, name, call, action):
    """Does `action` as `owner.name` is called for the `call`th time."""
    original, calls = getattr(owner, name), []

    def replacement(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, replacement)
    return calls


def sending(*numbers):
    return lambda: [os.kill(os.getpid(), number) for number in numbers]


@pytest.fixture(scope="module")
def left_alone(solo, corpora, tmp_path_factory):
    return runs.outcome(runs.train(solo, corpora, tmp_path_factory.mktemp("alone"), **TRAINING))


@pytest.mark.parametrize("number", STOPS, ids=lambda number: number.name)
def test_a_signal_to_one_rank_stops_all_at_one_step(comm, corpora, common_path, monkeypatch, number):
    before = [signal.getsignal(one) for one in STOPS], signal.pthread_sigmask(signal.SIG_BLOCK, [])
    if comm.rank == comm.size - 1:
        interrupt(monkeypatch, Stepper, "step", 2, sending(number))
    with pytest.raises(StoppedEarly, match=f"{number.name} after step 2,"):
        runs.train(comm, corpora, common_path / "run", **TRAINING)
    assert saved_steps(common_path / "run") == [2]
    assert ([signal.getsignal(one) for one in STOPS], signal.pthread_sigmask(signal.SIG_BLOCK, [])) == before


@pytest.mark.parametrize(
    ("owner", "name", "call", "step"),
    [
        (loop, "choose_kernels", 1, 0),
        (Stepper, "step", 3, 3),
        (Stepper, "step", 4, 4),  # a validation is due
        (Engine, "mean_loss", 1, 4),
        (checkpoint, "save", 1, 4),  # the best so far
        (Stepper, "step", 6, 6),  # only the last validation is left
    ],
)
def test_a_stop_at_any_point_changes_nothing(solo, corpora, tmp_path, monkeypatch, left_alone, owner, name, call, step):
    interrupt(monkeypatch, owner, name, call, sending(signal.SIGUSR1, signal.SIGUSR2))
    saves = interrupt(monkeypatch, checkpoint, "save", 1 + (step == 6), sending(signal.SIGUSR1))
    with pytest.raises(StoppedEarly, match=f"after step {step},"):
        runs.train(solo, corpora, tmp_path, **TRAINING)
    assert saved_steps(tmp_path) == ([4, 6] if step == 6 else [step])
    assert len(saves) == len(saved_steps(tmp_path))
    assert runs.outcome(runs.train(solo, corpora, tmp_path, **TRAINING)) == left_alone


def test_a_signal_during_the_last_save_does_not_unfinish_the_run(solo, corpora, tmp_path, monkeypatch, left_alone):
    interrupt(monkeypatch, checkpoint, "save", 2, sending(signal.SIGTERM))
    assert runs.outcome(runs.train(solo, corpora, tmp_path, **TRAINING)) == left_alone


@pytest.mark.parametrize(
    ("first", "during_save", "call", "requeue"),
    [
        (signal.SIGUSR1, signal.SIGUSR2, 2, True),
        (signal.SIGUSR1, signal.SIGTERM, 2, False),
        (signal.SIGTERM, signal.SIGUSR1, 2, False),
        (signal.SIGINT, signal.SIGUSR1, 2, False),
        (signal.SIGUSR1, signal.SIGUSR1, 0, False),
    ],
)
def test_requeue_needs_progress_and_no_cancel(solo, corpora, tmp_path, monkeypatch, first, during_save, call, requeue):
    (note := tmp_path / "note").touch()
    monkeypatch.setenv(notes.VARIABLE, str(note))
    interrupt(monkeypatch, *((Stepper, "step", call) if call else (loop, "choose_kernels", 1)), sending(first))
    interrupt(monkeypatch, checkpoint, "save", 1, sending(during_save))
    with pytest.raises(StoppedEarly):
        runs.train(solo, corpora, tmp_path / "run", **TRAINING)
    assert bool(note.read_text()) == requeue


@pytest.fixture
def note(comm, common_path, monkeypatch):
    """The job script's files."""
    monkeypatch.setenv(notes.VARIABLE, str(common_path / "note"))
    monkeypatch.setattr(notes, "POLL_SECONDS", 0.01)
    for name in "note", "note.warnings", "note.position", "note.final":
        (common_path / name).touch()
    comm.barrier()
    return common_path / "note"


@pytest.mark.parametrize(("warning", "requeue"), [("SIGUSR1", "requeue\n"), ("SIGTERM", "")])
def test_a_warning_in_the_scripts_file_stops_all_ranks(comm, note, warning, requeue):
    with monitor.StopMonitor(comm, Signals()) as watching:
        watching.check(7, "line")
        runs.wait_for(lambda: note.with_suffix(".position").read_text().strip() == "line 7")
        comm.on_root(lambda: note.with_suffix(".warnings").write_text(f"{warning}\n"))
        with pytest.raises(monitor.Stop):
            while True:
                watching.check()
        watching.ask_for_requeue()
    assert (watching.reason, note.read_text()) == (warning, requeue)
    assert bool(note.with_suffix(".final").read_text()) != bool(requeue)


@pytest.mark.parametrize(("error", "again"), [(MpitrainError, False), (CommError, True), (RuntimeError, True)])
def test_the_script_is_told_whether_a_failure_has_a_known_cause(comm, note, error, again):
    position = note.with_suffix(".position")
    with pytest.raises(error), monitor.StopMonitor(comm, Signals()):
        comm.on_root(lambda: runs.wait_for(position.read_text))
        raise error
    assert bool(comm.on_root(position.read_text)) == again
    assert bool(note.with_suffix(".final").read_text()) == (error is RuntimeError)


def test_a_check_is_one_small_all_reduce_and_touches_no_file(comm, note, monkeypatch):
    def file_calls():
        with open("/proc/thread-self/io") as counters:
            return sum(int(line.split()[1]) for line in counters if line.startswith("sysc"))

    class Counting:
        """Has no other collective."""

        def all_reduce(self, flags, op):
            sizes.append(flags.nbytes)

    sizes = []
    with monitor.StopMonitor(comm, Signals()) as watching:
        watching.comm = Counting()
        before = file_calls()
        for step in range(100):
            watching.check(step)
        assert file_calls() - before < 10  # Reading the counters takes a few.
    assert sizes == [32] * 100


class Clock:
    """Stands still but for steps, which take a minute, and saves, which take two."""

    def __init__(self, monkeypatch):
        self.now = time.monotonic() + 5
        monkeypatch.setattr(monitor, "time", self)
        self.charge(monkeypatch, Stepper, "step", 60)
        self.charge(monkeypatch, checkpoint, "save", 120)

    def charge(self, monkeypatch, owner, name, seconds):
        original = getattr(owner, name)

        def slow(*arguments, **keywords):
            self.now += seconds
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, slow)

    def monotonic(self):
        return self.now


@pytest.mark.parametrize("reason", ["the time limit", "the end of the job"])
def test_the_checkpoint_is_whole_before_time_is_up(solo, corpora, tmp_path, monkeypatch, reason):
    began, clock = time.monotonic(), Clock(monkeypatch)
    limit = "00:20:00" if reason == "the time limit" else "1-00:00:00"
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + (86400 if reason == "the time limit" else 1200)))
    with pytest.raises(StoppedEarly, match=reason):
        runs.train(solo, corpora, tmp_path, steps=100, save_every=5, time_limit=limit)
    assert 900 < clock.now - began < 1200
    assert saved_steps(tmp_path)[-1] == runs.last_step(tmp_path)


def test_checkpoints_by_minutes(solo, corpora, tmp_path, monkeypatch):
    Clock(monkeypatch)
    runs.train(solo, corpora, tmp_path, steps=8, save_every=0, save_minutes=2.5)
    assert saved_steps(tmp_path) == [3, 6, 8]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5", 300), ("5:07", 307), ("1:00:01", 3601), ("2-3", 183600), ("1-0:02", 86520), ("UNLIMITED", None), ("", None)],
)
def test_slurm_durations(text, seconds):
    assert slurm_seconds(text) == seconds


def test_the_timeout_reaches_the_watchdog_unless_it_is_the_default(solo, corpora, tmp_path, monkeypatch):
    watchdog = runtime.start().watchdog
    monkeypatch.setattr(watchdog, "timeout", 281)
    runs.train(solo, corpora, tmp_path / "default", steps=1)
    assert watchdog.timeout == 281
    runs.train(solo, corpora, tmp_path / "given", steps=1, timeout=282)
    assert watchdog.timeout == 282


def test_training_off_the_main_thread(solo, corpora, tmp_path):
    thread = threading.Thread(target=runs.train, args=(solo, corpora, tmp_path))
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == [3]


def test_the_command_survives_signals_from_its_start_to_its_end(launch, corpora, tmp_path):
    with launch.start(0, "-m", "mpitrain", "train", *runs.arguments(corpora, tmp_path, steps=10**6)) as job:
        runs.wait_for(lambda: runs.has_signal(job.pid, "SigBlk", signal.SIGUSR1), pause=0.001)
        with open(f"/proc/{job.pid}/maps") as libraries:
            assert "libmpi" not in libraries.read()
        while job.poll() is None:
            job.send_signal(signal.SIGUSR1)
            job.send_signal(signal.SIGTERM)
            time.sleep(0.01)
        assert job.returncode == 75, job.stderr.read()
    assert saved_steps(tmp_path) == [0]


def test_the_launcher_passes_a_warning_on_and_reports_75(launch, corpora, tmp_path):
    arguments = runs.arguments(corpora, tmp_path, steps=10**6, save_every=0)
    with launch.start(2, "-m", "mpitrain", "train", *arguments) as job:
        runs.wait_for(lambda: runs.last_step(tmp_path) or job.poll())
        job.send_signal(signal.SIGUSR1)
        _, said = job.communicate(timeout=60)
    assert (job.returncode, said.count("stopped by SIGUSR1"), "Traceback" in said) == (75, 1, False), said
    assert saved_steps(tmp_path) == [runs.last_step(tmp_path)]
