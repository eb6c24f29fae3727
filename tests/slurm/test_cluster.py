"""The shipped scripts and `submit`, on a real Slurm."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import mpitrain
from mpitrain.cli.demo import write_sentences
from mpitrain.data.corpus import Corpus
from mpitrain.data.synthetic import generate
from mpitrain.run.files import saved_steps
from mpitrain.slurm import notes
from mpitrain.storage import lock as run_lock
from tests import tiny
from tests.launch import ROOT
from tests.resilience import runs
from tests.slurm.cluster import NODES, PATH, running_cluster

pytestmark = pytest.mark.cluster
TRAINING = {"steps": 100, "eval_every": 40, "save_every": 0}
TWO_NODES = ("--nodes=2", "--ntasks-per-node=1")


@pytest.fixture(scope="module")
def slurm():
    with running_cluster() as cluster:
        yield cluster


def train_cpu(slurm, corpora, run, *options, launcher="mpirun", **changes):
    command = ROOT / "jobs/train-cpu.sbatch", *runs.arguments(corpora, run, **TRAINING | changes)
    return slurm.sbatch(*TWO_NODES, *options, *command, cwd=run.parent, env={"LAUNCHER": launcher})


def submit_training(slurm, corpora, run, *options, flags=(), env=None, **changes):
    command = "train", *runs.arguments(corpora, run, **TRAINING | changes), *flags
    return slurm.submit("--nodes=2", *options, "--", *command, cwd=run.parent, env=env)


def freeze(slurm, job, run, step=1):
    """Holds rank 0 soon after that step, so that the run cannot end before Slurm acts. Returns its id."""
    runs.wait_for(lambda: runs.last_step(run) >= step, pause=0.005, explain=lambda: slurm.log(job))
    process = run_lock.read_owner(next(run.glob(".claim-*")))["process"]
    os.kill(process, signal.SIGSTOP)
    return process


def warn(slurm, job, folder, number):
    """Signals the script, which notes that in a file."""
    slurm.run("scancel", f"--signal={number.name}", "--batch", job)
    runs.wait_for(lambda: any(number.name in note.read_text() for note in folder.glob(".mpitrain-*.warnings")))
    time.sleep(notes.POLL_SECONDS)  # A frozen rank then reads it as soon as it wakes.


def send(slurm, job, run, number, *options):
    process = freeze(slurm, job, run)
    if "--batch" in options:
        warn(slurm, job, run.parent, number)
    else:
        slurm.run("scancel", f"--signal={number.name}", job)
        runs.wait_for(lambda: runs.has_signal(process, "ShdPnd", number), explain=lambda: slurm.log(job))
    os.kill(process, signal.SIGCONT)


@pytest.fixture(scope="module")
def left_alone(slurm, corpora, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone") / "run"
    assert slurm.finish(train_cpu(slurm, corpora, run))["Restarts"] == "0"
    return run


def test_the_cpu_scripts_make_the_worked_example(slurm, tmp_path):
    write_sentences(tmp_path / "mpitrain-demo")
    sentences = tmp_path / "mpitrain-demo/synthetic-test.en"
    sentences.write_text("".join(sentences.read_text().splitlines(keepends=True)[:6]))
    short = "--data", "example.h5", "--out", "runs/example", *tiny.as_flags(runs.settings())
    for script, *arguments in (["prepare"], ["train-cpu", *short], ["translate"]):
        slurm.finish(slurm.sbatch(ROOT / f"jobs/{script}.sbatch", *arguments, cwd=tmp_path))
    (start,) = runs.starts(tmp_path / "runs/example")
    assert (start["ranks"], start["hosts"]) == (4, list(NODES))
    assert len((tmp_path / "example.de").read_text().splitlines()) == 6


def test_the_test_script_runs_tests_across_nodes(slurm, tmp_path):
    chosen = f"{ROOT}/tests/resilience/test_stopping.py::test_a_signal_to_one_rank_stops_all_at_one_step"
    job = slurm.sbatch(ROOT / "jobs/test.sbatch", chosen, "-k", "USR1", cwd=tmp_path)
    slurm.finish(job)
    assert slurm.log(job).count("1 passed") == 1  # Rank 0 reports for all.
    assert [path.name for path in tmp_path.iterdir()] == [f"test-{job}.log"]


@pytest.mark.parametrize(("script", "launcher"), [("shipped", "mpirun"), ("submit", "srun")])
def test_a_warned_job_requeues_and_ends_as_one_left_alone(slurm, corpora, left_alone, tmp_path, script, launcher):
    run = tmp_path / "run"
    if script == "shipped":
        job = train_cpu(slurm, corpora, run, launcher=launcher)
    else:
        job = submit_training(slurm, corpora, run, "--launcher", launcher)
    send(slurm, job, run, signal.SIGUSR1, "--batch")
    assert slurm.finish(job)["Restarts"] == "1"
    assert runs.outcome(run) == runs.outcome(left_alone)
    first, second = runs.starts(run)
    assert (first["job"], second["job"], second["restarts"], second["hosts"]) == (job, job, 1, list(NODES))
    log = slurm.log(job)
    assert log.index(f"SIGUSR1 after step {second['step']},") < log.index("Requeueing") < log.index("Finished")


def test_a_warned_prepare_requeues_and_gives_an_undisturbed_corpus(slurm, solo, corpora, tmp_path):
    files = tiny.write_pairs(tmp_path, "train", generate(1000, seed=8) * 200)
    command = "prepare", "--source", files[0], "--target", files[1], "--vocab", corpora.pairs, "--out", "corpus.h5"
    job = slurm.submit("--nodes=2", "--", *command, cwd=tmp_path)
    runs.wait_for(lambda: any(note.read_text() for note in tmp_path.glob(".mpitrain-*.position")), pause=0.005)
    slurm.run("scancel", "--signal=USR1", "--batch", job)
    assert slurm.finish(job)["Restarts"] == "1", slurm.log(job)
    alone = mpitrain.prepare(tmp_path / "alone.h5", source=files[0], target=files[1], vocab=corpora.pairs, comm=solo)
    assert Corpus(tmp_path / "corpus.h5").digest == Corpus(alone).digest


def intel_mpi(folder):
    if not (prefix := os.environ.get("MPITRAIN_INTEL_MPI")):
        pytest.skip("oracle: set MPITRAIN_INTEL_MPI to where `pip install --prefix` has put impi-rt")
    return {
        "PATH": f"{prefix}/bin:{PATH}",
        "MPI4PY_LIBMPI": f"{prefix}/lib/libmpi.so.12",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "I_MPI_ROOT": prefix,
        "FI_PROVIDER_PATH": f"{prefix}/lib/libfabric",
        "FI_PROVIDER": "tcp",
    }


def mpich(folder):
    if not (launcher := shutil.which("mpiexec.mpich")):
        pytest.skip("oracle: needs Debian's mpich")
    folder.mkdir()
    (folder / "mpirun").symlink_to(launcher)
    (folder / "hydra_pmi_proxy").symlink_to(shutil.which("hydra_pmi_proxy"))
    (folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return {"PATH": f"{folder}:{PATH}", "MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(folder), "UCX_TLS": "tcp,self"}


@pytest.mark.parametrize(("library", "environment"), [("Intel MPI", intel_mpi), ("MPICH", mpich)])
def test_other_mpis_are_warned_save_and_requeue(slurm, corpora, left_alone, tmp_path, library, environment):
    run = tmp_path / "run"
    job = submit_training(slurm, corpora, run, "--launcher=mpirun", env=environment(tmp_path / "mpi"))
    send(slurm, job, run, signal.SIGUSR1, "--batch")
    assert slurm.finish(job)["Restarts"] == "1"
    first, second = runs.starts(run)
    assert first["versions"]["mpi"].startswith(library) and first["hosts"] == list(NODES)
    assert f"SIGUSR1 after step {second['step']}," in slurm.log(job)
    assert runs.outcome(run) == runs.outcome(left_alone)


@pytest.mark.parametrize("environment", [lambda folder: {}, mpich, intel_mpi], ids=["Open MPI", "MPICH", "Intel MPI"])
def test_each_node_keeps_its_own_gpus(slurm, tmp_path, environment):
    variables = environment(tmp_path / "mpi")
    other = slurm.sbatch("--nodelist=alder", "--gpus-per-node=1", "--wrap=sleep 200", cwd=tmp_path)
    runs.wait_for(lambda: slurm.show(other)["JobState"] == "RUNNING", pause=0.3)
    rank = "bash", "-c", 'echo "$CUDA_VISIBLE_DEVICES" > "$(uname -n)"'
    options = "--nodes=2", "--gpus-per-node=1", "--launcher=mpirun"
    slurm.finish(slurm.submit(*options, "--", *rank, cwd=tmp_path, env=variables))
    slurm.run("scancel", other)
    slurm.finish(other, "CANCELLED")
    assert [(tmp_path / node).read_text() for node in NODES] == ["1\n", "0\n"]


def test_a_fault_in_one_task_of_an_array_spares_the_others(slurm, tmp_path):
    """The last task has the array's own id. Its sibling's step begins after its own, and ends after its fault."""
    rank = """
        if [[ $SLURM_JOB_ID == "$SLURM_ARRAY_JOB_ID" ]]; then
            touch began; until [[ -e sibling ]]; do sleep 0.1; done; exit 1
        fi
        touch sibling; until [[ -e over ]]; do sleep 0.1; done
    """
    script = tmp_path / "array.sbatch"
    script.write_text(f"""#!/bin/bash
        source <({sys.executable} -m mpitrain.slurm)
        [[ $SLURM_JOB_ID == "$SLURM_ARRAY_JOB_ID" ]] || until [[ -e began ]]; do sleep 0.1; done
        LAUNCHER=srun launch bash -c "$1"
    """)
    array = slurm.sbatch("--array=0-1", script, rank, cwd=tmp_path)
    slurm.finish(f"{array}_1", "FAILED")
    (tmp_path / "over").touch()
    slurm.finish(f"{array}_0")


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_a_job_that_loses_a_node_finishes_on_the_other(slurm, solo, corpora, tmp_path, launcher):
    run, training = tmp_path / "run", {"steps": 40, "save_every": 4}
    flags = "--precision", "float64", "--tp", "2"
    job = submit_training(slurm, corpora, run, "--launcher", launcher, flags=flags, **training)
    process = freeze(slurm, job, run, step=10)
    assert slurm.show(job)["BatchHost"] == "alder"
    with slurm.without("birch"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGCONT)
        if launcher == "srun":  # It waits for Slurm's word, while mpirun sees the loss itself.
            slurm.give_up("birch")
        # The job is COMPLETING until Slurm has given the node up.
        runs.wait_for(lambda: slurm.show(job)["JobState"] != "RUNNING", pause=0.3, explain=lambda: slurm.log(job))
    assert slurm.finish(job)["Restarts"] == "0"
    first, second = runs.starts(run)
    assert [(start["job"], start["hosts"]) for start in (first, second)] == [(job, list(NODES)), (job, ["alder"])]
    assert second["step"] >= 4 and "Lost node(s): birch." in slurm.log(job)
    settings = runs.settings(**TRAINING | training)
    alone = mpitrain.train(
        comm=solo, data=corpora.pairs, out=tmp_path / "alone", precision="float64", settings=settings
    )
    np.testing.assert_allclose(tiny.curve(run), tiny.curve(alone), rtol=1e-9)


CRASH = """
import os, sys, time, mpitrain
from mpitrain.comm import world
class Crash:
    def on_step(self, run, metrics):
        if run.step == 3 and world().rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), 9)
mpitrain.train(data=sys.argv[1], out="run", settings=eval(sys.argv[2]), callbacks=[Crash()])
"""


def test_a_fault_that_repeats_at_one_step_ends_the_job(slurm, corpora, tmp_path):
    command = sys.executable, "-c", CRASH, corpora.pairs, runs.settings(steps=9)
    job = slurm.submit("--nodes=2", "--", *command, cwd=tmp_path)
    assert slurm.finish(job, "FAILED")["Restarts"] == "0"
    assert len(runs.starts(tmp_path / "run")) == 2
    assert re.search("died twice after step [23],", slurm.log(job))


MEASURED = """
import resource, sys
from mpitrain.cli import main
main()
print("peak memory:", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, "MiB")
"""


def test_a_translation_that_is_stopped_and_killed_equals_an_undisturbed_one(slurm, left_alone, tmp_path):
    """MPITRAIN_LINES=200000 gives the full size, and `pytest -s` shows the figures."""
    count = int(os.environ.get("MPITRAIN_LINES", 30_000))
    lines = [f"{source}\n" for source, _ in generate(count, seed=8)]
    (tmp_path / "all").write_text("".join(lines))
    (tmp_path / "tenth").write_text("".join(lines[: count // 10]))
    # With --json the output holds log-probabilities, so that few sentences give the same line.
    command = "translate", left_alone, "--json", "--beam=2", "--max-tokens=4"

    def peak_memory(name):
        files = f"--input={name}", f"--output={name}.jsonl"
        alone = slurm.submit("--nodes=2", "--", sys.executable, "-c", MEASURED, *command, *files, cwd=tmp_path)
        slurm.finish(alone)
        return max(map(int, re.findall(r"peak memory: (\d+)", slurm.log(alone))))

    peaks = {name: peak_memory(name) for name in ("tenth", "all")}
    print("Peak memory of a rank in MiB:", peaks)
    assert peaks["all"] < 1.1 * peaks["tenth"]
    job = slurm.submit("--nodes=2", "--", *command, "--input=all", "--output=disturbed.jsonl", cwd=tmp_path)

    def is_rank(process):
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{process}/cmdline").read_text()
            return words.startswith(sys.executable) and "disturbed.jsonl" in words

    def line():
        with contextlib.suppress(OSError, StopIteration, IndexError, ValueError):
            return int(next(tmp_path.glob(".mpitrain-*.position")).read_text().split()[1])

    def disturb(turn):
        """Once this start has done a block, and the job its share of the lines."""
        runs.wait_for(lambda: slurm.hasten(job)["JobState"] == "RUNNING", pause=0.3)
        runs.wait_for(lambda: slurm.log(job).count("Model: ") > turn, explain=lambda: slurm.log(job))
        ranks = list(filter(is_rank, slurm.processes()))
        began = runs.wait_for(lambda: (done := line()) is not None and [done], pause=0.005)[0]
        runs.wait_for(lambda: (line() or 0) > max(began, turn * count // 8), pause=0.005)
        for process in ranks:
            os.kill(process, signal.SIGSTOP)
        if turn == 2:
            os.kill(ranks.pop(), signal.SIGKILL)
        else:
            warn(slurm, job, tmp_path, signal.SIGUSR1)
        for process in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGCONT)
        runs.wait_for(lambda: len(re.findall("Requeueing|Starting again", slurm.log(job))) > turn)
        runs.wait_for(lambda: int(slurm.show(job)["Restarts"]) == slurm.log(job).count("Requeueing"))

    for turn in range(4):
        disturb(turn)
    assert slurm.finish(job)["Restarts"] == "3"
    print(slurm.log(job))
    assert slurm.log(job).count("Continuing after line") == 4
    output = (tmp_path / "disturbed.jsonl").read_bytes()
    assert output == (tmp_path / "all.jsonl").read_bytes()
    assert output.count(b"\n") == count and len(set(output.splitlines())) > count / 2


def test_a_sites_variables_neither_break_a_job_nor_beat_its_flags(slurm, corpora, tmp_path):
    site = {"SBATCH_EXPORT": "NONE", "SBATCH_TIMELIMIT": "1", "SBATCH_PARTITION": "none", "SBATCH_JOB_NAME": "site"}
    site |= {"SBATCH_MEM_PER_NODE": "1M", "SBATCH_OUTPUT": "site.log", "SBATCH_NO_REQUEUE": "1"}
    options = "--time=30", "--partition=all", "--mem=2G", "--launcher=srun"
    job = submit_training(slurm, corpora, tmp_path / "run", *options, env=site, steps=2)
    facts = slurm.finish(job)
    names = "TimeLimit", "Partition", "JobName", "MinMemoryNode", "Requeue"
    assert [facts[name] for name in names] == ["00:30:00", "all", "run", "2G", "1"]
    assert "Finished" in (tmp_path / f"mpitrain-{job}.log").read_text()


def test_a_job_submits_another(slurm, corpora, tmp_path):
    inner = "submit", "--nodes=2", "--sbatch=--mem-per-cpu=2G", "--", "train", *runs.arguments(corpora, "run", steps=2)
    outer = slurm.submit("--mem=1G", "--cpus-per-rank=3", "--", *inner, cwd=tmp_path)
    slurm.finish(outer)
    slurm.finish(re.search(r"Submitted job (\d+)", slurm.log(outer))[1])
    assert runs.starts(tmp_path / "run")[0]["hosts"] == list(NODES)


def test_an_array_gives_a_run_for_each_task_and_status_follows_them(slurm, corpora, tmp_path):
    for task, recipe in enumerate(["steps = 2", "steps = 50\nlr = 1e30", "steps = 1000000"]):
        (tmp_path / f"{task}.toml").write_text(f"[train]\n{recipe}\n")
    small = {key: value for key, value in runs.settings().items() if key not in ("train.steps", "train.lr")}
    command = "train", "{task}.toml", "--data", corpora.pairs, "--out", "runs/r{task}", *tiny.as_flags(small)
    array = slurm.submit("--array=0-2", "--launcher=srun", "--sbatch=--hold", "--", *command, cwd=tmp_path)

    def states():
        rows = slurm.status(tmp_path)
        assert [rows[f"runs/r{task}"]["job"] for task in range(3)] == [f"{array}_{task}" for task in range(3)]
        return [rows[f"runs/r{task}"]["state"] for task in range(3)]

    assert states() == ["queued"] * 3
    slurm.run("scontrol", "release", array)
    freeze(slurm, f"{array}_2", tmp_path / "runs/r2")
    slurm.finish(f"{array}_0")
    slurm.finish(f"{array}_1", "FAILED")
    assert states() == ["finished", "failed", "running"]
    slurm.run("scancel", f"{array}_2")
    slurm.finish(f"{array}_2", "CANCELLED")
    assert states() == ["finished", "failed", "stopped"]
    assert "not finite" in slurm.status(tmp_path)["runs/r1"]["cause"]
    assert "Finished" in (tmp_path / f"mpitrain-{array}_0.log").read_text()


@pytest.mark.parametrize("plugin", ["none", "pmix"])
def test_a_command_in_an_interactive_shell_of_two_tasks_runs_alone(slurm, plugin):
    typed = f"""{sys.executable} -c 'from mpitrain.comm import world; print("size", world().size)'; exit\n"""
    shell = ["srun", "--ntasks=2", f"--mpi={plugin}", "--pty", "bash", "--norc"]
    terminal = f"import pty; keys = iter([{typed.encode()}]); pty.spawn({shell}, stdin_read=lambda _: next(keys, b''))"
    assert "size 1" in slurm.run(sys.executable, "-c", terminal).stdout


def test_a_run_cancelled_on_two_nodes_stays_cancelled_and_finishes_on_one(slurm, corpora, left_alone, tmp_path):
    run = tmp_path / "run"
    job = train_cpu(slurm, corpora, run, launcher="srun")
    freeze(slurm, job, run)
    slurm.run("scancel", job)  # CONT, then TERM
    assert slurm.finish(job, "CANCELLED")["Restarts"] == "0"
    assert saved_steps(run)[-1] == runs.last_step(run) < TRAINING["steps"], slurm.log(job)
    slurm.finish(train_cpu(slurm, corpora, run, "--nodes=1"))
    assert [len(start["hosts"]) for start in runs.starts(run)] == [2, 1]
    np.testing.assert_allclose(tiny.curve(run)[:, :4], tiny.curve(left_alone)[:, :4], rtol=1e-3)


def test_no_requeue_after_term_a_failure_or_no_progress(slurm, corpora, tmp_path):
    terminated = train_cpu(slurm, corpora, tmp_path / "terminated", launcher="srun", steps=10**6)
    send(slurm, terminated, tmp_path / "terminated", signal.SIGTERM)  # the script itself gets nothing
    paused = train_cpu(slurm, corpora, tmp_path / "paused", steps=10**6)
    send(slurm, paused, tmp_path / "paused", signal.SIGTERM, "--batch")
    idle = submit_training(slurm, corpora, tmp_path / "idle", time_limit="00:00:00")
    failing = submit_training(slurm, corpora, tmp_path / "failing", lr=1e30)
    for job, status in (terminated, 75), (paused, 75), (idle, 75), (failing, 1):
        facts = slurm.finish(job, "FAILED")
        assert (facts["Restarts"], facts["ExitCode"]) == ("0", f"{status}:0"), slurm.log(job)


def test_a_job_stops_before_its_end_without_any_warning(slurm, corpora, tmp_path):
    run = tmp_path / "run"
    command = sys.executable, "-m", "mpitrain", "train", *runs.arguments(corpora, run, steps=10**6, save_every=0)
    script = tmp_path / "bare.sbatch"
    script.write_text('#!/bin/sh\nexec "$@"\n')
    # A minute is Slurm's shortest limit. The job idles through most of it, so that the test costs little work.
    job = slurm.sbatch("--time=1", script, "sh", "-c", 'sleep 35; exec "$@"', "sh", *command, cwd=tmp_path)
    assert slurm.finish(job, "FAILED")["ExitCode"] == "75:0"
    assert "stopped by the end of the job" in slurm.log(job)
    assert saved_steps(run) == [runs.last_step(run)]


def test_slurm_is_asked_whether_a_claim_from_another_node_is_dead(slurm, corpora, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    slurm.finish(ended := slurm.sbatch("--wrap=true", cwd=tmp_path))
    for name, job in ("ended", ended), ("forgotten", "99999"):
        owner = run_lock.identity(run) | {"kernel": "another", "scope": "mpitrain-test/0", "job": job}
        (run / f".claim-{name}.json").write_text(json.dumps(owner))
    slurm.finish(job := submit_training(slurm, corpora, run, "--launcher=mpirun", steps=2))
    assert "waiting" not in slurm.log(job)
    assert not list(run.glob(".claim*"))


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_words_stay_words_and_jobs_chain(slurm, tmp_path, launcher):
    folder = tmp_path / "a 'b' \"c\" $(d) #é"
    folder.mkdir()
    words = ["", ":", "--mca", "a b", "$HOME `id`", "'\"\\", "one\r\n#SBATCH -N9", "ü"]
    comment = 'it\'s "#1" $HOME \\'
    program = "import json, sys; open('words', 'w').write(json.dumps(sys.argv[1:]))"
    options = "--launcher", launcher, f"--sbatch=--comment={comment}", "--sbatch=--hold"
    first = slurm.submit(*options, "--", sys.executable, "-c", program, *words, cwd=folder)
    second = slurm.submit("--after", first, "--", shutil.which("cp"), "words", "copy", cwd=folder)
    assert slurm.run("squeue", "-h", "-j", first, "-o", "%k").stdout == comment + "\n"
    slurm.run("scontrol", "release", first)
    slurm.finish(second)
    assert json.loads((folder / "copy").read_text()) == words
    assert (folder / f"mpitrain-{first}.log").exists()
