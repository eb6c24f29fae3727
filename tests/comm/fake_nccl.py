"""NCCL on host memory and MPI messages, for any set of ranks.

As in the real one, making a communicator blocks until all its ranks do, operations are matched by their order
alone, and one that waits holds up its stream. `enqueue(stream, work)` puts a generator on the stream with that
pointer; it yields for as long as it has to wait.
"""

import collections
import ctypes
import itertools
import threading
import time

import ml_dtypes
import numpy as np

from mpitrain.comm import mpi

_numbers = itertools.count()


def _at(pointer, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(pointer), dtype)


class Nccl:
    """Collective over the world."""

    available = True
    NCCL_SUM, NCCL_MAX, NCCL_MIN = np.add, np.maximum, np.minimum
    NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32 = "i1", "u1", "i4", "u4"
    NCCL_INT64, NCCL_UINT64, NCCL_FLOAT32, NCCL_FLOAT64 = "i8", "u8", "f4", "f8"
    NCCL_FLOAT16, NCCL_BFLOAT16 = "f2", ml_dtypes.bfloat16

    def __init__(self, enqueue):
        self.enqueue = enqueue
        self.world = mpi.COMM_WORLD.Dup()
        self.launched = 0
        self.bytes_given = 0
        self.live = 0
        self.async_error = None
        self.thread = threading.local()
        self.sends = []

    def get_unique_id(self):
        """Where the ranks meet, and a tag that no other communicator has."""
        return self.world.rank, 3 * (next(_numbers) * self.world.size + self.world.rank)

    def groupStart(self):
        self.thread.grouped = []

    def groupEnd(self):
        grouped = vars(self.thread).pop("grouped")
        self.launched += 1
        if grouped:
            self.enqueue(grouped[0][0], self._all_at_once([work for _, work in grouped]))

    def NcclCommunicator(self, size, name, rank):
        return Communicator(self, size, name, rank)

    def _all_at_once(self, works):
        while works := [work for work in works if next(work, "done") != "done"]:
            yield


class Communicator:
    def __init__(self, nccl, size, name, rank):
        self.nccl, self.rank = nccl, rank
        self.aborted = False
        self.arrived = collections.defaultdict(dict)
        self.sent, self.received = collections.Counter(), collections.Counter()
        host, self.tag = name
        world = nccl.world
        nccl.sends.append(world.isend((rank, world.rank), host, self.tag + 1))
        if world.rank == host:
            members = dict(self._await(mpi.ANY_SOURCE, self.tag + 1) for _ in range(size))
            nccl.sends += [world.isend(members, member, self.tag + 2) for member in members.values()]
        self.members = self._await(host, self.tag + 2)
        assert sorted(self.members) == list(range(size))
        nccl.live += 1

    def allReduce(self, source, target, count, dtype, op, stream):
        self._collective(stream, source, target, count, dtype, op.reduce)

    def allGather(self, source, target, count, dtype, stream):
        self._collective(stream, source, target, count, dtype, lambda rows: rows)

    def broadcast(self, source, target, count, dtype, root, stream):
        self._collective(stream, source, target, count, dtype, lambda rows: rows[root])

    def reduce(self, source, target, count, dtype, op, root, stream):
        self._collective(
            stream, source, target, count, dtype, lambda rows: op.reduce(rows)[: count * (self.rank == root)]
        )

    def reduceScatter(self, source, target, count, dtype, op, stream):
        size = len(self.members)
        self._collective(
            stream, source, target, count * size, dtype, lambda rows: op.reduce(rows).reshape(size, -1)[self.rank]
        )

    def send(self, source, count, dtype, peer, stream):
        def work(number):
            self._send(peer, number, _at(source, count, dtype))
            yield from self._receive(peer, ("received", number))

        self.sent[peer] += 1
        self._launch(stream, work(self.sent[peer]))

    def recv(self, target, count, dtype, peer, stream):
        def work(number):
            if (values := (yield from self._receive(peer, number))) is not None:
                assert len(values) == count * np.dtype(dtype).itemsize, "a send was matched with another's receive"
                _at(target, count, dtype)[:] = np.frombuffer(values, dtype)
                self._send(peer, ("received", number), np.empty(0))

        self.received[peer] += 1
        self._launch(stream, work(self.received[peer]))

    def check_async_error(self):
        if self.nccl.async_error:
            raise RuntimeError(self.nccl.async_error)

    def abort(self):
        self.aborted = True
        self.nccl.live -= 1

    def destroy(self):
        self.nccl.live -= 1

    def _collective(self, stream, source, target, count, dtype, result):
        def work(key):
            for peer in self.members:
                self._send(peer, key, _at(source, count, dtype))
            rows = []
            for peer in sorted(self.members):
                rows.append((yield from self._receive(peer, key)))
            if not self.aborted:
                values = result(np.array([np.frombuffer(row, dtype) for row in rows])).astype(dtype)
                _at(target, values.size, dtype)[:] = values.reshape(-1)

        self.sent["all"] += 1
        self.nccl.bytes_given += count * np.dtype(dtype).itemsize
        self._launch(stream, work(("all", self.sent["all"])))

    def _launch(self, stream, work):
        if hasattr(self.nccl.thread, "grouped"):
            self.nccl.thread.grouped.append((stream, work))
        else:
            self.nccl.launched += 1
            self.nccl.enqueue(stream, work)

    def _send(self, peer, key, values):
        self.nccl.sends.append(self.nccl.world.isend((key, values.tobytes()), self.members[peer], self.tag))

    def _receive(self, peer, key):
        while key not in self.arrived[peer] and not self.aborted:
            if message := self.nccl.world.improbe(self.members[peer], self.tag):
                request = message.irecv()
                while not (outcome := request.test())[0]:
                    if self.aborted:
                        return None
                    yield
                self.arrived[peer].update([outcome[1]])
            else:
                yield
        return self.arrived[peer].pop(key, None)

    def _await(self, source, tag):
        while not (message := self.nccl.world.improbe(source, tag)):
            time.sleep(0.001)
        return message.recv()
