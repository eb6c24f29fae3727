"""The last resort: one rank ends all."""

import contextlib
import os
import sys
import time
from typing import NoReturn

from mpitrain.comm import mpi


def say(message: str | None) -> None:
    if message:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"{message}\n")  # In one write, so that ranks' lines do not mix.
            sys.stderr.flush()


def abort_job(message: str | None, status: int) -> NoReturn:
    say(message)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    time.sleep(0.1)  # Launchers drop output that they have not forwarded yet.
    if mpi.COMM_WORLD.size > 1:
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)
