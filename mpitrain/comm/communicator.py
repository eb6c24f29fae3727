"""The public face of the library: checks arguments, and hands the work to the engine."""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn, TypeVar

import numpy as np

from mpitrain.comm import buffers, device_path, files, fusing, plans, runtime, selection, splitting
from mpitrain.comm.algorithms import objects
from mpitrain.comm.buffers import Array, checked, describe
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import Group, nothing_more
from mpitrain.comm.progress import Pending, blocking
from mpitrain.comm.transports import mailbox

T = TypeVar("T")
Counts = Sequence[int] | None
Arrays = Array | Sequence[Array]
Planner = Callable[..., plans.CallPlan]
NOTHING = np.empty(0, np.uint8)
MOST_PLANS = 256


class Communicator:
    """A group of ranks. Get one from `world()`, `wrap` or `split`; docs/communicator.md describes every call."""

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
        if not group.is_world:
            weakref.finalize(self, group.free).atexit = False

    @property
    def waited_seconds(self) -> float:
        """How long callers have been blocked in this communicator."""
        return self._group.waited_seconds

    @property
    def uses_nccl(self) -> bool:
        """If so, all ranks must make their collectives on GPU arrays in one order, also across communicators."""
        return self._group.uses_nccl()

    def all_reduce(self, x: Arrays, op: str = "sum", wait: bool = True, exact: bool = False) -> Pending:
        """In place. `op` is sum, mean, max or min. Every rank gets the same bits.

        With `exact`, a sum of floats is the true one, rounded once, and so does not depend on the order of its terms.
        """
        return self._in_place(plans.ExactAllReduce if exact else plans.AllReduce, (op,), x, True, wait)

    def reduce(self, x: Arrays, op: str = "sum", root: int = 0, wait: bool = True) -> Pending:
        """In place on the root; the other ranks' arrays are left as they are."""
        root = self._check_rank(root)
        return self._in_place(plans.Reduce, (op, root), x, self.rank == root, wait)

    def broadcast(self, x: Arrays, root: int = 0, wait: bool = True) -> Pending:
        root = self._check_rank(root)
        return self._in_place(plans.Broadcast, (root,), x, self.rank != root, wait)

    def all_gather(self, out: Array, x: Array, counts: Counts = None, wait: bool = True) -> Pending:
        """Joins every rank's `x` in `out`. `x` may be this rank's share of `out`."""
        return self._start(plans.AllGather, (_tuple(counts),), *_pair(out, x), wait)

    def reduce_scatter(
        self, out: Array, x: Array, op: str = "sum", counts: Counts = None, wait: bool = True
    ) -> Pending:
        """Puts this rank's share of the reduced `x` in `out`, which may be that share of `x`."""
        out, x = _pair(out, x)
        if buffers.overlap(out, x):
            before = buffers.even_edges(x.size, self.size)[self.rank] if counts is None else sum(counts[: self.rank])
            if buffers.address(out) != buffers.address(x) + int(before) * x.itemsize:
                raise CommError("the output of reduce_scatter must be this rank's share of the input, or lie apart")
        return self._start(plans.ReduceScatter, (op, _tuple(counts)), out, x, wait)

    def gather(self, out: Array, x: Array, counts: Counts = None, root: int = 0, wait: bool = True) -> Pending:
        """Joins every rank's `x` in the root's `out`. The other ranks' `out` and `counts` are not used."""
        root = self._check_rank(root)
        x = checked(x, written=False)
        out = out if self.rank == root else buffers.nothing_like(x).copy()
        return self._start(plans.Gather, (_tuple(counts), root), *_pair(out, x), wait)

    def scatter(self, out: Array, x: Array, counts: Counts = None, root: int = 0, wait: bool = True) -> Pending:
        """Puts this rank's share of the root's `x` in `out`. The other ranks' `x` and `counts` are not used."""
        root = self._check_rank(root)
        out = checked(out, written=True)
        x = x if self.rank == root else buffers.nothing_like(out)
        return self._start(plans.Scatter, (_tuple(counts), root), *_pair(out, x), wait)

    def all_to_all(
        self, out: Array, x: Array, send_counts: Counts = None, receive_counts: Counts = None, wait: bool = True
    ) -> Pending:
        """Block r of `out` is this rank's block of rank r's `x`. Blocks are equal unless there are counts.

        Without `receive_counts`, the ranks first tell each other their `send_counts`.
        """
        if send_counts is None and receive_counts is None:
            return self._start(plans.AllToAll, (), *_pair(out, x), wait)
        return self._start(plans.Exchange, (_tuple(send_counts), _tuple(receive_counts)), *_pair(out, x), wait)

    def barrier(self, wait: bool = True) -> Pending:
        return self._start(plans.Barrier, (), NOTHING, NOTHING, wait)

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
        copy._group.may_spin = False
        return copy

    def free(self) -> None:
        """Waits for nobody. Operations under way still finish, and allocated arrays stay valid."""
        if self._group.is_world:
            raise CommError("the world cannot be freed; free only what wrap or split returned")
        self._group.free()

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

    def set_timeout(self, seconds: float) -> None:
        """For this rank's waits in all communicators that come from the same `world` or `wrap`."""
        _check_timeout(seconds)
        self._group.registry.watchdog.timeout = seconds

    def busy(self, what: str, bounded: bool = False) -> AbstractContextManager[None]:
        """Declares long work on this rank: the other ranks' watchdogs wait for it.

        They wait for as long as it takes or, if it is `bounded`, up to the slow time-out.
        """
        return self._group.registry.watchdog.busy(what, bounded)

    def working(self, what: str, brief: bool = False) -> AbstractContextManager[None]:
        """`busy` for mpitrain's own work, which is bounded. If it is `brief`, it gets no longer than a wait does."""
        return self._group.registry.watchdog.busy(what, bounded=True, brief=brief)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body raises MpitrainError or OSError on any rank, all raise the lowest such rank's error."""
        with objects.together(self._group):
            yield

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

    @contextmanager
    def open_file(self, path: str | os.PathLike) -> Iterator[files.SharedFile]:
        """Collective. Opens an existing file for all ranks to write through MPI-IO."""
        with files.open_shared(self._group, os.fspath(path)) as file:
            yield file

    def _check_rank(self, rank: int) -> int:
        if not isinstance(rank, (int, np.integer)) or not 0 <= rank < self.size:
            raise CommError(f"there is no rank {rank!r}: this communicator has ranks 0 to {self.size - 1}")
        return int(rank)

    def _in_place(self, kind: Planner, options: tuple, x: Arrays, written: bool, wait: bool) -> Pending:
        if not isinstance(x, (list, tuple)):
            x = checked(x, written)
            return self._start(kind, options, x, x, wait)
        arrays = [checked(each, written) for each in x] or [NOTHING.view(np.float32)]
        fusing.check(arrays)
        one_of_each_type = {each.dtype: each for each in arrays}
        by_type = {dtype: kind(self._group, each, each, *options) for dtype, each in one_of_each_type.items()}
        if self.size == 1:
            self._group.check_usable()
            return self._group.nothing_to_do
        name = by_type[arrays[0].dtype].what.partition(" of ")[0]
        what = self._with_algorithm(f"{name} of {len(x)} arrays [{', '.join(map(describe, arrays))}]")
        work = functools.partial(fusing.run, plans=by_type, arrays=arrays, written=written)
        return self._group.start(buffers.shortened(what, 160), work, wait, arrays[0], self.algorithm, self.agreement)

    def _start(self, kind: Planner, options: tuple, out: Array, x: Array, wait: bool) -> Pending:
        group = self._group
        key: tuple = (kind, options, out.shape, x.shape, x.dtype, type(x), self.algorithm)
        plan = group.plans.get(key) or self._plan(key, kind, options, out, x)
        in_place = out is x
        x = x.ravel()
        out = x if in_place else out.ravel()
        if plan.table:
            return group.start_at_table(plan.table, plan.pick, out, x, wait)
        if self.size == 1:
            group.check_usable()
            if not in_place:
                buffers.copy(out, x)
            return group.nothing_to_do
        cargo = plan.cargo(x)
        is_checked = self.agreement or plan.needs_agreement or cargo is not None
        whole = out if kind is plans.AllGather else x
        work = functools.partial(plan.run, out=out, x=x)
        return group.start(plan.what, work, wait, whole, self.algorithm, is_checked, cargo)

    def _plan(self, key: tuple, kind: Planner, options: tuple, out: Array, x: Array) -> plans.CallPlan:
        group = self._group
        try:
            plan = kind(group, out, x, *options)
        except plans.MisfitError as error:
            self._refuse(str(error))
        plan.what = self._with_algorithm(plan.what)
        if self.algorithm == "auto" and not buffers.on_device(x):
            plan.take_shortcuts(group, x)
        if len(group.plans) >= MOST_PLANS:
            group.plans.clear()
        group.plans[key] = plan
        return plan

    def _with_algorithm(self, what: str) -> str:
        return what if self.algorithm == "auto" else f"{what} by {_check_algorithm(self.algorithm)}"

    def _refuse(self, what: str) -> NoReturn:
        """Raises on all ranks, since the others' calls differ from this one."""
        self._group.start(what, nothing_more)
        raise CommError(f"cannot do {what}") from None

    def _transfer(self, outgoing: bool, space: str, key: Hashable, x: Array, peer: int, wait: bool) -> Pending:
        group = self._group
        peer = self._check_rank(peer)
        x = checked(x, written=not outgoing)
        if space == "keys":
            mailbox.check_key(key)
            what = f"{'post' if outgoing else 'fetch'} {key!r} of {describe(x)}"
        else:
            group.messages[outgoing, peer] += 1
            key = f"message {group.messages[outgoing, peer]}"
            what = f"{'send' if outgoing else 'receive'} of {describe(x)}"
        return (group.post if outgoing else group.fetch)(what, space, key, x, peer, wait)


def _pair(out: Array, x: Array) -> tuple[Array, Array]:
    out = checked(out, written=True)
    x = checked(x, written=False)
    if out.dtype != x.dtype or type(out) is not type(x):
        raise CommError(f"input and output must be of one type, not {describe(x)} and {describe(out)}")
    return out, x


def _tuple(counts: Counts) -> plans.Counts:
    return None if counts is None else tuple(map(operator.index, counts))


def _check_algorithm(name: str) -> str:
    if name not in selection.ALGORITHMS:
        raise CommError(f"there is no algorithm {name!r}; choose from {', '.join(selection.ALGORITHMS)}")
    return name


def _default_algorithm() -> str:
    return _check_algorithm(os.environ.get("MPITRAIN_ALGORITHM") or "auto")


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise CommError(f"the time-out must be a positive number of seconds, not {timeout}")


@functools.cache
def _world() -> Communicator:
    return Communicator(runtime.start().world, _default_algorithm())


def world(timeout: float | None = None) -> Communicator:
    """Starts MPI, and gives the communicator of all ranks. From then on a rank that fails ends the job.

    So does a wait longer than `timeout` seconds: by default the last value given, MPITRAIN_TIMEOUT, or 600.
    """
    _check_timeout(timeout)
    runtime.start(timeout).check(timeout)
    return _world()


def wrap(comm: Any, timeout: float | None = None) -> Communicator:
    """Collective over an mpi4py communicator, and no other ranks. One of ours is given back as it is.

    The program keeps its exception hook and its exit. A wait longer than `timeout` raises CommError.
    """
    _check_timeout(timeout)
    if isinstance(comm, Communicator):
        return comm
    running = runtime.join(comm, timeout)
    running.check(timeout)
    group = splitting.split(running.world, color=0, key=0, what="wrap")
    assert group
    return Communicator(group, _default_algorithm())
