"""Ends a command that has failed, whether or not MPI has started."""

import signal
import sys
import time
from typing import NoReturn

from mpitrain.comm import CommError, launcher
from mpitrain.comm.supervision.aborting import say
from mpitrain.slurm import notes

START_SECONDS = 30
SPEAKING_SECONDS = 3.0


def end_job(message: str, status: int) -> NoReturn:
    """Ends all ranks with this status and one message, whether all of them call it or only some."""
    notes.record_cause(message)
    launched = launcher.launch()
    started = "mpi4py.MPI" in sys.modules
    if not started and launched.size == 1:
        say(message)
        sys.exit(status)
    from mpitrain.comm import runtime

    unsaid: str | None = message
    if not started and launched.rank == 0:  # It would be chosen anyway, and MPI may fail to start.
        say(message)
        unsaid = None
    signal.alarm(START_SECONDS)  # Starting MPI blocks if other ranks have ended without it.
    try:
        running = runtime.start()
    except (CommError, RuntimeError, MemoryError):  # The failure may be a lack of memory, even for a thread.
        running = None
    signal.alarm(0)
    if running and running.world.size > 1 and not running.stopped:
        running.exits.leave(status, unsaid)
    elif launched.rank == 0:
        say(unsaid)
    else:  # The ranks cannot reach each other, and the launcher must not kill rank 0 before it has spoken.
        time.sleep(SPEAKING_SECONDS)
    sys.exit(status)
