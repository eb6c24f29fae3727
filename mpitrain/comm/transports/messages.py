"""MPI's point-to-point messages, and the count of all that this process sends."""

import time
from typing import Any

from mpitrain.comm import mpi
from mpitrain.comm.progress import ProgressEngine, Ready
from mpitrain.comm.selection import Traffic


class Messages:
    """A `handle` is one of MPI's own communicators, and a `buffer` holds bytes."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.engine = engine
        self._count = 0
        self._bytes = 0
        self._sends: list[Any] = []

    def traffic(self) -> Traffic:
        return Traffic(self._count, self._bytes)

    def count(self, nbytes: int) -> None:
        self._count += 1
        self._bytes += nbytes

    def send(self, handle: Any, buffer: Any, peer: int, tag: int) -> Ready:
        self.count(len(buffer))
        request = handle.Isend(buffer, peer, tag)
        self._sends = [*filter(None, self._sends), request]
        return self.engine.track(request)

    def receive(self, handle: Any, buffer: Any, peer: int, tag: int) -> Ready:
        return self.engine.track(handle.Irecv(buffer, peer, tag))

    def drain(self, world: Any, others: list[Any]) -> None:
        """Collective. Takes in what nobody has received: MPICH crashes if it ends with a send under way."""
        handles = [world, *others]
        while not mpi.Request.Testall(self._sends):
            _discard(handles)
        all_sent = world.Ibarrier()
        while not all_sent.Test():
            _discard(handles)


def _discard(handles: list[Any]) -> None:
    status = mpi.Status()
    for handle in handles:
        if message := handle.Improbe(status=status):
            message.Recv(bytearray(status.count))
            return
    time.sleep(1e-4)
