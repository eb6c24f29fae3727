"""A small process beside each rank, for the hangs that no thread of the rank can see.

To the other ranks, one that has been stopped looks like one that holds the GIL, and nothing runs in a rank that is
blocked in MPI's start or end. The sentinel asks the kernel, names the rank and kills it; the launcher ends the rest.
It runs this file as a script, and imports little, since a node may have hundreds of them.
"""

import os
import select
import signal
import sys

TICK_SECONDS = 0.25
REPORT_SECONDS = 6.0
"""For the watchdog's report, which says more, but does not come while a rank is busy, starts or exits."""


class Sentinel:
    """The rank's end. Until `start` it does nothing."""

    def __init__(self) -> None:
        self._pipe: int | None = None

    def start(self, name: str) -> None:
        if self._pipe is not None:
            return
        reading, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        # Without the launcher's variables, no tool takes it for a rank.
        environment = {key: os.environ[key] for key in ["LD_LIBRARY_PATH"] if key in os.environ}
        try:
            os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", __file__, str(os.getpid()), name],
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0)],
                setsigmask=[signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2],  # Those are the rank's.
            )
        except OSError as error:
            _say(f"if {name} is stopped, the job may not notice: no process could be started to watch it ({error})")
        os.close(reading)

    def tell(self, timeout: float, doing: str = "", limit: float = float("inf")) -> None:
        """From now on the rank may stay stopped for `timeout` seconds, and spend `limit` seconds on this."""
        if self._pipe is not None:
            line = f"{timeout} {limit} {' '.join(doing.split())}\n"
            try:
                os.write(self._pipe, line.encode(errors="replace"))
            except OSError:  # A job is no worse for having lost its sentinel.
                return


def _is_stopped(process: int) -> bool:
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False


def _say(message: str) -> None:
    try:
        os.write(2, f"mpitrain: {message}\n".encode(errors="replace"))
    except OSError:
        return


def _watch(process: int, name: str) -> None:
    """Time is counted in ticks, so a job that is suspended as a whole, sentinel included, is not blamed."""
    timeout = limit = float("inf")
    stopped = spent = 0.0
    doing = ""
    unread = b""
    named = False
    while os.getppid() == process:
        if select.select([0], [], [], TICK_SECONDS)[0]:
            if not (data := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                first, second, doing = line.decode().split(" ", 2)
                timeout = float(first)
                limit = float(second)
                spent = 0.0
            continue
        spent += TICK_SECONDS
        stopped = stopped + TICK_SECONDS if _is_stopped(process) else 0.0
        if stopped >= timeout and not named:
            when = f" while {doing}" if doing else ""
            _say(f"{name} (process {process}) has been stopped for {stopped:g} s{when}. Ending the job.")
        named = stopped >= timeout
        if spent > limit:
            _say(f"{name} has spent {limit:g} s {doing}. Ending the job; MPITRAIN_SLOW_TIMEOUT sets this limit.")
        if spent > limit or stopped >= timeout + (0 if doing else REPORT_SECONDS):
            os.kill(process, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])
