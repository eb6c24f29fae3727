"""Runs commands in this process, which is far quicker than starting one.

A command takes all launched ranks, so its tests use the fixture `launch`, which keeps them from running under mpiexec.
"""

import contextlib
import json
import tempfile

from mpitrain.cli import parse


def run(*words):
    """Gives what the command prints. A refusal is raised as an InputError."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as printed:
        with contextlib.redirect_stdout(printed):
            arguments = parse([str(word) for word in words])
            arguments.run(arguments)
        printed.seek(0)
        return printed.read()


def run_json(*words):
    return json.loads(run(*words, "--json"))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class StopAt:
    """A callback."""

    def __init__(self, step):
        self.step = step

    def on_step(self, run, metrics):
        if run.step == self.step:
            run.stop()
