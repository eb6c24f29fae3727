"""`submit`, its script and the recipes, with stand-ins for Slurm's programs. test_cluster.py has the real ones."""

import json
import os
import signal
import subprocess
import sys

import pytest

import mpitrain
from mpitrain.cli import parse
from mpitrain.config import read_recipe
from mpitrain.errors import InputError
from mpitrain.slurm import allocation
from mpitrain.weights.checkpoint import open_checkpoint
from tests.launch import ROOT
from tests.resilience.runs import wait_for

TRAIN = ("train", "--data", "c.h5", "--out", "run")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a stand-in on PATH, and works in a folder with an awkward name."""
    (tools := tmp_path / "bin").mkdir()
    (folder := tmp_path / "a 'b' $(c) %j").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "base_prefix", sys.prefix)  # or an environment's own mpirun would come first

    def write(name, body):
        (tools / name).write_text(f"#!/bin/bash\n{body}\n")
        (tools / name).chmod(0o755)

    write("sbatch", "cat > given; echo 'A site greets you'; echo '41;cluster'")
    write("scontrol", 'echo "$@" > requeued')
    write("mpirun", 'exec "${@:3}"')
    return write


@pytest.fixture
def submit(program, capfd):
    def run(*words):
        args = parse(["submit", *words])
        args.run(args)
        return capfd.readouterr()

    return run


def read(name):
    with open(name) as file:
        return file.read()


def test_it_submits_what_dry_run_shows(submit):
    options = "--nodes 2 --gpus-per-node 4 --time 10:00 --partition p --account a --after 7,8 --sbatch mem=9G --"
    shown = submit("--dry-run", *options.split(), *TRAIN).out
    assert not os.listdir()
    assert submit("--dry-run", *options.split(), "mpitrain", *TRAIN).out == shown
    wanted = "nodes=2 ntasks-per-node=4 gpus-per-node=4 time=10:00 partition=p account=a dependency=afterok:7:8 mem=9G"
    for option in [*wanted.split(), "signal=B:USR1@60", "open-mode=append", "requeue"]:
        assert f"\n#SBATCH --{option}\n" in shown
    out, err = submit(*options.split(), *TRAIN)
    assert out == "41\n" and os.path.abspath("mpitrain-41.log") in err
    assert read("given") == read("mpitrain-41.sbatch") == shown


def test_only_training_is_warned_and_the_log_can_move(submit):
    assert os.path.abspath("mpitrain-doctor.41") in submit("--sbatch=-o %x.%j", "--", "doctor").err
    assert "--signal" not in read("given")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give the command"),
        (("--nodes", "0", "--", *TRAIN), "--nodes"),
        (("--time", "2h", "--", *TRAIN), "--time"),
        (("--after", "", "--", *TRAIN), "job id"),
        (("--account", "a\nreboot", "--", *TRAIN), "line break"),
        (("--sbatch", "", "--", *TRAIN), "not an sbatch option"),
        (("--sbatch=--output=missing/log", "--", *TRAIN), "log"),
        (("--", *TRAIN, "--step", "3"), "--step"),
        (("--", *TRAIN, "--set", "train.lrr=1"), "train.lr"),
    ],
)
def test_slips_are_found_before_the_queue(submit, words, message):
    with pytest.raises(InputError, match=message):
        submit(*words)
    assert not os.listdir()


def test_slurms_refusal_or_absence_is_one_message(submit, program, monkeypatch):
    program("sbatch", "echo 'invalid partition' >&2; exit 1")
    with pytest.raises(InputError, match="invalid partition"):
        submit("--", *TRAIN)
    monkeypatch.setenv("PATH", "/missing")
    with pytest.raises(InputError, match="--dry-run"):
        submit("--", *TRAIN)


def start_script(submit, *command, **variables):
    submit("--", *command)
    return subprocess.Popen(["bash", "given"], env=os.environ | {"SLURM_JOB_ID": "41"} | variables)


def test_words_stay_words(submit):
    words = ["", "a b", "$(touch x) `touch x`; *", "'\"\\", "one\r\n#SBATCH -N9", "ü\u2028", os.fsdecode(b"\xff"), "~"]
    code = "import json, sys; open('words', 'w').write(json.dumps(sys.argv[1:]))"
    assert start_script(submit, sys.executable, "-c", code, *words).wait() == 0
    assert json.loads(read("words")) == words and "\r" not in read("given")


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
def test_when_the_script_requeues(submit, number, progress, status, requeued):
    note = 'echo requeue > "$MPITRAIN_REQUEUE_NOTE"' if progress else ":"
    rank = f"trap 'sleep 0.1; {note}; exit {status}' USR1; sleep 0.1; touch ready; while :; do sleep 0.02; done"
    job = start_script(submit, "bash", "-c", rank, SLURM_ARRAY_JOB_ID="41", SLURM_ARRAY_TASK_ID="3")
    wait_for(lambda: os.path.exists("ready"))
    job.send_signal(number)
    assert job.wait(30) == status
    assert (os.path.exists("requeued") and read("requeued")) == (requeued and "requeue 41_3\n")


@pytest.mark.parametrize(
    ("answer", "left"), [("echo '40 5:00'; echo '41 1-00:00:07'", 86407), ("echo 41 UNLIMITED", None), ("false", None)]
)
def test_an_older_slurm_is_asked_for_the_time_left(program, monkeypatch, answer, left):
    program("squeue", answer)
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    assert allocation.seconds_left() == left


def test_submit_and_help_start_no_mpi(launch):
    code = f"""
import contextlib, sys
from mpitrain.cli import main
for words in ["submit", "--dry-run", "--", *{TRAIN}], ["submit", "--nodes=x"], ["submit", "--help"], ["train", "-h"]:
    with contextlib.suppress(SystemExit):
        main(words)
assert "mpi4py.MPI" not in sys.modules
"""
    assert "#SBATCH" in launch.python(0, "-c", code).stdout


@pytest.mark.parametrize("script", sorted(ROOT.glob("jobs/*.sbatch")), ids=lambda path: path.stem)
def test_a_shipped_script_gives_its_command_valid_options(program, script, tmp_path):
    program("activate", "")
    program("python", 'echo "launch() { printf \'%s\\n\' \\"\\$@\\" > words; }"')
    subprocess.run(["bash", script], env=os.environ | {"VENV": str(tmp_path)}, check=True)
    words = read("words").splitlines()
    assert "pytest" in words if script.stem == "test" else parse(words[1:]).run


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("jobs/*.toml")), ids=lambda path: path.stem)
def test_a_recipe_parses_and_starts(solo, corpora, tmp_path, recipe):
    given = read_recipe(recipe)
    quick = {"model.decoder_layers": 1, "model.ffn_width": 16, "model.width": 48, "model.context": 64}
    quick |= {"train.steps": 2, "train.batch_tokens": 64, "train.eval_sentences": 0, "train.init": ""}
    translates = given.get("train.preset") in ("tiny", "base", "big")
    quick |= {"model.encoder_layers": 1} if translates else {"data.window": 16}
    data = corpora.pairs if translates else corpora.text
    checkpoint = open_checkpoint(mpitrain.train(recipe, comm=solo, data=data, out=tmp_path, settings=quick))
    assert (checkpoint.step, checkpoint.config.train.lr) == (2, given["train.lr"])
