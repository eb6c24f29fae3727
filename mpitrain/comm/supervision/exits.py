"""How a rank exits. One that fails takes the others along, and one of them says why."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
from array import array
from collections.abc import Callable
from typing import Any, NoReturn

from mpitrain.comm import mpi
from mpitrain.comm.errors import CommError
from mpitrain.comm.supervision.aborting import abort_job, give_cause
from mpitrain.comm.supervision.limits import turn_to_speak
from mpitrain.comm.supervision.watchdog import Watchdog

GRACE_SECONDS = 3.0
"""For the other ranks to end by themselves, which is cleaner than an abort."""
CLAIM_SECONDS = 0.7


class Exits:
    """Every rank passes through `leave` once, on whichever way it ends. `stop` is called when all have."""

    def __init__(self, handle: Any, name: str, watchdog: Watchdog, stop: Callable[..., None]) -> None:
        self.left = False
        self._mpi = handle
        self._name = name
        self._watchdog = watchdog
        self._stop = stop
        self._pid = os.getpid()
        self._code: object = None

    def install(self) -> None:
        atexit.register(self._at_exit)
        if self._mpi.size > 1:
            sys.excepthook = self._ending_hook(sys.excepthook)
            sys.exit = self._telling_exit()

    def install_as_guest(self) -> None:
        """Changes no hook. A rank waits at its exit for the others, as it would in the end of MPI anyway."""
        atexit.register(self._at_guests_exit)

    def leave(self, status: int, message: str | None, grace: float = GRACE_SECONDS) -> None:
        """Returns when all ranks are leaving. With an error status it waits only briefly, and then aborts."""
        if self.left or os.getpid() != self._pid:
            return
        self.left = True
        speaker = array("i", [self._mpi.rank if status else self._mpi.size])
        everyone = self._mpi.Iallreduce(mpi.IN_PLACE, speaker, mpi.MIN)
        if status and not _completes(everyone, grace):
            self._abort(status, message)
        self._watchdog.announce_exit()
        _completes(everyone, math.inf)  # A live rank may have work of its own left; the watchdog finds a lost one.
        if speaker[0] == self._mpi.rank:
            give_cause(message)
        self._watchdog.expect_end()
        self._stop()

    def _abort(self, status: int, message: str | None) -> NoReturn:
        """The lowest rank speaks, among those whose turn comes before they hear of another's."""
        rank = self._mpi.rank
        claimant = array("i", [rank])
        claim = self._mpi.Irecv(claimant, mpi.ANY_SOURCE)
        speaks = not _completes(claim, turn_to_speak(rank, self._mpi.size))
        others = [other for other in range(self._mpi.size) if other != rank]
        claims = [self._mpi.Isend(array("i", [rank]), other) for other in others] if speaks else []
        while speaks and _completes(claim, CLAIM_SECONDS):
            speaks = claimant[0] > rank
            claim = self._mpi.Irecv(claimant, mpi.ANY_SOURCE)
        if not speaks:
            time.sleep(GRACE_SECONDS + 5)
        del claims
        abort_job(message, status)

    def _ending_hook(self, previous: Callable[..., Any]) -> Callable[..., None]:
        def hook(kind: type, error: BaseException, trace: Any) -> None:
            try:
                give_cause(f"mpitrain: {self._name} failed with {kind.__name__}: {error}")
                previous(kind, error, trace)
                sys.stderr.flush()
            finally:
                self.leave(1, None, grace=0.5)

        return hook

    def _telling_exit(self) -> Callable[..., NoReturn]:
        """No hook is told the exit status. It is final when the interpreter, with no frame, reads it."""
        exits = self

        class Exit(SystemExit):
            def __getattribute__(self, name: str) -> Any:
                value = super().__getattribute__(name)
                if name == "code" and sys._getframe().f_back is None:
                    exits._code = value
                return value

        def exit(status: object = None, /) -> NoReturn:
            raise Exit(status)

        return exit

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        status = self._code % 256 if isinstance(self._code, int) else int(self._code is not None)
        self.leave(status, f"mpitrain: {self._name} exited with status {status}" if status else None)

    def _at_guests_exit(self) -> None:
        if isinstance(getattr(sys, "last_value", None), CommError):
            self.leave(1, None)  # The ranks that it has waited for in vain may never come to their end.
        elif "mpi4py.run" not in sys.modules:
            self.leave(0, None)
        elif os.getpid() == self._pid:  # `python -m mpi4py` may be about to abort, which waiting would prevent.
            self._stop(together=False)


def _completes(request: Any, seconds: float) -> bool:
    began = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(waited / 8, 0.02))
    return True
