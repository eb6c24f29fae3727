"""Rank 0 writes the metrics on a thread, so that no step waits for the file system."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from mpitrain.errors import MpitrainError
from mpitrain.run.records import Record
from mpitrain.run.tensorboard import EventWriter
from mpitrain.system.files import writing

CLOSE_SECONDS = 30.0


class MetricsLog:
    """`confirm_lock` raises if the run's folder is no longer this job's. After any failure, nothing is written."""

    def __init__(self, path: Path, events: EventWriter | None, confirm_lock: Callable[[], None]) -> None:
        self.failure: Exception | None = None
        self._path = path
        self._events = events
        self._confirm_lock = confirm_lock
        self._file = path.open("a")
        self._queue: queue.SimpleQueue[Record | threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="metrics", daemon=True)
        self._thread.start()

    def append(self, record: Record) -> None:
        self._queue.put(record)

    def flush(self) -> None:
        """Returns once all that was appended is on the disk, or raises what went wrong."""
        done = threading.Event()
        self._queue.put(done)
        done.wait()
        if isinstance(self.failure, MpitrainError):
            raise self.failure
        if self.failure:
            raise MpitrainError(f"cannot write {self._path}: {self.failure}") from self.failure

    def close(self) -> None:
        """It waits only so long: a job that is failing must end even if the file system hangs."""
        self._queue.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _work(self) -> None:
        while (item := self._queue.get()) is not None:
            try:
                if not self.failure:
                    self._write(item)
            except Exception as error:
                self.failure = error
            if isinstance(item, threading.Event):
                item.set()
        with contextlib.suppress(OSError):  # `flush` has reported it.
            self._file.close()
        if self._events:
            self._events.close()

    def _write(self, item: Record | threading.Event) -> None:
        self._confirm_lock()
        with writing(self._path):
            if isinstance(item, threading.Event):
                os.fsync(self._file.fileno())
                return
            self._file.write(json.dumps(item) + "\n")
            self._file.flush()
        if self._events:
            self._events.log(item)
