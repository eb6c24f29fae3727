"""`submit`, its script and the recipes, with stand-ins for Slurm's programs. test_cluster.py has the real ones."""

import os
import subprocess

import pytest

import mpitrain
from mpitrain.cli import parse
from mpitrain.config import read_recipe
from mpitrain.errors import InputError
from mpitrain.slurm import allocation
from mpitrain.slurm.arrays import tasks_of
from mpitrain.slurm.request import slurm_size
from mpitrain.slurm.submission import environment_for_job
from mpitrain.weights.choosing import open_checkpoint
from tests.launch import ROOT
from tests.slurm.conftest import read

TRAIN = ("train", "--data", "c.h5", "--out", "run")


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
    # Only there do they beat the SBATCH_* variables.
    assert {f"--{option}" for option in [*wanted.split(), "export=ALL"]} <= set(read("arguments").splitlines())


def options_of(submit, *words):
    submit(*words)
    return read("arguments").splitlines()


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (("--gpus-per-node", "a100:4", "--", *TRAIN), ["--gpus-per-node=a100:4", "--ntasks-per-node=4"]),
        (("--after", "7", "--after", "8,9_1", "--", *TRAIN), ["--dependency=afterok:7:8:9_1"]),
        (("--after", "7", "--sbatch=-d singleton", "--", *TRAIN), ["--dependency=afterok:7,singleton"]),
        (("--mem", "64gb", "--name", "my run", "--", *TRAIN), ["--mem=64G", "--job-name=my run"]),
        (("--", *TRAIN[:-1], "runs/first/"), ["--job-name=first", "--output=mpitrain-%j.log", "--no-kill"]),
        (("--array", "0-2", "--", *TRAIN[:-1], "lr-{task}"), ["--job-name=lr", "--output=mpitrain-%A_%a.log"]),
        (("--sbatch=--array=1-5%1", "--", *TRAIN), ["--array=1-5%1"]),
        (("--sbatch=-N2", "--sbatch=--qos long", "--", *TRAIN, "--tp", "2"), ["-N2", "--qos", "long"]),
        (("--after", "7", "--", *TRAIN, "made-later.toml"), ["--dependency=afterok:7"]),
    ],
)
def test_what_sbatch_is_given(submit, words, wanted):
    assert set(wanted) <= set(options_of(submit, *words))


@pytest.mark.parametrize(
    ("command", "is_warned"),
    [
        (("apptainer", "exec", "--nv", "image.sif", "mpitrain", *TRAIN), True),
        (("env", "A=1", "B=2", "/opt/bin/python", "-m", "mpitrain", *TRAIN), True),
        (("bash", "-c", "cd here && mpitrain train --out run"), True),
        (("translate", "run", "--input", "a", "--output=b"), True),
        (("prepare", "--text", "a", "--out", "b"), True),
        (("translate", "run", "--input", "a"), False),
        (("python", "mine.py", "train"), False),
    ],
)
def test_only_work_that_can_continue_is_warned(submit, command, is_warned):
    assert ("--signal=B:USR1@120" in options_of(submit, "--", *command)) == is_warned


def test_a_forgotten_dependency_is_looked_up_in_the_accounts(submit, program):
    program("squeue", "echo 'Invalid job id specified' >&2; exit 1")
    program("sacct", "exit 1")
    assert "Slurm knows no job 7" in submit("--after", "7", "--", "doctor").err
    program("sacct", "echo COMPLETED")
    assert "WARNING" not in submit("--after", "7", "--", "doctor").err
    program("sacct", "echo COMPLETED; echo CANCELLED by 0")
    with pytest.raises(InputError, match=r"did not succeed \(CANCELLED\)"):
        submit("--after", "7", "--", "doctor")


def test_a_missing_corpus_is_said_unless_another_job_comes_first(submit):
    assert "there is no c.h5 yet" in submit("--", *TRAIN).err
    assert "c.h5" not in submit("--after", "7", "--", *TRAIN).err


def test_an_outer_jobs_variables_are_dropped():
    mine = {
        "PATH": "/bin",
        "SLURM_CONF": "/etc/s",
        "SBATCH_QOS": "long",
        "OMPI_MCA_btl": "tcp",
        "SLURM_MPI_TYPE": "pmix",
    }
    outer = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "1", "TMPDIR": "/scratch/job_7", "OMPI_UNIVERSE_SIZE": "2"}
    assert environment_for_job(mine | outer) == mine
    assert environment_for_job(mine | {"SLURM_HINT": "x"}) == mine | {"SLURM_HINT": "x"}


def test_sizes_and_arrays_as_people_type_them():
    sizes = {"64G": "64G", "64 GiB": "64G", "1.5g": "1536M", "500": "500", "0": "0", "2TB": "2T"}
    assert {text: slurm_size(text) for text in sizes} == sizes
    assert tasks_of("0-30:10,5,7-8%2") == [0, 5, 7, 8, 10, 20, 30]


@pytest.mark.parametrize(
    ("task", "more", "is_rank"),
    [
        (["bash", "--norc"], {}, False),
        (["bash", "-c", "read; echo; read; :"], {}, True),
        (["bash"], {"MPI_LOCALNRANKS": "2"}, True),
    ],
)
def test_a_command_typed_in_an_srun_shell_is_no_rank(monkeypatch, task, more, is_rank):
    with subprocess.Popen(task, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        # Popen returns before Linux has filled in the command line, which is there once the shell answers.
        shell.stdin.write(b"echo\n")
        shell.stdout.readline()
        step = {"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "2", "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(shell.pid)}
        monkeypatch.setattr(os, "environ", step | more)
        allocation.leave_interactive_step()
        assert ("PMI_SIZE" in os.environ) == is_rank
        assert allocation.step_task() == ((0, 2) if "-c" in task else None)


def test_the_log_can_move(submit):
    assert os.path.abspath("mpitrain-doctor.41") in submit("--sbatch=-o %x.%j", "--", "doctor").err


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
        (("--nodes", "1000000000", "--", *TRAIN), "from 1 to 65,536"),
        (("--time", "9" * 5000, "--", *TRAIN), "--time"),
        (("--gpus-per-node", "a100", "--", *TRAIN), "--gpus-per-node"),
        (("--mem", "9999T", "--", *TRAIN), "up to 1024T"),
        (("--name", "x" * 201, "--", *TRAIN), "1 to 200"),
        (("--array", "3-1", "--", *TRAIN), "--array takes indices"),
        (("--array", "0-999999999", "--", *TRAIN), "at most 100,000"),
        (("--array", "0-2", "--", *TRAIN), "all tasks of the array would write run"),
        (("--sbatch=--array=0-2%1", "--", *TRAIN[:-1], "$SLURM_ARRAY_TASK_ID"), "all tasks"),
        (("--array", "1-4", "--", *TRAIN[:-1], "{task}", "--zero", "{task}"), "zero"),
        (("--", *TRAIN[:-1], "run-{task}"), "there is no --array"),
        (("--grid", "train.lr", "--", *TRAIN), "a setting and its values"),
        (("--grid", "train.lr=1,,2", "--", *TRAIN), "a setting and its values"),
        (("--grid", "data.weights=[1,2", "--", *TRAIN), "a setting and its values"),
        (("--grid", "train.lr=1,1", "--", *TRAIN), "2 runs in run/lr=1"),
        (("--grid", "train.lr=1", "--grid", "train.lr=2", "--", *TRAIN), "twice"),
        (("--grid", "train.lrr=1,2", "--", *TRAIN), "train.lr"),
        (("--grid", "train.dropout=0,2", "--", *TRAIN), "dropout"),
        (("--grid", "layout.tp=1,2", "--", *TRAIN), "does not divide"),
        (("--grid", "train.lr=1,2", "--", *TRAIN, "--lr", "3"), "and so does --grid"),
        (("--grid", "train.lr=1,2", "--array", "0-1", "--", *TRAIN), "its own array"),
        (("--grid", "train.lr=1,2", "--", "doctor"), "needs a `train`"),
        (("--grid", "train.lr=1,2", "--", "bash", "-c", "mpitrain train --out run"), "no shell"),
        (("--grid", f"train.init={'x' * 300}", "--", *TRAIN), "over 255 bytes"),
        (("--grid", "train.seed=" + ",".join(map(str, range(1001))), "--", *TRAIN), "at most 1,000"),
        (("--", *TRAIN, "--preset", "smal"), "smal"),
        (("--", *TRAIN, "missing.toml"), "missing.toml"),
        (("--", *TRAIN, "--tp", "2"), "does not divide the job's 1 rank"),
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
    program("apptainer", 'exec "${@:5}"')
    subprocess.run(["bash", script], env=os.environ | {"VENV": str(tmp_path)}, check=True)
    words = read("words").splitlines()
    assert "pytest" in words if script.stem == "test" else parse(words[words.index("mpitrain") + 1 :]).run


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("jobs/*.toml")), ids=lambda path: path.stem)
def test_a_recipe_parses_and_starts(solo, corpora, tmp_path, recipe):
    given = read_recipe(recipe)
    quick = {"model.decoder_layers": 1, "model.ffn_width": 16, "model.width": 48, "model.context": 64}
    quick |= {"train.steps": 2, "train.batch_tokens": 64, "train.eval_sentences": 0, "train.init": ""}
    quick |= {"train.lora_rank": 0}  # Adapters need the model of `train.init`.
    translates = given.get("train.preset") in ("tiny", "base", "big")
    quick |= {"model.encoder_layers": 1} if translates else {"data.window": 16}
    data = corpora.pairs if translates else corpora.text
    checkpoint = open_checkpoint(mpitrain.train(recipe, comm=solo, data=data, out=tmp_path, settings=quick))
    assert (checkpoint.step, checkpoint.config.train.lr) == (2, given["train.lr"])
