"""`status` without Slurm, and with a stand-in for squeue. tests/slurm/test_cluster.py has the real one."""

import json
import os
import shutil
from pathlib import Path

import pytest

import mpitrain
from mpitrain.cli import parse
from mpitrain.errors import InputError, MpitrainError, StoppedEarly
from mpitrain.slurm.notes import cause_name
from mpitrain.status.runs import statuses
from mpitrain.status.table import duration, table
from tests.resilience import runs
from tests.slurm.conftest import program, submit  # noqa: F401


@pytest.fixture(autouse=True)
def queue(program):  # noqa: F811
    """Slurm does not answer until this is called, with each job's id, plain number and state."""

    def set_jobs(*jobs):
        Path("jobs").write_text(
            "".join(f"{job} {n} {job.split('_')[0]} {state} {Path.cwd()}\n" for job, n, state in jobs)
        )
        Path("reasons").write_text("".join(f"{job} Dependency\n" for job, _, _ in jobs))
        program("squeue", f'cd "{os.path.relpath(".")}"; [[ $* == *%r ]] && cat reasons || cat jobs')

    program("squeue", "exit 1")
    program("sacct", "exit 1")
    return set_jobs


def only(*places):
    (status,) = statuses([Path(place) for place in places])
    return status


def test_a_run_through_its_life(solo, corpora, capfd):
    seen = []

    class Watch:
        def on_step(self, run, metrics):
            seen.append(only("run").state)

    with pytest.raises(StoppedEarly):
        runs.train(solo, corpora, "run", time_limit="0")
    assert (only().state, only().step, only().steps, only().loss) == ("stopped", 0, 3, None)
    assert "the time limit" in only().cause

    mpitrain.train(comm=solo, out="run", callbacks=[Watch()])
    assert seen == ["running"] * 3
    args = parse(["status", "--json"])
    args.run(args)
    (row,) = json.loads(capfd.readouterr().out)
    assert row | {"tokens_per_second": 1} == {
        **{"run": "run", "state": "finished", "step": 3, "steps": 3, "job": None, "cause": ""},
        **{"loss": runs.history(Path("run"))[-1]["loss"], "tokens_per_second": 1, "seconds_left": None},
        **{"valid_loss": None, "valid_bleu": None, "valid_accuracy": None, "valid_reward": None},
    }

    with pytest.raises(MpitrainError):
        runs.train(solo, corpora, "run", steps=50, lr=1e30)
    assert only().state == "failed" and "not finite" in only().cause


def write_run(name, step, saved, **start):
    (checkpoints := Path(name, "checkpoints")).mkdir(parents=True)
    (checkpoints / f"step-{saved:08}.h5").touch()
    Path(name, "config.toml").write_text("[train]\nsteps = 10\n")
    Path(name, "starts.jsonl").write_text(json.dumps({"step": 0, "time": "2099-01-01T00:00:00+00:00"} | start))
    lines = (json.dumps({"step": one + 1, "loss": 2.0, "tokens": 600, "seconds": 30}) for one in range(step))
    Path(name, "metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 99, "lo')


def test_runs_that_recorded_no_ending():
    write_run("runs/r10", step=10, saved=10)
    write_run("runs/r2", step=4, saved=4)
    write_run("runs/r3\x1b[2J", step=6, saved=4, steps=10)
    assert table(statuses([])).splitlines() == [
        "RUN             STATE      STEP   LOSS  VALID  BLEU  TOKENS/S     LEFT  JOB  NOTE",
        "runs/r2         stopped    4/10  2.000      -     -        20  0:03:00  -",
        "runs/r3\\x1b[2J  failed     6/10  2.000      -     -        20  0:02:00  -    "
        "it was killed, or a rank crashed; the last checkpoint is of step 4",
        "runs/r10        finished  10/10  2.000      -     -        20        -  -",
    ]
    assert len(statuses([Path("runs"), Path("runs/r2")])) == 3
    assert duration(90061) == "1-01:01:01"
    with pytest.raises(InputError, match="is not a run"):
        only("elsewhere")


def test_a_released_run_that_ran_out_of_patience_has_finished(solo, corpora):
    run = runs.train(solo, corpora, "run", steps=9, lr=0, eval_every=1, patience=1)
    (run / "end.json").unlink()
    (run / "starts.jsonl").write_text('{"step": 0}')
    assert (only().state, only().step, only().steps) == ("finished", 2, 9)


def test_an_array_before_it_has_any_folder(submit, queue):  # noqa: F811
    submit("--array", "0-4", "--", "train", "--data", "c.h5", "--out", "runs/{task}")
    Path(cause_name("41_0")).write_text("there is no c.h5\n")
    queue(("41_1", 43, "RUNNING"), ("41_2", 41, "PENDING"), ("41_3", 44, "CANCELLED"), ("41_4", 45, "OUT_OF_MEMORY"))
    assert [(status.run, status.state, status.job, status.cause) for status in statuses([])] == [
        ("runs/0", "failed", "41_0", "there is no c.h5"),
        ("runs/1", "running", "41_1", "starting"),
        ("runs/2", "queued", "41_2", "Dependency"),
        ("runs/3", "stopped", "41_3", "job 41_3 was cancelled"),
        ("runs/4", "failed", "41_4", "job 41_4 ran out of memory"),
    ]
    assert only("runs/2").state == "queued"


def test_a_job_records_the_cause_of_a_crash(submit, queue):  # noqa: F811
    submit("--", "train", "--data", "c.h5", "--out", "run")
    write_run("run", step=6, saved=4, steps=10, job="41")
    queue(("41", 41, "PENDING"))
    assert (only().state, only().job) == ("queued", "41")
    queue()
    Path(cause_name("41")).write_text("the ranks died twice after step 6.\n")
    assert only().cause == "the ranks died twice after step 6; the last checkpoint is of step 4"
    shutil.rmtree("run")
    Path(cause_name("41")).unlink()
    assert statuses([]) == []


def test_status_and_report_start_no_mpi_and_load_no_trainer(launch):
    write_run("run", step=1, saved=1)
    code = "UNWANTED = {'mpi4py.MPI', 'mpitrain.training', 'mpitrain.model'}; import mpitrain.report.page; "
    code += "import sys; from mpitrain.cli import main; main(['status']); assert not UNWANTED & set(sys.modules)"
    assert "stopped" in launch.python(0, "-c", code).stdout
