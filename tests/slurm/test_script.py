"""The job script, with stand-ins for the launcher, the ranks and Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mpitrain.cli import parse
from mpitrain.slurm import allocation
from mpitrain.slurm.jobs import Jobs, KnownJob
from tests.resilience.runs import wait_for
from tests.slurm.conftest import read

NOTE = '"$MPITRAIN_REQUEUE_NOTE"'
TASK = {"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "3"}
LISTEN = f"echo step 1 > {NOTE}.position; touch ready; until [[ -s {NOTE}.warnings ]]; do sleep 0.02; done"


@pytest.fixture
def start(submit):
    def start(*command, options=(), **variables):
        submit(*options, "--", *command)
        environment = os.environ | {"SLURM_JOB_ID": "41"} | variables
        # A script of the user's own may be strict.
        return subprocess.Popen(
            ["bash", "-euo", "pipefail", "given"], env=environment, stderr=subprocess.PIPE, text=True
        )

    return start


def end_of(job):
    said = job.communicate(timeout=30)[1]
    assert not [name for name in os.listdir() if name.startswith(".mpitrain")]
    return job.returncode, os.path.exists("requeued"), said


@pytest.mark.parametrize("options", [(), ("--array", "3")])
def test_words_stay_words(start, options):
    words = ["", "a b", "$(touch x) `touch x`; *", "'\"\\", "one\r\n#SBATCH -N9", "ü\u2028", os.fsdecode(b"\xff"), "~"]
    words += ["{task}", "$a'{task}\n{task}"]
    code = "import json, sys; open('words', 'w').write(json.dumps(sys.argv[1:]))"
    assert end_of(start(sys.executable, "-c", code, *words, options=options, SLURM_ARRAY_TASK_ID="3"))[0] == 0
    assert json.loads(read("words")) == [word.replace("{task}", "3") if options else word for word in words]
    assert "\r" not in read("given")


@pytest.mark.parametrize(
    ("number", "progress", "status", "requeued"),
    [
        (signal.SIGUSR1, True, 75, True),
        (signal.SIGUSR2, True, 75, True),
        (signal.SIGTERM, True, 75, False),
        (signal.SIGUSR1, False, 75, False),
        (signal.SIGUSR1, False, 1, False),
        (signal.SIGUSR1, True, 0, False),
    ],
)
def test_a_warning_needs_no_launcher_that_passes_signals_on(start, program, number, progress, status, requeued):
    program("mpirun", '"${@:3}"; exit')  # Like Intel's, it would die of a signal.
    note = f"echo requeue > {NOTE}" if progress else ":"
    rank = f"{LISTEN}; cp {NOTE}.warnings heard; {note}; : > {NOTE}.position; exit {status}"
    job = start("bash", "-c", rank, **TASK)
    wait_for(lambda: os.path.exists("ready"))
    job.send_signal(number)
    assert end_of(job)[:2] == (status, requeued)
    assert read("heard") == f"{number.name}\n"
    assert not requeued or read("requeued") == "requeue 41_3\n"


@pytest.mark.parametrize(("is_binary", "status"), [(True, 7), (False, 0)])
def test_ranks_that_read_no_notes_get_the_signal_if_the_launcher_survives_it(start, tmp_path, is_binary, status):
    rank = "trap 'exit 7' USR1; touch ready; for i in {1..20}; do sleep 0.02; done"
    if is_binary:  # `env -u NAME mpirun --bind-to none COMMAND` then runs the command.
        (tmp_path / "bin/env").write_text('#!/bin/bash\nexec "${@:8}"\n')
        (tmp_path / "bin/env").chmod(0o755)
        shutil.copy(shutil.which("true"), tmp_path / "bin/mpirun")
    job = start("bash", "-c", rank.replace("20", "2000") if is_binary else rank)
    wait_for(lambda: os.path.exists("ready"))
    job.send_signal(signal.SIGTERM)
    assert end_of(job)[:2] == (status, False)


def dying(*fates):
    """A rank whose starts go, one after another, as `fates` say: the step that it reaches, and its exit status."""
    cases = "".join(
        f"{count}) printf '{f'step {step}' if step is not None else ''}' > {NOTE}.position; exit {status};; "
        for count, (step, status) in enumerate(fates, 1)
    )
    facts = "${SLURM_NODELIST:-}/${SLURM_NTASKS:-}/${SLURM_TASKS_PER_NODE:-}/${MPITRAIN_LOST_NODES:-}"
    return "bash", "-c", f'echo "{facts}" >> starts; case $(wc -l < starts) in {cases} esac'


@pytest.mark.parametrize(
    ("fates", "status", "requeued", "words"),
    [
        ([(5, 137), (9, 137), (None, 0)], 0, False, "died after step 9. Starting again"),
        ([(5, 137), (5, 139)], 139, False, "died twice after step 5"),
        ([(9, 1), (5, 1), (7, 1), (6, 1)], 1, False, "4 times without getting further"),
        ([(None, 1)], 1, False, ""),
        ([(5, 137), (None, 75)], 75, True, "Requeueing"),
    ],
)
def test_ranks_that_die_start_again_unless_the_fault_repeats(start, fates, status, requeued, words):
    *ending, said = end_of(start(*dying(*fates)))
    assert ending == [status, requeued] and words in said
    assert len(read("starts").splitlines()) == len(fates)


def test_a_traceback_ends_the_job_at_once(start):
    job = start("bash", "-c", f"echo step 3 > {NOTE}.position; echo final > {NOTE}.final; echo >> starts; exit 1")
    assert end_of(job)[:2] == (1, False) and read("starts") == "\n"


@pytest.mark.parametrize(
    ("dead", "fates", "requeued"),
    [
        ("n7|n33", [(5, 1), (None, 0)], False),
        ("n7|n33", [(5, 1), (None, 2)], True),  # No layout fits what is left.
        ("n7|n33", [(None, 1)], True),  # The command cannot continue.
        ("n[0-9]+", [(5, 1), (None, 0)], False),  # It is srun that fails, and not the nodes.
    ],
)
def test_lost_nodes_are_found_and_left_out(start, program, dead, fates, requeued):
    program("scontrol", 'if [[ $1 == show ]]; then printf "n%s\\n" {1..40}; else echo "$@" > requeued; fi')
    program("srun", f'! [[ "$*" =~ [=,]({dead})[,\\ ] ]]')
    nodes = {"SLURM_JOB_NODELIST": "n[1-40]", "SLURM_JOB_NUM_NODES": "40", "SLURM_TASKS_PER_NODE": "4(x40)"}
    assert end_of(start(*dying(*fates), SLURM_JOB_CPUS_PER_NODE="8(x40)", **nodes))[1] == requeued
    left = ",".join(f"n{number}" for number in range(1, 41) if number not in (7, 33))
    second = f"{left}/152/4(x38)/ n33 n7" if "|" in dead else "//4(x40)/"
    assert read("starts").splitlines() == ["//4(x40)/", second][: len(fates)]


CAUSES = r'from mpitrain.slurm.notes import record_cause; record_cause("no é\nmore"); record_cause("later")'
RECORD = f"{sys.executable} -c '{CAUSES}'"


@pytest.mark.parametrize(
    ("rank", "cause"),
    [
        (f"{RECORD}; exit 2", "no é"),
        ("exit 1", ""),
        (f"{RECORD}; echo step 5 > {NOTE}.position; exit 1", "the ranks died twice after step 5"),
        (f"{RECORD}; echo requeue > {NOTE}; exit 75", None),
        ("exit 0", None),
    ],
)
def test_a_job_that_trains_leaves_the_cause_of_its_failure(start, program, rank, cause):
    program("mpirun", rank)
    job = start("train", "--data", "c.h5", "--out", "r{task}", options=["--array=3"], **TASK)
    job.communicate(timeout=30)
    ((known,),) = Jobs(Path()).by_run.values()
    assert (known.cause() and known.cause().partition(",")[0]) == cause


@pytest.mark.parametrize(
    ("states", "meaning"),
    [
        ("PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT", (True, False, None, True)),
        ("RUNNING CONFIGURING RESIZING SIGNALING", (False, True, None, False)),
        ("COMPLETING STAGE_OUT", (False, False, None, False)),
        ("COMPLETED CANCELLED TIMEOUT", (False, False, None, True)),
        ("SUSPENDED STOPPED", (False, False, "suspended", False)),
        ("REVOKED", (False, False, "REVOKED", False)),
        ("YET_TO_BE_INVENTED", (False, False, "YET_TO_BE_INVENTED", False)),
    ],
)
def test_each_state_of_a_job_has_its_meaning(program, states, meaning):
    for state in states.split():
        program("squeue", f"echo 41 {state}")
        job = KnownJob("41", state)
        assert (job.is_waiting, job.is_running, job.other_state, allocation.has_ended("41")) == meaning


def test_each_task_of_a_grid_trains_one_combination_in_its_own_folder(start, program):
    program("mpirun", 'eval "set -- ${@: -1}"; printf "%s\\n" "${@:5}" > words')
    grid = "--grid", "data.weights=[1, 2],[2,1]", "--grid", "train.init=a/b, $(c) 'd,e',f"
    job = start("train", "--out", "runs", "--data", "a.h5", "b.h5", options=grid, **TASK | {"SLURM_ARRAY_TASK_ID": "4"})
    assert end_of(job)[0] == 0 and "--array=0-5" in read("arguments").split()
    args = parse(read("words").splitlines())
    assert (args.data, args.set) == (["a.h5", "b.h5"], ["data.weights=[2,1]", "train.init=$(c) 'd,e'"])
    assert args.out == "runs/weights=2_1,init=c_d_e"
    runs = {known.id: run for run, (known,) in Jobs(Path()).by_run.items()}
    assert len(runs) == 6 and runs["41_4"] == Path(args.out).absolute()
