"""Notes the signals that ask a command to stop. It imports little, so that it can be in place at once."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
CANCELS = (signal.SIGTERM, signal.SIGINT)
"""These may come from a user who wants the job gone, so no job requeues after them."""
STOPS = CANCELS + WARNINGS


def hold_signals() -> set[int | signal.Signals]:
    """Leaves the signals pending in this thread, and in the threads and children that it starts from now on.

    Launchers signal whole process groups, which would otherwise kill a child such as the compiler. On a terminal,
    Ctrl-C stays free to end a process that is stuck. Returns the mask that was in force.
    """
    return signal.pthread_sigmask(signal.SIG_BLOCK, set(STOPS) - ({signal.SIGINT} if os.isatty(2) else set()))


class Signals:
    def __init__(self) -> None:
        self._handled: set[int] = set()
        self.began = time.monotonic()

    def caught(self) -> set[int]:
        return self._handled | signal.sigpending().intersection(STOPS)

    def note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and os.isatty(2):
            if number in self._handled:
                raise KeyboardInterrupt
            os.write(2, b"\nStopping at a checkpoint. Ctrl-C again quits without one.\n")
        self._handled.add(number)


@contextlib.contextmanager
def catching_signals() -> Iterator[Signals]:
    """Afterwards the caller's handlers are back. Off the main thread, the signals remain the caller's."""
    signals = Signals()
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in STOPS:  # for threads that were there before the mask
                earlier = signal.signal(number, signals.note)
                undo.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
                signal.siginterrupt(number, False)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, hold_signals())
        yield signals
