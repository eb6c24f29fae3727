"""NCCL on an emulated card and MPI's messages, for any set of ranks.

It is as unkind as NCCL's manual allows. Making a communicator blocks until all its ranks do. Operations are matched by
their order alone. A card runs its launches one at a time, whatever their communicators and streams, and each ends only
once all its peers have begun it. So ranks that launch in different orders deadlock, which is reported after a while.
"""

import collections
import itertools
import threading
import time

import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
import numpy as np

from mpitrain.comm import mpi
from tests.kernels.emulator.elementwise import at

TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
OPERATIONS = {"NCCL_SUM": np.add, "NCCL_MAX": np.maximum, "NCCL_MIN": np.minimum}

_numbers = itertools.count()


class Nccl:
    """Stands for `cupy.cuda.nccl`, whose constants it has. Collective over the world."""

    available = True
    patience = 100
    """The seconds after which a launch that has begun and not ended counts as a deadlock."""

    def __init__(self, card):
        from cupy.cuda import nccl

        vars(self).update({name: value for name, value in vars(nccl).items() if name.startswith("NCCL_")})
        self.types = {getattr(self, f"NCCL_{name.upper()}"): np.dtype(name) for name in TYPES}
        self.operations = {getattr(self, name): function for name, function in OPERATIONS.items()}
        self.card = card
        self.world = mpi.COMM_WORLD.Dup()
        self.launched = self.bytes_given = self.live = 0
        self.async_error = None
        self.last_launch = None
        self.thread = threading.local()
        self.sends = []

    def get_unique_id(self):
        """Where the ranks meet, and a tag that no other communicator has."""
        return self.world.rank, 3 * (next(_numbers) * self.world.size + self.world.rank)

    def groupStart(self):
        self.thread.grouped = []

    def groupEnd(self):
        if grouped := vars(self.thread).pop("grouped"):
            [stream] = {stream for stream, _ in grouped}
            self.launch(stream, [work for _, work in grouped])

    def NcclCommunicator(self, size, name, rank):
        return NcclCommunicator(self, size, name, rank)

    def launch(self, stream, works):
        """Each work is a generator, which yields for as long as it has to wait."""
        steps = self._all_at_once(works)
        with self.card.lock:
            self.launched += 1
            if self.last_launch:
                self.card.follow(stream, self.last_launch)
            self.card.enqueue(stream, lambda: next(steps, True))
            self.last_launch = self.card.mark(stream)

    def _all_at_once(self, works):
        deadline = time.monotonic() + self.patience
        while works := [work for work in works if next(work, "done") != "done"]:
            if time.monotonic() > deadline:
                self.async_error = f"a deadlock in {works[0].__name__}: its peers are in other calls"
                return
            yield False


class NcclCommunicator:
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
        self._collective(stream, source, target, count, dtype, self.nccl.operations[op].reduce)

    def allGather(self, source, target, count, dtype, stream):
        self._collective(stream, source, target, count, dtype, lambda rows: rows)

    def broadcast(self, source, target, count, dtype, root, stream):
        self._collective(stream, source, target, count, dtype, lambda rows: rows[root])

    def reduce(self, source, target, count, dtype, op, root, stream):
        reduce, wanted = self.nccl.operations[op].reduce, count * (self.rank == root)
        self._collective(stream, source, target, count, dtype, lambda rows: reduce(rows)[:wanted])

    def reduceScatter(self, source, target, count, dtype, op, stream):
        reduce, size = self.nccl.operations[op].reduce, len(self.members)
        self._collective(
            stream, source, target, count * size, dtype, lambda rows: reduce(rows).reshape(size, -1)[self.rank]
        )

    def send(self, source, count, dtype, peer, stream):
        def send(number):
            self._send(peer, number, self._view(source, count, dtype))
            yield from self._receive(peer, ("received", number))

        self.sent[peer] += 1
        self._launch(stream, send(self.sent[peer]))

    def recv(self, target, count, dtype, peer, stream):
        def recv(number):
            if (values := (yield from self._receive(peer, number))) is not None:
                out = self._view(target, count, dtype)
                assert len(values) == out.nbytes, "a send was matched with another's receive"
                out[:] = np.frombuffer(values, out.dtype)
                self._send(peer, ("received", number), np.empty(0))

        self.received[peer] += 1
        self._launch(stream, recv(self.received[peer]))

    def check_async_error(self):
        if self.nccl.async_error:
            raise RuntimeError(self.nccl.async_error)

    def abort(self):
        self.aborted = True
        self.nccl.live -= 1

    def destroy(self):
        self.nccl.live -= 1

    def _view(self, pointer, count, dtype):
        return np.frombuffer(at(pointer, count * self.nccl.types[dtype].itemsize), self.nccl.types[dtype])

    def _collective(self, stream, source, target, count, dtype, result):
        own = self._view(source, count, dtype)

        def collective(key):
            for peer in self.members:
                self._send(peer, key, own)
            rows = []
            for peer in sorted(self.members):
                rows.append((yield from self._receive(peer, key)))
            if not self.aborted:
                values = result(np.array([np.frombuffer(row, own.dtype) for row in rows])).astype(own.dtype)
                self._view(target, values.size, dtype)[:] = values.reshape(-1)

        self.sent["all"] += 1
        self.nccl.bytes_given += own.nbytes
        self._launch(stream, collective(("all", self.sent["all"])))

    def _launch(self, stream, work):
        if hasattr(self.nccl.thread, "grouped"):
            self.nccl.thread.grouped.append((stream, work))
        else:
            self.nccl.launch(stream, [work])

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
