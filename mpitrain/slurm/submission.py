"""Hands a script to sbatch."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError
from mpitrain.slurm import queries
from mpitrain.slurm.request import JobRequest
from mpitrain.slurm.script import log_pattern

SBATCH_SECONDS = 300
OF_THE_OUTER_JOB = re.compile(
    r"SLURM_(?!CONF|CLUSTERS|JWT|TIME_FORMAT|MPI_TYPE)|SLURMD_|SRUN_|PMIX?_(?!MCA)|HYDRA_CONTROL|MPI_LOCAL"
    r"|OMPI_(COMM_WORLD|UNIVERSE|APP_|NUM_APP|FIRST_RANKS|FILE_LOCATION|MCA_(orte_|ess|pmix|initial_wdir))"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|MPITRAIN_(REQUEUE_NOTE|CAUSE_NOTE|LOST_NODES|MEM_PER_NODE)"
)
"""Variables that describe an allocation, a job step or a rank."""


def environment_for_job(environment: Mapping[str, str]) -> dict[str, str]:
    """A job that is submitted from inside another must not inherit that one's memory, nodes and scratch folder."""
    outer = environment.get("SLURM_JOB_ID")
    if not outer:
        return dict(environment)
    kept = {name: value for name, value in environment.items() if not OF_THE_OUTER_JOB.match(name)}
    if re.search(rf"\b{re.escape(outer)}\b", kept.get("TMPDIR", "").replace("_", "/")):
        del kept["TMPDIR"]
    if "SLURM_STEP_ID" in environment:  # There it is srun's choice, and not the user's.
        kept.pop("SLURM_MPI_TYPE", None)
    return kept


def log_name(pattern: str, job: str, task: object = None) -> str:
    """Fills in those of sbatch's fields that are known before a job starts."""
    fields = {"%A": job, "%%": "%"} | ({"%j": job} if task is None else {"%a": str(task)})
    return re.sub("%.", lambda field: fields.get(field[0], field[0]), pattern)


def script_copy(folder: Path, job: str) -> Path:
    return folder / f"mpitrain-{job}.sbatch"


def check_log(request: JobRequest, folder: Path) -> None:
    logs = Path(log_pattern(request)).parent
    if "%" not in str(logs) and not os.access(folder / logs, os.W_OK):
        raise InputError(f"cannot write the job's log in {folder / logs}, and Slurm would end the job without a word")


def check_dependency(job: str, console: Console) -> None:
    """Slurm forgets a job some minutes after its end, and then takes it to have succeeded."""
    if queries.squeue([f"--jobs={job}"], ["%i"]) != []:
        return
    states = queries.recorded_states(job)
    if failures := states & queries.ENDED - {"COMPLETED"}:
        raise InputError(f"--after {job}: that job did not succeed ({', '.join(sorted(failures))})")
    if not states:
        console.say(f"WARNING: Slurm knows no job {job}, so this one will not wait for it. Did it succeed?")


def run_sbatch(request: JobRequest, script: str, folder: Path, console: Console) -> str:
    # SBATCH_* variables beat the script's lines, and the command line beats both.
    arguments = [argument for option in request.options() for argument in option.arguments()]
    waits_for_the_job = "SBATCH_WAIT" in os.environ or {"--wait", "-W"} & set(arguments)
    try:
        done = subprocess.run(
            ["sbatch", "--parsable", *arguments],
            input=script.encode(),
            cwd=folder,
            env=environment_for_job(os.environ),
            capture_output=True,
            timeout=None if waits_for_the_job else SBATCH_SECONDS,
        )
    except FileNotFoundError:
        raise InputError("sbatch is not on PATH: submit from a Slurm login node, or use --dry-run") from None
    except subprocess.TimeoutExpired:
        raise MpitrainError(f"sbatch gave no answer in {SBATCH_SECONDS} s; look in squeue before you retry") from None
    answer = done.stdout.decode(errors="replace").strip()
    remarks = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise InputError(f"Slurm refused the job: {remarks or answer}")
    if remarks:
        console.say(remarks)
    return answer


def submit(request: JobRequest, script: str, folder: Path, console: Console) -> str:
    """Returns the job's id, and keeps the script in `folder`."""
    check_log(request, folder)
    for earlier in request.after:
        check_dependency(earlier, console)
    answer = run_sbatch(request, script, folder, console)
    # Sites wrap sbatch in scripts that print more.
    numbers = re.findall(r"^(?:Submitted batch job )?([0-9]+)(?:;.*)?$", answer, re.MULTILINE)
    if not numbers:
        raise MpitrainError(f"sbatch gave no job id, so look in squeue before you submit again. It said: {answer!r}")
    job = numbers[-1]
    log = folder / log_name(log_pattern(request), job, "TASK" if request.array_spec else None)
    console.say(f"Submitted job {job}. Its log will be {log}")
    try:
        with script_copy(folder, job).open("x", encoding="utf-8") as copy:
            copy.write(script)
    except OSError as error:
        console.say(f"No copy of the script was kept in {error.filename or folder}: {error.strerror}")
    return job
