"""Writes the batch script for a command. Whatever users' words hold, they stay words."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from importlib import resources
from pathlib import Path

from mpitrain.slurm import notes
from mpitrain.slurm.arrays import TASK
from mpitrain.slurm.request import JobRequest, Option

LABEL = "# For `mpitrain status`: "


def directive(option: Option) -> str:
    """sbatch reads these lines with quoting rules of its own."""
    value = option.value
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {option.name}{option.gap}{value}"


def quoted(word: str) -> str:
    """Also keeps out of the script the bytes that sbatch refuses, such as CRLF."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def quoted_for_array(word: str) -> str:
    return '"$SLURM_ARRAY_TASK_ID"'.join(quoted(part) if part else "" for part in word.split(TASK)) or "''"


def launch_function() -> str:
    return resources.files("mpitrain.slurm").joinpath("launch.sh").read_text().rstrip()


def own_mpi() -> Path | None:
    """An environment may bring its own MPI, whose launcher must be the one used."""
    tools = Path(sys.executable).parent
    return tools if sys.prefix != sys.base_prefix and (tools / "mpirun").exists() else None


def default_launcher() -> str:
    has_mpirun = shutil.which("mpirun") and "CRAY_MPICH_VERSION" not in os.environ
    return "mpirun" if own_mpi() or has_mpirun else "srun"


def log_pattern(request: JobRequest) -> str:
    name = request.value_of("--job-name", "-J").replace("%", "%%")
    return re.sub("%.", lambda field: name if field[0] == "%x" else field[0], request.value_of("--output", "-o"))


def write_script(request: JobRequest, folder: Path) -> str:
    lines = ["#!/bin/bash", *map(directive, request.options())]
    if request.run:
        label = {"run": request.run, "array": request.array_spec, "log": log_pattern(request)}
        lines.append(LABEL + json.dumps(label | {"grid": [point.run for point in request.grid]}))
    lines += ["", launch_function(), "", f"LAUNCHER={request.launcher or default_launcher()}"]
    if tools := own_mpi():
        lines.append(f'export PATH={quoted(str(tools))}:"$PATH"')
    lines.append(f"cd {quoted(str(folder))} || exit")
    if request.run:
        lines.append(f'export {notes.CAUSE_VARIABLE}="$PWD/{notes.cause_name("$(mpitrain_job)")}"')
    words = list(map(quoted_for_array if request.array_spec else quoted, request.command))
    if request.grid:
        lines.append("case $SLURM_ARRAY_TASK_ID in")
        for task, point in enumerate(request.grid):
            lines.append(f"  {task}) set -- {' '.join(map(quoted, point.arguments()))} ;;")
        lines.append("esac")
        words.append('"$@"')
    lines.append(" ".join(["launch", *words]))
    return "\n".join(lines) + "\n"
