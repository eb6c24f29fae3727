"""Collective work that goes on beside training, on a thread with a communicator of its own."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.errors import MpitrainError
from mpitrain.storage import Piece

Task = Callable[[Communicator], None]
BLOCK_BYTES = 64 << 20
ALIGNMENT = 64


class BackgroundThread:
    """Runs tasks in the order given, which must be the same on all ranks. After a failure it runs no more."""

    def __init__(self, comm: Communicator) -> None:
        """Collective."""
        self._comm = comm.for_background()
        self._tasks: queue.Queue[Task | None] = queue.Queue()
        self._failure: Exception | None = None
        threading.Thread(target=self._work, name="saving", daemon=True).start()

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                if self._failure is None:
                    task(self._comm)
            except Exception as error:
                self._failure = error
                if not isinstance(error, MpitrainError):  # Only this rank knows of it.
                    self._comm.abort(f"rank {self._comm.rank} failed while saving: {error!r}")
            del task  # It may hold a copy of the state.
            self._tasks.task_done()

    def start(self, task: Task) -> None:
        self._tasks.put(task)

    @property
    def is_busy(self) -> bool:
        return self._tasks.unfinished_tasks > 0

    def join(self) -> None:
        """A task that hangs does so in a collective, where the watchdog sees it."""
        self._tasks.join()

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        self.join()
        self._tasks.put(None)
        self._comm.free()


class Snapshot:
    """A copy of a rank's part of a checkpoint. Its memory is kept, since fresh pages would double the time to copy."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []

    def take(self, pieces: Iterable[Piece]) -> list[Piece]:
        """The copies last until the next call."""
        spare, self._blocks = self._blocks, []
        free = np.empty(0, np.uint8)
        copies = []
        for name, box, start, values in pieces:
            if len(free) < values.nbytes:
                reusable = spare and len(spare[0]) >= values.nbytes
                free = spare.pop(0) if reusable else np.empty(max(BLOCK_BYTES, values.nbytes), np.uint8)
                self._blocks.append(free)
            copy = free[: values.nbytes].view(values.dtype)
            copy[:] = values
            copies.append((name, box, start, copy))
            free = free[values.nbytes + -values.nbytes % ALIGNMENT :]
        return copies
