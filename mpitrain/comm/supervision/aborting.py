"""The last resort: one rank ends all."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from mpitrain.comm import mpi
from mpitrain.slurm import notes

before_abort: list[Callable[[], None]] = []
"""For a test runner, which must stop capturing the output."""


def say(message: str | None) -> None:
    if message:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"{message}\n")  # In one write, so that ranks' lines do not mix.
            sys.stderr.flush()


def give_cause(message: str | None) -> None:
    """Says why the job ends, and leaves that for `mpitrain status`."""
    say(message)
    if message:
        notes.record_cause(message)


def abort_job(message: str | None, status: int) -> NoReturn:
    for prepare in before_abort:
        prepare()
    give_cause(message)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    time.sleep(0.1)  # Launchers drop output that they have not forwarded yet.
    if mpi.COMM_WORLD.size > 1:
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)
