"""The public face of the library: checks arguments, and hands the work to the engine."""

from __future__ import annotations

import functools
import operator
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from mpitrain.comm import buffers, device_path, files, runtime, selection, splitting
from mpitrain.comm.algorithms import dispatch, objects
from mpitrain.comm.buffers import Array, Edges, describe, flat
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import Call, Group
from mpitrain.comm.progress import Pending, Steps, blocking
from mpitrain.comm.transports import mailbox

T = TypeVar("T")
Counts = Sequence[int] | None


class Communicator:
    """A group of ranks. Get one from `world()` or `split`; docs/communicator.md describes every call."""

    def __init__(self, group: Group, algorithm: str = "auto", agreement: bool = True) -> None:
        self._group = group
        self.algorithm = algorithm
        self.agreement = agreement
        self.rank = group.rank
        self.size = group.size
        self.hosts: list[str] = group.topology.hosts.tolist()
        self.local_rank = group.local_rank
        self.local_size = len(group.neighbours)
        self.node_count = group.topology.node_count
        self.ranks_per_node = int(group.topology.node_sizes.max())
        """The fullest node has this many."""
        self.shares_memory = group.window is not None
        """Whether the ranks of each node pass data through shared memory."""
        self._messages: Counter[tuple[bool, int]] = Counter()

    @property
    def waited_seconds(self) -> float:
        """How long callers have been blocked in this communicator."""
        return self._group.waited_seconds

    def all_reduce(self, x: Array, op: str = "sum", wait: bool = True) -> Pending:
        """In place. `op` is sum, mean, max or min. Every rank gets the same bits."""
        x = flat(x, written=True)
        buffers.check_reduction(op, x.dtype)
        return self._start(f"all_reduce ({op})", x, wait, lambda call: dispatch.all_reduce(call, x, op))

    def reduce(self, x: Array, op: str = "sum", root: int = 0, wait: bool = True) -> Pending:
        """In place on the root; the other ranks' arrays are left as they are."""
        root = self._check_rank(root)
        x = flat(x, written=self.rank == root)
        buffers.check_reduction(op, x.dtype)
        out = x if self.rank == root else np.empty_like(x, shape=0)
        edges = buffers.root_edges(x.size, self.size, root)
        what = f"reduce ({op}, root {root})"
        return self._start(what, x, wait, lambda call: dispatch.reduce_scatter(call, out, x, edges, op))

    def broadcast(self, x: Array, root: int = 0, wait: bool = True) -> Pending:
        root = self._check_rank(root)
        x = flat(x, written=self.rank != root)
        return self._start(f"broadcast (root {root})", x, wait, lambda call: dispatch.broadcast(call, x, root))

    def all_gather(self, out: Array, x: Array, counts: Counts = None, wait: bool = True) -> Pending:
        """Joins every rank's `x` in `out`. `x` may be this rank's share of `out`."""
        out, x = buffers.flat_pair(out, x)
        what, edges = self._shares("all_gather", out, x, counts)
        if self.size == 1:
            buffers.copy(out, x)
        return self._start(what, out, wait, lambda call: dispatch.all_gather(call, out, x, edges))

    def reduce_scatter(
        self, out: Array, x: Array, op: str = "sum", counts: Counts = None, wait: bool = True
    ) -> Pending:
        """Puts this rank's share of the reduced `x` in `out`, which may be that share of `x`."""
        out, x = buffers.flat_pair(out, x)
        buffers.check_reduction(op, x.dtype)
        what, edges = self._shares(f"reduce_scatter ({op})", x, out, counts)
        if buffers.overlap(out, x) and buffers.address(out) != buffers.address(x) + edges[self.rank] * x.itemsize:
            raise CommError("the output of reduce_scatter must be this rank's share of the input, or lie apart")
        if self.size == 1:
            buffers.copy(out, x)
        return self._start(what, x, wait, lambda call: dispatch.reduce_scatter(call, out, x, edges, op))

    def all_to_all(self, out: Array, x: Array, wait: bool = True) -> Pending:
        """Block r of `out` is this rank's block of rank r's `x`."""
        out, x = buffers.flat_pair(out, x)
        if out.size != x.size or x.size % self.size:
            self._refuse(f"all_to_all of {x.size} elements into {out.size}; both must be {self.size} equal blocks")
        if self.size == 1:
            buffers.copy(out, x)
        return self._start("all_to_all", x, wait, lambda call: dispatch.all_to_all(call, out, x))

    def barrier(self, wait: bool = True) -> Pending:
        return self._group.start("barrier", dispatch.barrier, wait)

    def post(self, key: Hashable, x: Array, to: int) -> Pending:
        """Offers `x` to one rank. It finishes once that rank has fetched it, which frees the key."""
        return self._transfer(True, "keys", key, x, to, wait=False)

    def fetch(self, key: Hashable, out: Array, source: int) -> Pending:
        """Fills `out` with what `source` posts, or has posted, under this key."""
        return self._transfer(False, "keys", key, out, source, wait=False)

    def send(self, x: Array, to: int, wait: bool = True) -> Pending:
        """Messages between two ranks keep their order. A send finishes once it has been received."""
        return self._transfer(True, "messages", None, x, to, wait)

    def receive(self, out: Array, source: int, wait: bool = True) -> Pending:
        return self._transfer(False, "messages", None, out, source, wait)

    def broadcast_object(self, obj: T, root: int = 0) -> T:
        root = self._check_rank(root)
        return objects.broadcast(self._group, f"broadcast_object (root {root})", obj, root)

    def gather_objects(self, obj: T) -> list[T]:
        """Every rank's object, on every rank. Its cost to each rank grows with the communicator."""
        return objects.all_gather(self._group, "gather_objects", obj)

    def all_reduce_object(self, obj: T, combine: Callable[[T, T], T]) -> T:
        """All ranks' objects, combined in their order by an associative function such as `max`."""
        return objects.all_reduce(self._group, "all_reduce_object", obj, combine)

    def gather_to_root(self, obj: T) -> list[T] | None:
        """Every rank's object on rank 0, and None elsewhere."""
        return objects.gather_to_root(self._group, "gather_to_root", obj)

    def scatter_from_root(self, objs: Sequence[T] | None) -> T:
        """This rank's entry of rank 0's list. The other ranks pass None."""
        objs = objs or []
        if self.rank == 0 and len(objs) != self.size:
            self._refuse(f"scatter_from_root of {len(objs)} objects to {self.size} ranks")
        return objects.scatter_from_root(self._group, "scatter_from_root", objs)

    def split(self, color: Hashable, key: int | None = None) -> Any:
        """The communicator of the ranks with this color, ordered by key and then rank. None gives None."""
        group = splitting.split(self._group, color, key or 0)
        return group and Communicator(group, self.algorithm, self.agreement)

    def split_by_node(self) -> Communicator:
        """The communicator of the ranks on this rank's node."""
        return self.split(int(self._group.topology.nodes[self.rank]))

    def for_background(self) -> Communicator:
        """A copy for one other thread, which may use it while this thread goes on. Its waits never spin."""
        copy = self.split(0)
        copy._group.background = True
        return copy

    def free(self) -> None:
        """Waits for nobody. Operations under way still finish, and allocated arrays stay valid."""
        if self._group is runtime.start().world:
            raise CommError("the world cannot be freed; free only what split returned")
        self._group.freed = True

    def abort(self, reason: str = "no reason was given") -> None:
        """On every rank, fails this communicator's waiting and later calls with a CommError."""
        self._group.abort(str(reason))

    def allocate(self, count: int, dtype: Any) -> np.ndarray:
        """Collective. Zeros, in shared memory if that helps: collectives on its slices are then fastest."""
        group = self._group
        dtype = np.dtype(dtype)
        if operator.index(count) < 0 or dtype.hasobject:
            raise CommError(f"cannot allocate {count} {dtype}")
        largest = objects.all_reduce(group, "allocate", int(count) * dtype.itemsize, max)

        def share() -> np.ndarray | None:
            return group.transports.regions.allocate(group.mpi, group.neighbours, group.local_rank, largest)

        if group.window and largest:
            memory = group.result("allocate", lambda _: blocking(share))
            if memory is not None:
                return memory[: count * dtype.itemsize].view(dtype)
        return np.zeros(count, dtype)

    def use_device(self, stream_ordered: bool = False, half_sums: bool = False) -> str:
        """Collective. Picks and checks the fastest path for the current GPU; returns a line for the log.

        If `stream_ordered`, a collective follows the caller's current stream, and waiting for it holds up that
        stream instead of the host. `half_sums` lets NCCL add 16-bit floats without widening them.
        """
        return device_path.choose(self._group, stream_ordered, half_sums)

    def busy(self, what: str, bounded: bool = False) -> AbstractContextManager[None]:
        """Declares long work on this rank: the other ranks' watchdogs wait for it.

        They wait for as long as it takes or, if it is `bounded`, up to the slow time-out.
        """
        return runtime.start().watchdog.busy(what, bounded)

    def working(self, what: str) -> AbstractContextManager[None]:
        """`busy` for mpitrain's own work, which is bounded unless it waits for something of the user's."""
        return self.busy(what, bounded=True)

    def together(self) -> AbstractContextManager[None]:
        """If the body raises MpitrainError or OSError on any rank, all raise the lowest such rank's error."""
        return objects.together(self._group)

    def on_root(self, function: Callable[[], T], bounded: bool = False) -> T:
        """Runs on rank 0, inside `busy`; every rank gets the result, or the error."""
        result: Any = None
        with self.together():
            if self.rank == 0:
                what = getattr(function, "__qualname__", "work for all ranks").replace(".<locals>", "")
                with self.busy(what, bounded):
                    result = function()
        return self.broadcast_object(result)

    def ask_root(self, function: Callable[[], T]) -> T:
        """`on_root` for mpitrain's own work, which is bounded."""
        return self.on_root(function, bounded=True)

    def open_file(self, path: str | os.PathLike) -> AbstractContextManager[files.SharedFile]:
        """Collective. Opens an existing file for all ranks to write through MPI-IO."""
        return files.open_shared(self._group, runtime.start().watchdog, os.fspath(path))

    def _check_rank(self, rank: int) -> int:
        if not isinstance(rank, int | np.integer) or not 0 <= rank < self.size:
            raise CommError(f"there is no rank {rank!r}: this communicator has ranks 0 to {self.size - 1}")
        return int(rank)

    def _start(self, what: str, x: Array, wait: bool, work: Callable[[Call], Steps]) -> Pending:
        if self.size == 1:
            self._group.check_usable()
            return self._group.nothing_to_do
        what = f"{what} of {describe(x)}"
        if self.algorithm != "auto":
            _check_algorithm(self.algorithm)
            what += f" by {self.algorithm}"
        return self._group.start(what, work, wait, x, self.algorithm, self.agreement)

    def _refuse(self, what: str) -> None:
        """Sizes often come from the data, and so are wrong on some ranks only; the others must hear."""
        self._group.start(what, dispatch.barrier)
        raise CommError(f"cannot do {what}")

    def _shares(self, what: str, whole: Array, share: Array, counts: Counts) -> tuple[str, Edges]:
        edges = buffers.edges_of(whole.size, self.size, counts)
        if share.size != (due := edges[self.rank + 1] - edges[self.rank]):
            self._refuse(f"{what} with a share of {share.size} elements, where {due} of {whole.size} are due")
        if counts is not None and edges != buffers.even_edges(whole.size, self.size):
            what += f" with counts {buffers.shortened(str([int(count) for count in counts]), 64)}"
        return what, edges

    def _transfer(self, outgoing: bool, space: str, key: Hashable, x: Array, peer: int, wait: bool) -> Pending:
        group = self._group
        peer = self._check_rank(peer)
        x = flat(x, written=not outgoing)
        if space == "keys":
            mailbox.check_key(key)
            what = f"{'post' if outgoing else 'fetch'} {key!r} of {describe(x)}"
        else:
            self._messages[outgoing, peer] += 1
            key = f"message {self._messages[outgoing, peer]}"
            what = f"{'send' if outgoing else 'receive'} of {describe(x)}"
        return (group.post if outgoing else group.fetch)(what, space, key, x, peer, wait)


def _check_algorithm(name: str) -> str:
    if name not in selection.ALGORITHMS:
        raise CommError(f"there is no algorithm {name!r}; choose from {', '.join(selection.ALGORITHMS)}")
    return name


@functools.cache
def _world() -> Communicator:
    return Communicator(runtime.start().world, _check_algorithm(os.environ.get("MPITRAIN_ALGORITHM") or "auto"))


def world(timeout: float | None = None) -> Communicator:
    """Starts MPI, and gives the communicator of all ranks. From then on a rank that fails ends the job.

    So does a wait longer than `timeout` seconds: by default the last value given, MPITRAIN_TIMEOUT, or 600.
    """
    if timeout is not None and not timeout > 0:
        raise CommError(f"the time-out must be a positive number of seconds, not {timeout}")
    runtime.start().check()
    if timeout is not None:
        runtime.start().watchdog.timeout = timeout
    return _world()
