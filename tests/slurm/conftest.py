import os
import sys

import pytest

from mpitrain.cli import parse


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

    write("sbatch", "cat > given; printf '%s\\n' \"$@\" > arguments; echo 'A site greets you'; echo '41;cluster'")
    write("scontrol", 'echo "$@" > requeued')
    write("squeue", "echo 7")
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
