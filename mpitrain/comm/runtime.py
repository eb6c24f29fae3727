"""Starts MPI once, and holds what the communicators share that come from the world, or from one that is wrapped."""

from __future__ import annotations

import functools
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm import launcher, loading, mpi, roll_call
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import WORLD, Group, Groups
from mpitrain.comm.progress import ProgressEngine
from mpitrain.comm.selection import Traffic
from mpitrain.comm.supervision import limits
from mpitrain.comm.supervision.aborting import abort_job, say
from mpitrain.comm.supervision.exits import Exits
from mpitrain.comm.supervision.sentinel import Sentinel
from mpitrain.comm.supervision.watchdog import Watchdog
from mpitrain.comm.topology import NodeMap
from mpitrain.comm.transports import Transports
from mpitrain.slurm import allocation
from mpitrain.system.cgroups import allowed_cores
from mpitrain.version import __version__

LEAST_CONTACT_SECONDS = 10
PRETEND = "MPITRAIN_PRETEND_NODE_SIZE"


class _Arrival(NamedTuple):
    """What a rank tells the root."""

    host: str
    node: int
    version: str


class _Census(NamedTuple):
    """What the root tells all ranks."""

    host_names: list[str]
    hosts: np.ndarray
    nodes: np.ndarray
    pretend_node_size: int
    problem: str | None

    @classmethod
    def of(cls, arrivals: list[_Arrival]) -> _Census:
        names, hosts = np.unique([arrival.host for arrival in arrivals], return_inverse=True)
        nodes = np.array([arrival.node for arrival in arrivals], np.int32)
        pretend = os.environ.get(PRETEND) or "0"
        problem = None if pretend.isdecimal() else f"{PRETEND} must be a number of ranks, not {pretend!r}"
        first = arrivals[0]
        for rank, other in enumerate(arrivals):
            if other.version != first.version and not problem:
                problem = (
                    f"rank 0 on {first.host} runs mpitrain {first.version}, but rank {rank} on {other.host} "
                    f"runs {other.version}; install the same version on all hosts"
                )
        return cls(names.tolist(), hosts.astype(np.int32), nodes, 0 if problem else int(pretend), problem)

    def topology(self) -> NodeMap:
        real = NodeMap(np.arange(len(self.nodes)), self.nodes, np.array(self.host_names, object)[self.hosts])
        return real.with_pretend_nodes(min(self.pretend_node_size, len(self.nodes))) if self.pretend_node_size else real


class Runtime:
    def __init__(self, ranks: Any, time_limits: limits.Limits, sentinel: Sentinel, owns_job: bool) -> None:
        """Collective over MPI's communicator `ranks`. Unless it `owns_job`, it ends nothing that can go on."""
        everyone = ranks.Dup()
        node = everyone.Split_type(mpi.COMM_TYPE_SHARED)
        arrivals = everyone.gather(_Arrival(socket.gethostname(), node.bcast(everyone.rank), __version__))
        census = everyone.bcast(arrivals and _Census.of(arrivals))
        engine = ProgressEngine(crowded=_is_crowded(node))
        node.Free()
        self._problem = census.problem
        self.stopped = False
        self.transports = Transports(engine, everyone)
        self.registry = Groups(self.transports)
        self.world = Group(self.registry, everyone, WORLD, census.topology())
        self.registry.add(self.world)
        self.in_mpi_world = ranks.group.Translate_ranks(None, mpi.COMM_WORLD.group)
        self.watchdog = Watchdog(self.world, time_limits, sentinel, None if owns_job else self.in_mpi_world)
        self.registry.watchdog = self.watchdog
        self.exits = Exits(everyone.Dup(), self.world.name(everyone.rank), self.watchdog, self.stop)

    def check(self, timeout: float | None) -> None:
        """Raises what is wrong with the job, and otherwise takes on the time-out."""
        if problem := launcher.mismatch(loading.library(), mpi.COMM_WORLD.size) or self._problem:
            raise CommError(problem)
        limits.check_environment()
        if timeout is not None:
            self.watchdog.timeout = timeout

    def stop(self, together: bool = True) -> None:
        """As the ranks end. No thread may call MPI once it is finalized."""
        if self.stopped:
            return
        self.stopped = self.exits.left = True
        self.watchdog.stop()
        self.transports.engine.stop()
        self.transports.mailbox.close()
        if together:
            handles = [handle for group in self.registry.groups.values() for handle in group.handles()]
            self.transports.messages.drain(self.transports.mailbox.data, handles + self.registry.retired)


def _is_crowded(node: Any) -> bool:
    cores = node.gather(allowed_cores())
    return node.bcast(cores and len(cores) > len(set().union(*cores)))


@functools.cache
def _sentinel() -> Sentinel:
    return Sentinel()


_started: list[Runtime] = []
_joined: list[Runtime] = []


def start(timeout: float | None = None) -> Runtime:
    """The runtime of all ranks."""
    if not _started:
        _started.append(_start(timeout))
    return _started[0]


def _start(timeout: float | None) -> Runtime:
    time_limits = limits.Limits.from_environment()
    launched = launcher.launch()
    sentinel = _sentinel()
    if launched.size > 1:
        sentinel.start(f"rank {launched.rank} on {socket.gethostname()}")
    sentinel.tell(time_limits.timeout, "starting MPI, which waits for all ranks", time_limits.for_mpi)
    try:
        loading.initialize()
    except CommError:
        sentinel.tell(time_limits.timeout)
        raise
    if mpi.COMM_WORLD.size > 1:  # Not every launcher is known by its variables.
        sentinel.start(f"rank {mpi.COMM_WORLD.rank} on {socket.gethostname()}")
    # A stopped rank is named by its sentinel before the roll is called.
    patience = min(timeout or time_limits.timeout, limits.DEFAULT_TIMEOUT) + LEAST_CONTACT_SECONDS
    roll_call.await_world(patience)
    guard = threading.Timer(patience, abort_job, (f"mpitrain: {roll_call.NO_CONTACT}", 1))
    guard.start()  # The watchdog needs the very connections that are made here.
    try:
        runtime = Runtime(mpi.COMM_WORLD, time_limits, sentinel, owns_job=True)
    finally:
        guard.cancel()
    runtime.exits.install()
    _on_finalize(runtime.stop)
    if runtime.world.rank == 0 and runtime.world.size > 1 and allocation.job() and loading.is_from_a_wheel():
        say(f"mpitrain: this job runs on {loading.library()} from a wheel; {loading.WHEEL_FIX}")
    return runtime


def join(ranks: Any, timeout: float | None) -> Runtime:
    """Collective over an mpi4py communicator. Those with the same ranks share a runtime, and so its two threads."""
    if "mpi4py.MPI" not in sys.modules or not isinstance(ranks, mpi.Intracomm) or not ranks:
        found = "MPI.COMM_NULL" if type(ranks).__module__ == "mpi4py.MPI" and not ranks else type(ranks).__name__
        raise CommError(f"expected a communicator of mpitrain, or an intracommunicator of mpi4py, not {found}")
    loading.check_threads()
    members = ranks.group.Translate_ranks(None, mpi.COMM_WORLD.group)
    for runtime in _joined:
        if runtime.in_mpi_world == members and not runtime.world.failure:
            return runtime
    time_limits = limits.Limits.from_environment()
    roll_call.await_wrapped(ranks, timeout or time_limits.timeout)
    runtime = Runtime(ranks, time_limits, Sentinel(), owns_job=False)
    runtime.exits.install_as_guest()
    _on_finalize(lambda: runtime.exits.leave(0, None))
    _joined.append(runtime)
    return runtime


def _on_finalize(function: Callable[[], None]) -> None:
    """MPI deletes this attribute first thing when it is finalized, also if the program does that itself."""
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: function()), True)


def traffic() -> Traffic:
    """What this process has sent so far, apart from the watchdog's messages and the making of communicators."""
    return start().transports.messages.traffic()
