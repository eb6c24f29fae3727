"""NCCL's communicators. They carry collectives alone, which all ranks launch in one order."""

import contextlib
import threading
from typing import Any

from mpitrain.comm.progress import Steps
from mpitrain.comm.transports.memory import DeviceMemory


def library() -> Any:
    from cupy.cuda import nccl

    return nccl


def is_installed() -> bool:
    try:
        return bool(library().available)
    except ImportError:
        return False


class Connection:
    """A group's communicator, made when it is first needed."""

    def __init__(self) -> None:
        self.memory: DeviceMemory | None = None
        self.handle: Any = None
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def open(self, memory: DeviceMemory, name: Any, size: int, rank: int) -> Steps:
        """Making it blocks until all its ranks do, so that happens on a thread of its own."""

        def make() -> None:
            try:
                memory.selected().use()
                self.handle = library().NcclCommunicator(size, name, rank)
            except Exception as error:
                self._error = error

        self.memory = memory
        thread = threading.Thread(target=make, name="mpitrain-nccl", daemon=True)
        thread.start()
        yield lambda: not thread.is_alive()
        if self._error:
            raise RuntimeError(f"NCCL could not start: {self._error}") from self._error

    def error(self) -> str | None:
        """NCCL tells of a broken network only when it is asked, and its kernels wait meanwhile."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self.handle:
                self.handle.check_async_error()
        except RuntimeError as error:
            return f"NCCL failed: {error}"
        finally:
            self._lock.release()
        return None

    def abort(self) -> None:
        """Stops kernels that would wait for ever, unless their results have already been promised to a stream."""
        with self._lock:
            if self.handle and self.memory and not self.memory.stream_ordered:
                with contextlib.suppress(RuntimeError):
                    self.handle.abort()
                self.handle = None

    def destroy(self) -> None:
        """Collective."""
        with self._lock:
            if self.handle:
                self.handle.destroy()
                self.handle = None
