"""Drives operations forward: on the thread that waits for one, and on a thread of its own while none does.

An operation is a generator that yields a condition whenever it has to wait, and is resumed once that holds.
No step blocks, so operations on any number of communicators cannot hold each other up.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol

from mpitrain.comm import mpi

Ready = Callable[[], object]
Steps = Generator[Ready, None, Any]

SPIN_SECONDS = 500e-6  # a waiter polls this long without a pause; later naps grow with the wait
LONGEST_NAP = 1e-3
POLLING_GAP = 1.0  # calls of `done` that follow each other this closely count as one wait


def at_once() -> bool:
    """Yielded inside long work, to give other operations a turn."""
    return True


def interleave(jobs: Iterable[Steps], depth: int) -> Steps:
    """Runs `depth` jobs at a time, starting them in order."""
    queue = iter(jobs)
    running: dict[Steps, Ready] = {}
    while True:
        for job, ready in list(running.items()):
            if ready():
                if following := next(job, None):
                    running[job] = following
                else:
                    del running[job]
        for job in itertools.islice(queue, depth - len(running)):
            running[job] = next(job, at_once)
        if not running:
            return
        yield lambda: any(ready() for ready in running.values())


class _Blocking:
    """A blocking call, which the thread that waits for the operation makes outside the engine's lock."""

    def __init__(self, function: Callable[..., Any], arguments: tuple) -> None:
        self.function, self.arguments = function, arguments
        self.made = False
        self.result: Any = None
        self.error: Exception | None = None

    def __call__(self) -> bool:
        return self.made


def blocking(function: Callable[..., Any], *arguments: Any) -> Steps:
    """Safe only in a collective that all ranks have entered and wait for."""
    call = _Blocking(function, arguments)
    yield call
    if call.error:
        raise call.error
    return call.result


class Owner(Protocol):
    """What the engine and the watchdog need of the group that an operation belongs to."""

    engine: ProgressEngine
    context: str
    rank: int
    members: list[int]
    background: bool
    waited_seconds: float

    def check_usable(self) -> None: ...

    def on_failure(self, pending: Pending, error: BaseException) -> None: ...

    def fail(self, reason: str) -> None: ...


class Pending:
    """An operation under way. Its buffers must be left alone until it has finished."""

    def __init__(
        self, group: Owner, steps: Steps | None, what: str = "", number: int = 0, peer: int | None = None
    ) -> None:
        self.group = group
        self.steps = steps
        self.ready: Ready = at_once
        self.result: Any = None
        self.error: BaseException | None = None
        # For the watchdog: a collective has a number in its group, and a transfer has a peer.
        self.what, self.number, self.peer = what, number, peer
        self.awaited_since = self.polled_at = -math.inf
        self.thread = 0
        self.hand_over: Callable[[Any], None] | None = None
        """Takes the result on the thread that learns that the operation has finished."""

    def finished(self) -> bool:
        return self.steps is None

    def is_inside_mpi(self) -> bool:
        """Whether its thread is in a blocking call, where no error can reach it."""
        return type(self.ready) is _Blocking

    def done(self) -> bool:
        """Whether it has finished, without blocking. Raises its error if it has failed."""
        if self.steps is not None:
            self.group.engine.poll(self)
        if self.steps is not None:
            return False
        self.wait()
        return True

    def wait(self) -> None:
        """Blocks until it has finished. Raises its error if it has failed."""
        if self.steps is not None:
            self.group.engine.wait(self)
        if self.error:
            raise self.error
        if self.hand_over:
            self.hand_over(self.result)


class ProgressEngine:
    def __init__(self, crowded: bool) -> None:
        self.crowded = crowded  # more ranks than cores: the awaited rank may need this one's
        self.lock = threading.RLock()
        self.operations: list[Pending] = []
        self.on_completion: Callable[[], None] = lambda: None
        self.select_gpu: Callable[[], None] = lambda: None  # for all threads but the main one, before they drive MPI
        self._requests: list[Any] = []
        self._test_some = mpi.Request.Testsome
        self._tested_at = 0.0
        self._callers: list[None] = []  # a count that needs no lock; the thread stands back while it is not 0
        self._wanted = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._progress, name="mpitrain-progress", daemon=True)
        self._thread.start()

    def track(self, request: Any) -> Ready:
        """One MPI call tests all tracked requests, and empties those that have completed."""
        self._requests.append(request)
        return lambda: not request

    def start(self, pending: Pending, wait: bool) -> Pending:
        """Takes the operation's first step, and all the others too if `wait`."""
        began = time.monotonic()
        if pending.group.background:
            self.select_gpu()
        self._callers.append(None)
        try:
            with self.lock:
                pending.group.check_usable()
                self.operations.append(pending)
                self._step(pending)
            if wait:
                self._drive(pending, began)
        finally:
            self._leave()
        if pending.error:
            raise pending.error
        if wait and pending.hand_over:
            pending.hand_over(pending.result)
        return pending

    def wait(self, pending: Pending) -> None:
        self._callers.append(None)
        try:
            self._drive(pending, time.monotonic())
        finally:
            self._leave()

    def poll(self, pending: Pending) -> None:
        now = time.monotonic()
        if now - pending.polled_at > POLLING_GAP:
            pending.awaited_since = now
            pending.thread = threading.get_ident()
        pending.polled_at = max(pending.polled_at, now)
        self.nudge()

    def nudge(self) -> None:
        """One sweep, unless another thread is at it."""
        if self.lock.acquire(blocking=False):
            try:
                self.sweep()
            finally:
                self.lock.release()

    def fail(self, group: Owner, error: BaseException) -> None:
        with self.lock:
            for pending in [pending for pending in self.operations if pending.group is group]:
                self._finish(pending, error)

    def stop(self) -> None:
        self._stopped = True
        self._wanted.set()
        self._thread.join()

    def sweep(self) -> bool:
        """Takes one step of each operation that can take one. Says whether anything moved."""
        moved = False
        with self.lock:
            for pending in tuple(self.operations):
                moved |= self._step(pending)
            now = time.monotonic()
            if not moved or now - self._tested_at > LONGEST_NAP:
                self._tested_at = now
                if self._test_some(self._requests):
                    self._requests = [request for request in self._requests if request]
                    self.on_completion()
                    moved = True
        return moved

    def _step(self, pending: Pending) -> bool:
        try:
            if pending.steps is None or not pending.ready():
                return False
            pending.ready = next(pending.steps)
        except StopIteration as end:
            pending.result = end.value
            self._finish(pending, None)
        except BaseException as error:
            self._finish(pending, error)
            pending.group.on_failure(pending, error)
            if not isinstance(error, Exception):
                raise
        return True

    def _finish(self, pending: Pending, error: BaseException | None) -> None:
        self.operations.remove(pending)
        pending.error, pending.ready = error, at_once
        pending.steps = None  # last, since other threads read it; this also lets go of the buffers

    def _drive(self, pending: Pending, began: float) -> None:
        pending.awaited_since = moved_at = began
        pending.polled_at = math.inf
        pending.thread = threading.get_ident()
        spin_seconds = 0.0 if pending.group.background else SPIN_SECONDS
        try:
            while pending.steps is not None:
                if type(pending.ready) is _Blocking and not pending.ready.made:
                    self._make(pending.ready)
                if self.sweep():
                    moved_at = time.monotonic()
                elif (idle := time.monotonic() - moved_at) > spin_seconds:
                    time.sleep(min(idle / 16, LONGEST_NAP))
                elif self.crowded:
                    os.sched_yield()
        finally:
            pending.polled_at = -math.inf
            pending.group.waited_seconds += time.monotonic() - began

    def _make(self, call: _Blocking) -> None:
        self._leave(own=1)
        try:
            call.result = call.function(*call.arguments)
        except Exception as error:
            call.error = error
        finally:
            self._callers.append(None)
            call.made = True

    def _leave(self, own: int = 0) -> None:
        self._callers.pop()
        if len(self.operations) > own and not self._wanted.is_set():
            self._wanted.set()

    def _progress(self) -> None:
        """Never spins: this thread usually shares a core with the computation that it serves."""
        while not self._stopped:
            self._wanted.wait()
            self._wanted.clear()
            moved_at = time.monotonic()
            while self.operations and not self._callers and not self._stopped:
                self.select_gpu()
                if self.sweep():
                    moved_at = time.monotonic()
                else:
                    time.sleep(min(2e-4 + (time.monotonic() - moved_at) / 16, 2 * LONGEST_NAP))
