"""The files through which the ranks and their job script (launch.sh) tell each other things.

Signals and exit statuses cannot do this: launchers and wrappers drop the first and change the second. The script makes
all the files, so a rank that can open one has shown that it shares it.

    NOTE            not empty: requeue the job
    NOTE.warnings   the names of the signals that the script has had
    NOTE.position   not empty: rank 0 reads the warnings, and the work, which can be continued, has come this far
    NOTE.final      not empty: the ranks were cancelled, or one ended in a traceback

A job that `submit` queued to train has one more, which outlasts it unless it succeeds or is requeued. Its first line
says why the job failed, since a job can fail before it has a run folder, or without leaving a word there.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

VARIABLE = "MPITRAIN_REQUEUE_NOTE"
CAUSE_VARIABLE = "MPITRAIN_CAUSE_NOTE"
POLL_SECONDS = 0.5
CLOSING_SECONDS = 10.0
POSITION_BYTES = 40


def _write(ending: str, text: str) -> None:
    with contextlib.suppress(KeyError, OSError), open(os.environ[VARIABLE] + ending, "r+") as note:
        note.write(text)


def ask_for_requeue() -> None:
    _write("", "requeue\n")


def forbid_restart() -> None:
    _write(".final", "final\n")


def cause_name(job: str) -> str:
    return f".mpitrain-{job}.cause"


def record_cause(message: str) -> None:
    """The first cause stays, since later failures follow from it. Does nothing outside such a job."""
    with contextlib.suppress(KeyError, OSError):
        path = Path(os.environ[CAUSE_VARIABLE])
        if not path.stat().st_size:
            with path.open("a", encoding="utf-8", errors="backslashreplace") as note:
                note.write(f"{message.strip()}\n")


class Listener:
    """Reads the warnings and writes the position on a thread, so that no step waits for a file system."""

    def __init__(self) -> None:
        self.warnings: set[str] = set()
        self._position = "the start"
        self._news = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._keeps_position = True

    def start(self) -> None:
        """Does nothing without a job script, or where its files cannot be seen."""
        with contextlib.suppress(KeyError, OSError):
            warnings = Path(f"{os.environ[VARIABLE]}.warnings")
            self.warnings = set(warnings.read_text().split())
            position = os.open(f"{os.environ[VARIABLE]}.position", os.O_WRONLY)
            self._news.set()
            self._thread = threading.Thread(target=self._serve, args=(warnings, position), name="notes", daemon=True)
            self._thread.start()

    def report(self, position: str) -> None:
        self._position = position
        self._news.set()

    def stop(self, worth_restarting: bool) -> None:
        if self._thread:
            self._keeps_position = worth_restarting
            self._is_stopping = True
            self._news.set()
            self._thread.join(CLOSING_SECONDS)

    def _serve(self, warnings: Path, position: int) -> None:
        polled = time.monotonic()
        while not self._is_stopping:
            with contextlib.suppress(OSError):
                if self._news.wait(POLL_SECONDS):
                    self._news.clear()
                    os.pwrite(position, self._position.ljust(POSITION_BYTES).encode(), 0)
            with contextlib.suppress(OSError):
                if time.monotonic() - polled >= POLL_SECONDS:
                    polled = time.monotonic()
                    self.warnings = set(warnings.read_text().split())
        with contextlib.suppress(OSError):
            if not self._keeps_position:
                os.ftruncate(position, 0)
            os.close(position)
