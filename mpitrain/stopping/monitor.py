"""Decides, alike on every rank, when signals or the clock call for a stop or a save."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

import numpy as np

from mpitrain.comm import CommError, Communicator
from mpitrain.errors import MpitrainError
from mpitrain.slurm import allocation, notes
from mpitrain.slurm.durations import slurm_seconds
from mpitrain.stopping.signals import CANCELS, STOPS, Signals

REQUEST, TIME_LIMIT, JOB_END = "a request", "the time limit", "the end of the job"
REASONS = (REQUEST, *(number.name for number in STOPS), TIME_LIMIT, JOB_END)
"""When several come at once, the first counts."""
FINAL_REASONS = (REQUEST, *(number.name for number in CANCELS))
"""No job requeues after these."""
ASSUMED_BYTES_A_SECOND = 100e6
"""The speed of a save, until one has been timed."""
CAUTION = 1.5
EXIT_SECONDS = 0.5
REQUEUE_SECONDS = 30.0


class Stop(Exception):
    """Raised on all ranks at once, between two pieces of work."""


class StopMonitor:
    """Watches over work that can be continued. Making one is collective.

    Inside its `with` block, warnings also come through the job script's notes. If the ranks die there, the script
    starts the command again.
    """

    def __init__(
        self,
        comm: Communicator,
        signals: Signals,
        *,
        time_limit: str = "",
        save_minutes: float = 0.0,
        save_bytes: int = 0,
    ) -> None:
        self.comm = comm
        self.reason: str | None = None
        self.save_is_due = False
        self._signals = signals
        self._listener = notes.Listener()
        self._is_requested_here = False

        limit = slurm_seconds(time_limit)
        left = comm.ask_root(allocation.seconds_left)
        now = time.monotonic()
        self._deadlines = {
            TIME_LIMIT: math.inf if limit is None else signals.began + limit - EXIT_SECONDS,
            JOB_END: math.inf if left is None else now + left - min(REQUEUE_SECONDS, left / 10),
        }
        self._save_interval = save_minutes * 60 or math.inf
        self._last_check = now
        self._last_save = now
        self._assumed_save = save_bytes / ASSUMED_BYTES_A_SECOND
        self._longest_save = 0.0
        self._longest_work = 0.0

    def __enter__(self) -> StopMonitor:
        if self.comm.rank == 0:
            self._listener.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A failure whose cause is known, such as a full disk, would only happen again.
        is_understood = isinstance(error, MpitrainError | Stop | None) and not isinstance(error, CommError)
        self._listener.stop(worth_restarting=not is_understood)
        if not isinstance(error, MpitrainError | Stop | None):  # So would a bug, unless a lost node lies behind it.
            notes.forbid_restart()

    @property
    def requested(self) -> bool:
        return self.reason == REQUEST

    def request_stop(self) -> None:
        """May be called on any rank. The next check raises Stop on all."""
        self._is_requested_here = True

    def check(self, done: int | None = None, unit: str = "step") -> None:
        """Collective. Raises Stop if a signal has come, or if more work and a save might not end in time.

        `done` says how far the work has come, from which the job script knows a fault that repeats.
        """
        if done is not None:
            self._listener.report(f"{unit} {done}")
        self._agree()
        if self.reason in FINAL_REASONS and self.comm.rank == 0:
            notes.forbid_restart()  # After a TERM, a launcher may kill the ranks before they have saved.
        if self.reason:
            raise Stop

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Times a save, so that room is left for the last one."""
        began = time.monotonic()
        yield
        self._last_check = self._last_save = time.monotonic()
        self._longest_save = max(self._longest_save, self._last_save - began)

    def expect_background_saves(self, seconds: float) -> None:
        """`seconds` is the slowest whole save so far, or 0. At a stop, one may be under way before the last."""
        self._longest_save = max(self._longest_save, 2 * (seconds or self._assumed_save))

    def ask_for_requeue(self) -> None:
        """Collective. A launcher's exit status cannot say this: it is 75 after a cancel too."""
        self._agree()  # A cancel may have come during the last save.
        if self.comm.local_rank == 0 and self.reason not in FINAL_REASONS:
            notes.ask_for_requeue()
        self.comm.barrier()  # A launcher may kill all ranks when the first one exits.

    def _reasons_here(self, now: float) -> set[str]:
        caught = self._signals.caught()
        reasons = {number.name for number in STOPS if number in caught} | self._listener.warnings
        done_by = now + CAUTION * (self._longest_work + (self._longest_save or self._assumed_save))
        reasons |= {reason for reason, deadline in self._deadlines.items() if done_by >= deadline}
        if self._is_requested_here:
            reasons.add(REQUEST)
        return reasons

    def _agree(self) -> None:
        """Whatever one rank sees, all act on."""
        now = time.monotonic()
        self._longest_work = max(self._longest_work, now - self._last_check)
        self._last_check = now
        here = self._reasons_here(now)
        save_is_due = now - self._last_save >= self._save_interval
        flags = np.array([*(reason in here for reason in REASONS), save_is_due], np.int32)
        self.comm.all_reduce(flags, "max")
        self.reason = next((reason for reason, flag in zip(REASONS, flags[:-1], strict=True) if flag), self.reason)
        self.save_is_due = bool(flags[-1])
