"""Host and device memory behind one interface, so that an algorithm is written once for both."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpitrain.comm import mpi
from mpitrain.comm.buffers import Array
from mpitrain.comm.progress import Ready, Steps

NOT_READY = 600  # cudaErrorNotReady


class HostMemory:
    def produced(self, wait: bool) -> Ready | None:
        """Holds once the work that the caller has queued so far is done. Call it on the caller's thread."""
        return None

    def empty(self, count: int, dtype: Any) -> Array:
        return np.empty(count, dtype)

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Steps:
        """Computes on arrays in this memory, and finishes when the result is there."""
        yield from ()
        with np.errstate(all="ignore"):  # an overflow is the caller's to find in the result
            return function(*arguments, **options)

    def send(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        """`through` starts an MPI transfer of a buffer of bytes."""
        yield through(piece)

    def receive(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        yield through(piece)


class DeviceMemory(HostMemory):
    """One GPU. Work goes to a stream of its own, and is polled, so the caller's stream is never held up."""

    def __init__(self, index: int) -> None:
        import cupy

        self.cupy, self.index = cupy, index
        self.direct = False  # whether MPI takes device pointers
        with cupy.cuda.Device(index):
            self.stream = cupy.cuda.Stream(non_blocking=True)

    def select(self) -> None:
        """Makes this the calling thread's GPU. A thread starts on GPU 0, which may be another rank's."""
        with contextlib.suppress(RuntimeError):  # a fault must not end the watchdog; the waiting call reports it
            self.cupy.cuda.Device(self.index).use()

    def produced(self, wait: bool) -> Ready | None:
        with self.cupy.cuda.Device(self.index) as device:
            if wait:
                device.synchronize()  # nothing would overlap anyway, and this covers every stream
                return None
            return self._reached(self.cupy.cuda.get_current_stream())

    def empty(self, count: int, dtype: Any) -> Array:
        with self._on_own_stream():
            return self.cupy.empty(count, dtype)

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Steps:
        with self._on_own_stream():
            result = function(*arguments, **options)
            finished = self._reached(self.stream)
        yield finished
        return result

    def pinned_like(self, x: Array) -> np.ndarray:
        with self.cupy.cuda.Device(self.index):
            return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(x.nbytes), x.dtype, x.size)

    def download(self, x: Array) -> Steps:
        staged = self.pinned_like(x)
        yield from self.run(lambda: x.get(stream=self.stream, out=staged, blocking=False))
        return staged

    def upload(self, out: Array, staged: np.ndarray) -> Steps:
        yield from self.run(lambda: out.set(staged, stream=self.stream))

    def send(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        yield through(self._pointer(piece) if self.direct else (yield from self.download(piece)))

    def receive(self, piece: Array, through: Callable[[Any], Ready]) -> Steps:
        if self.direct:
            yield through(self._pointer(piece))
        else:
            staged = self.pinned_like(piece)
            yield through(staged)
            yield from self.upload(piece, staged)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with self.cupy.cuda.Device(self.index):
            callers = self.cupy.cuda.get_current_stream()
            try:
                with self.stream:
                    yield
            finally:  # leaving `with` forgets a stream that was made current by `use`
                if self.cupy.cuda.get_current_stream().ptr != callers.ptr:
                    callers.use()

    def _reached(self, stream: Any) -> Ready:
        """Holds once the stream has come this far. After a GPU fault, `Event.done` would stay false for ever."""
        runtime, event = self.cupy.cuda.runtime, stream.record()

        def ready() -> bool:
            if (status := runtime.eventQuery(event.ptr)) not in (0, NOT_READY):
                raise runtime.CUDARuntimeError(status)
            return status == 0

        return ready

    def _pointer(self, piece: Array) -> Any:
        return mpi.buffer.fromaddress(piece.data.ptr, piece.nbytes)
