"""Host and device memory behind one interface, so that an algorithm is written once for both."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm import mpi
from mpitrain.comm.buffers import Array
from mpitrain.comm.progress import Ready, Steps

NOT_READY = 600
"""cudaErrorNotReady"""


class HostMemory:
    def mark(self, wait: bool) -> Any:
        """Stands for the work that the caller has queued so far. Call it on the caller's thread."""
        return None

    def follow(self, mark: Any) -> Steps:
        """Puts all that this memory does from now on behind that work."""
        yield from ()

    def empty(self, count: int, dtype: Any) -> Array:
        return np.empty(count, dtype)

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Computes on arrays in this memory, in the order of the calls."""
        with np.errstate(all="ignore"):  # An overflow is the caller's to find in the result.
            return function(*arguments, **options)

    def send(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        """`through` starts an MPI transfer of a buffer of bytes."""
        yield through(piece)

    def receive(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        yield through(piece)


class Queued(NamedTuple):
    """A collective that the host has left to the GPU."""

    what: str
    event: Any
    since: float


class DeviceMemory(HostMemory):
    """One GPU. Work goes to a stream of its own, and is polled, so the caller's stream is never held up."""

    def __init__(self, index: int) -> None:
        import cupy

        self.cupy = cupy
        self.index = index
        self.direct = False
        """Whether MPI takes device pointers."""
        self.stream_ordered = False
        """Whether streams wait for each other, where otherwise the host would wait for them."""
        self.half_sums = False
        """Whether NCCL may add 16-bit floats as they are."""
        self.stream = self.new_stream()
        self._queued: deque[Queued] = deque()

    def new_stream(self) -> Any:
        with self.selected():
            return self.cupy.cuda.Stream(non_blocking=True)

    def selected(self) -> Any:
        return self.cupy.cuda.Device(self.index)

    def select(self) -> None:
        """Makes this the calling thread's GPU. A thread starts on GPU 0, which may be another rank's."""
        with contextlib.suppress(RuntimeError):  # A fault must not end the watchdog; the waiting call reports it.
            self.selected().use()

    def mark(self, wait: bool) -> Any:
        with self.selected() as device:
            if wait and not self.stream_ordered:
                device.synchronize()  # Nothing would overlap anyway, and this covers every stream.
                return None
            return self.cupy.cuda.get_current_stream().record()

    def follow(self, mark: Any) -> Steps:
        if mark is None:
            return
        if self.stream_ordered:
            with self.selected():
                self.stream.wait_event(mark)
        else:
            yield lambda: self._has_happened(mark)

    def finish(self, what: str) -> Steps:
        """Ends a collective. Gives the event for `hand_over`, unless the host has waited for it."""
        if not self.stream_ordered:
            yield self.reached(self.stream)
            return None
        with self.selected():
            event = self.stream.record()
        self._queued.append(Queued(what, event, time.monotonic()))
        return event

    def hand_over(self, event: Any) -> None:
        """Puts the caller's current stream behind a collective."""
        if event is not None:
            with self.selected():
                self.cupy.cuda.get_current_stream().wait_event(event)

    def oldest_unfinished(self) -> Queued | None:
        """For the watchdog, since no thread of the host waits for these."""
        with contextlib.suppress(RuntimeError):  # After a fault, the caller's next call to CUDA reports it.
            while self._queued:
                if not self._has_happened(self._queued[0].event):
                    return self._queued[0]
                self._queued.popleft()
        return None

    def empty(self, count: int, dtype: Any) -> Array:
        return self.run(self.cupy.empty, count, dtype)

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._on_own_stream():
            return function(*arguments, **options)

    def download(self, x: Array) -> Steps:
        staged = self.pinned_like(x)
        self.run(x.get, stream=self.stream, out=staged, blocking=False)
        yield self.reached(self.stream)
        return staged

    def upload(self, out: Array, staged: np.ndarray) -> Steps:
        self.run(out.set, staged, stream=self.stream)
        yield self.reached(self.stream)

    def send(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        if self.direct:
            yield self.reached(self.stream)  # MPI knows nothing of streams.
            yield through(self._pointer(piece))
        else:
            yield through((yield from self.download(piece)))

    def receive(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        if self.direct:
            yield self.reached(self.stream)
            yield through(self._pointer(piece))
        else:
            staged = self.pinned_like(piece)
            yield through(staged)
            yield from self.upload(piece, staged)

    def reached(self, stream: Any) -> Ready:
        """Holds once the stream has come this far."""
        with self.selected():
            event = stream.record()
        return lambda: self._has_happened(event)

    def _has_happened(self, event: Any) -> bool:
        """After a GPU fault, `Event.done` would stay false for ever."""
        runtime = self.cupy.cuda.runtime
        if (status := runtime.eventQuery(event.ptr)) not in (0, NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return status == 0

    def pinned_like(self, x: Array) -> np.ndarray:
        with self.selected():
            memory = self.cupy.cuda.alloc_pinned_memory(max(x.nbytes, 1))
        return np.frombuffer(memory, np.uint8, x.nbytes).view(x.dtype)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with self.selected():
            callers = self.cupy.cuda.get_current_stream()
            try:
                with self.stream:
                    yield
            finally:  # Leaving `with` forgets a stream that was made current by `use`.
                if self.cupy.cuda.get_current_stream().ptr != callers.ptr:
                    callers.use()

    def _pointer(self, piece: Array) -> Any:
        return mpi.buffer.fromaddress(piece.data.ptr, piece.nbytes)
