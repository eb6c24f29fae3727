"""Decides, alike on every rank, when signals or the clock call for a stop or a checkpoint."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.config import TrainConfig
from mpitrain.slurm import allocation
from mpitrain.slurm.durations import slurm_seconds
from mpitrain.training.signals import CANCELS, STOPS, Signals

NOTE_VARIABLE = "MPITRAIN_REQUEUE_NOTE"
"""Names a file of the job script's, which requeues the job if the file is not empty."""
REASONS = (*(signal.Signals(number).name for number in STOPS), "the time limit", "the end of the job")
ASSUMED_BYTES_A_SECOND = 100e6
"""Until a save has been timed."""
CAUTION = 1.5
EXIT_SECONDS, REQUEUE_SECONDS = 0.5, 30.0


class Stop(Exception):
    """Raised on all ranks at once, between two pieces of work."""


class StopMonitor:
    def __init__(self, comm: Communicator, signals: Signals, config: TrainConfig, checkpoint_bytes: int) -> None:
        self.comm, self.signals = comm, signals
        limit, left = slurm_seconds(config.time_limit), comm.on_root(allocation.seconds_left)
        self.checked = self.saved = now = time.monotonic()
        self.deadlines = (
            math.inf if limit is None else signals.began + limit - EXIT_SECONDS,
            math.inf if left is None else now + left - min(REQUEUE_SECONDS, left / 10),
        )
        self.save_interval = config.save_minutes * 60 or math.inf
        self.assumed_save, self.longest_save = checkpoint_bytes / ASSUMED_BYTES_A_SECOND, 0.0
        self.longest_work = 0.0
        self.reasons: list[str] = []
        self.save_is_due = False

    def look(self) -> None:
        """Collective. Whatever one rank sees, all act on."""
        now, caught = time.monotonic(), self.signals.caught()
        self.longest_work, self.checked = max(self.longest_work, now - self.checked), now
        done_by = now + CAUTION * (self.longest_work + (self.longest_save or self.assumed_save))
        stops = [number in caught for number in STOPS] + [done_by >= deadline for deadline in self.deadlines]
        seen = np.array([*stops, now - self.saved >= self.save_interval], np.int32)
        self.comm.all_reduce(seen, "max")
        self.reasons = [reason for reason, flag in zip(REASONS, seen, strict=False) if flag] or self.reasons
        self.save_is_due = bool(seen[-1])

    def check(self) -> None:
        """Collective. Raises Stop if a signal has come, or if more work and a save might not end in time."""
        self.look()
        if self.reasons:
            raise Stop

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.checked = self.saved = time.monotonic()
        self.longest_save = max(self.longest_save, self.saved - began)

    def ask_for_requeue(self) -> None:
        """Collective. A launcher's exit status cannot say this: it is 75 after a cancel too."""
        self.look()  # a cancel may have come during the last save
        if NOTE_VARIABLE in os.environ and self.reasons[0] not in REASONS[: len(CANCELS)]:
            # The file exists only on the script's node.
            with contextlib.suppress(OSError), open(os.environ[NOTE_VARIABLE], "r+") as note:
                note.write("requeue\n")
        self.comm.barrier()  # a launcher may kill all ranks when the first one exits
