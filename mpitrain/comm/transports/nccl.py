"""NCCL's communicators: one for a group's collectives, and one for each direction between two of its ranks."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm.buffers import Array, address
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
    """One communicator. Making it blocks until all its ranks do, so that happens on a thread of its own."""

    def __init__(self, memory: DeviceMemory, name: Any, size: int, rank: int) -> None:
        self.memory = memory
        self.name = name
        self.rank = rank
        self.handle: Any = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._make, args=(size,), name="mpitrain-nccl", daemon=True)
        self._thread.start()

    def is_made(self) -> bool:
        if self._thread.is_alive():
            return False
        if self._error:
            raise RuntimeError(f"NCCL could not start: {self._error}") from self._error
        return True

    def _make(self, size: int) -> None:
        try:
            self.memory.selected().use()
            self.handle = library().NcclCommunicator(size, self.name, self.rank)
            self._warm_up()
        except Exception as error:
            self._error = error

    def _warm_up(self) -> None:
        """Collectives need none: the agreement shows that all ranks are about to make their first one."""


class Ticket(NamedTuple):
    """What the fetching end of a transfer tells the other: on which link it travels, and as which in line."""

    name: Any
    turn: int


class Lane(Connection):
    """Carries transfers from its rank 0 to its rank 1.

    NCCL matches them by order, and one that waits holds up its communicator and its stream. So each direction has
    its own, and a transfer is launched only when both ends have come to it, in the order of the tickets.
    """

    def __init__(self, memory: DeviceMemory, name: Any, sends: bool) -> None:
        self._stream = memory.new_stream()
        self._tickets = itertools.count()
        self._launched = 0
        super().__init__(memory, name, size=2, rank=0 if sends else 1)

    def next_ticket(self) -> Ticket:
        return Ticket(self.name, next(self._tickets))

    def move(self, ticket: Ticket, x: Array, mark: Any) -> Steps:
        yield lambda: self.is_made() and self._launched == ticket.turn
        with self.memory.selected():
            if mark is not None:
                self._stream.wait_event(mark)
            self._launch(x)
        self._launched += 1
        yield self.memory.reached(self._stream)

    def _launch(self, x: Array) -> None:
        operation = self.handle.recv if self.rank else self.handle.send
        operation(address(x), x.nbytes, library().NCCL_UINT8, 1 - self.rank, self._stream.ptr)

    def _warm_up(self) -> None:
        """The first transfer connects the two ends, which blocks the host."""
        with self._stream:
            byte = self.memory.cupy.empty(1, np.uint8)
        self._launch(byte)
        self._stream.synchronize()


class Connections:
    """Those of one group, each made when it is first needed. Ranks are world ranks."""

    def __init__(self, rank: int) -> None:
        self.for_collectives: Connection | None = None
        self._rank = rank
        self._links: dict[tuple[int, int], Lane] = {}
        self._lock = threading.Lock()

    def link_from(self, peer: int, memory: DeviceMemory) -> Lane:
        if (peer, self._rank) not in self._links:
            self._links[peer, self._rank] = Lane(memory, library().get_unique_id(), sends=False)
        return self._links[peer, self._rank]

    def link_to(self, peer: int, memory: DeviceMemory, ticket: Ticket) -> Lane:
        if (self._rank, peer) not in self._links:
            self._links[self._rank, peer] = Lane(memory, ticket.name, sends=True)
        return self._links[self._rank, peer]

    def error(self) -> str | None:
        """NCCL tells of a broken network only when it is asked, and its kernels wait meanwhile."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            for connection in self._made():
                connection.handle.check_async_error()
        except RuntimeError as error:
            return f"NCCL failed: {error}"
        finally:
            self._lock.release()
        return None

    def abort(self) -> None:
        """Stops kernels that would wait for ever, unless their results have already been promised to a stream."""
        with self._lock:
            for connection in self._made():
                if not connection.memory.stream_ordered:
                    with contextlib.suppress(RuntimeError):
                        connection.handle.abort()
                    connection.handle = None

    def destroy(self) -> None:
        """Collective."""
        with self._lock:
            for connection in self._made():
                connection.handle.destroy()
                connection.handle = None

    def _made(self) -> Iterator[Connection]:
        """In the same order on all ranks."""
        links = [link for _, link in sorted(self._links.copy().items())]
        return (each for each in (self.for_collectives, *links) if each and each.handle is not None)
