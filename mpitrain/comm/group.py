"""The state behind a communicator: its ranks, its shared window, and the queue of its collectives."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mpitrain.comm import agreement, mpi
from mpitrain.comm.agreement import Cargo, Consensus, InputTable
from mpitrain.comm.buffers import Array, as_bytes, pieces
from mpitrain.comm.errors import CommError
from mpitrain.comm.progress import Pending, Ready, Steps, interleave
from mpitrain.comm.selection import CHUNK_BYTES
from mpitrain.comm.topology import NodeMap, relays
from mpitrain.comm.transports import Transports
from mpitrain.comm.transports.mailbox import Address, End
from mpitrain.comm.transports.memory import DeviceMemory, HostMemory
from mpitrain.comm.transports.nccl import Connection
from mpitrain.comm.transports.regions import NOWHERE
from mpitrain.comm.transports.window import BRIEFLY, ONCE, SharedWindow, open_window

WORLD = "world"
"""The context of the group that all others are split from."""
PIECE_LIMIT = 1 << 30
"""Elements in one MPI call; most libraries count in 32 bits."""
Pick = Callable[[np.ndarray, list[np.ndarray]], None]
TAGS = 32767
"""The least that MPI guarantees."""
PIECES_IN_FLIGHT = 64


@dataclass(slots=True)
class Call:
    """What an algorithm knows of the call that it carries out."""

    group: Group
    memory: HostMemory
    algorithm: str
    blocking: bool = False
    """Whether all ranks can make MPI's blocking calls."""
    place: bytes = NOWHERE
    """Where the array lies in shared memory, if that is the same on all ranks."""
    cargo: Cargo | None = None

    def send(self, x: Array, to: int, channel: int = 0, piece_bytes: int = CHUNK_BYTES) -> Steps:
        """Messages between two ranks keep their order within a channel. An empty array sends nothing."""
        return self._move(self.memory.send, self.group.transports.messages.send, x, to, channel, piece_bytes)

    def receive(self, out: Array, source: int, channel: int = 0, piece_bytes: int = CHUNK_BYTES) -> Steps:
        messages = self.group.transports.messages
        return self._move(self.memory.receive, messages.receive, out, source, channel, piece_bytes)

    def send_receive(
        self, x: Array, to: int, out: Array, source: int, channel: int = 0, piece_bytes: int = CHUNK_BYTES
    ) -> Steps:
        return interleave([self.receive(out, source, channel, piece_bytes), self.send(x, to, channel, piece_bytes)], 2)

    def _move(
        self, move: Callable[..., Steps], start: Callable[..., Ready], x: Array, peer: int, channel: int, nbytes: int
    ) -> Steps:
        group = self.group
        tag = agreement.TAG + 1 + channel % TAGS
        parts = pieces(as_bytes(x), min(nbytes, group.piece_limit)) if x.size else []
        moves = (move(part, lambda buffer: start(group.mpi, buffer, peer, tag)) for part in parts)
        # Staged pieces could reach MPI out of order, so a device's go one at a time.
        return interleave(moves, PIECES_IN_FLIGHT if self.memory is group.transports.host else 1)


def nothing_more(call: Call) -> Steps:
    """The work of a collective that the agreement completes, such as a barrier."""
    yield from ()


class Supervisor(Protocol):
    """What groups need of their watchdog."""

    timeout: float

    def busy(self, what: str, bounded: bool, brief: bool = False) -> AbstractContextManager[None]: ...


class Groups:
    """The world, or a wrapped communicator, and the groups that were split from it, by their contexts."""

    watchdog: Supervisor

    def __init__(self, transports: Transports) -> None:
        self.transports = transports
        self.groups: dict[str, Group] = {}
        self.retired: list[Any] = []
        """MPI's communicators that were given up with calls under way."""
        self._early_aborts: dict[str, str] = {}
        transports.mailbox.on_abort = self._on_abort

    def add(self, group: Group) -> None:
        with self.transports.engine.lock:
            self.groups[group.context] = group
            if reason := self._early_aborts.pop(group.context, None):
                group.fail(reason)

    def calls(self) -> dict[str, int]:
        """How many collectives this rank has entered in each group."""
        return {context: group.calls for context, group in self.groups.copy().items()}

    def _on_abort(self, context: str, reason: str) -> None:
        if context in self.groups:
            self.groups[context].fail(reason)
        else:  # This rank is still making the group.
            self._early_aborts[context] = reason


class Group:
    def __init__(self, registry: Groups, handle: Any, context: str, topology: NodeMap) -> None:
        """Collective. `handle` is MPI's communicator, and `context` names the group alike on all its ranks."""
        self.registry = registry
        self.transports = registry.transports
        self.engine = self.transports.engine
        self.is_world = context == WORLD
        self.topology = topology
        self.members: list[int] = topology.members.tolist()
        self.rank: int = handle.rank
        self.size = len(self.members)
        self.ranks_on_node: list[int] = topology.on_node_of(self.rank).tolist()
        self.neighbours = [self.members[rank] for rank in self.ranks_on_node]
        """The world ranks of `ranks_on_node`."""
        self.local_rank = self.ranks_on_node.index(self.rank)
        self.one_node = topology.node_count == 1
        self.background = False
        """Whether its callers share their cores with computation, and so must not spin."""
        self.may_spin = not self.engine.crowded
        self.piece_limit = PIECE_LIMIT
        self.waited_seconds = 0.0
        self.freed = False
        self._nccl_ranks: tuple[frozenset[int], ...] = ()
        self._uses_nccl = False
        self.nothing_to_do = Pending(self, None)
        self.connect(handle, context)

    def connect(self, handle: Any, context: str) -> None:
        """Collective, and blocking. Sets up all that calls leave their traces in."""
        self.mpi = handle
        self.context = context
        self.calls = 0
        self.messages: Counter[tuple[bool, int]] = Counter()
        """How many were sent to each rank, and received from it."""
        self.plans: dict[Hashable, Any] = {}
        """What earlier calls have worked out, by their arguments."""
        self.failure: str | None = None
        self._was_interrupted = False
        self.nccl = Connection()
        self._last = self.nothing_to_do
        self.window: SharedWindow | None = None
        self.inter_node: Group | None = None
        """This rank, and the rank at the same place on each other node. It lives and dies with this group."""
        if self.topology.node_count < self.size:
            self.window = open_window(handle, self.neighbours, self.local_rank)
        if self.window and not self.one_node:
            self.inter_node = self._join_other_nodes()

    def _join_other_nodes(self) -> Group | None:
        joins = self.local_rank < self.topology.inter_node_groups
        handle = self.mpi.Split(self.local_rank if joins else mpi.UNDEFINED, int(self.topology.nodes[self.rank]))
        if not joins:
            return None
        topology = self.topology.subset(self.topology.on_every_node(self.local_rank))
        return Group(self.registry, handle, f"{self.context}/inter-node", topology)

    def name(self, rank: int) -> str:
        member = self.members[rank]
        alias = "" if member == rank else f" (world rank {member})"
        return f"rank {rank}{alias} on {self.topology.hosts[rank]}"

    def uses_nccl(self) -> bool:
        if self._nccl_ranks is not self.transports.nccl_ranks:
            self._nccl_ranks = self.transports.nccl_ranks
            self._uses_nccl = any(ranks.issuperset(self.members) for ranks in self._nccl_ranks)
        return self._uses_nccl

    def check_usable(self) -> None:
        if self.failure or self.freed:
            raise self._unusable()

    def _unusable(self) -> CommError:
        return CommError(self.failure or "this communicator has been freed")

    def start(
        self,
        what: str,
        work: Callable[[Call], Steps],
        wait: bool = True,
        x: Array = None,
        algorithm: str = "auto",
        checked: bool = True,
        cargo: Cargo | None = None,
    ) -> Pending:
        """Queues a collective on the array `x`. A group's collectives run one after the other."""
        self.check_usable()
        self.calls += 1
        transports = self.transports
        call = Call(self, transports.memory_of(x), algorithm, cargo=cargo)
        if checked:
            call.blocking = wait and (self.may_spin or algorithm == "mpi")  # MPI's blocking calls spin.
        if isinstance(call.memory, DeviceMemory):
            return self._start_on_device(call, call.memory, what, work, wait, checked)
        if checked and x is not None:
            call.place = transports.regions.place_of(x)
        steps = self._collective(call, self.calls, what, work, [self._last.finished], checked)
        self._last = Pending(self, steps, what, self.calls)
        return self.engine.start(self._last, wait)

    def start_at_table(self, table: InputTable, pick: Pick, out: np.ndarray, x: np.ndarray, wait: bool) -> Pending:
        """If the other ranks keep step, the call is over before the engine would have heard of it."""
        window = self.window
        if self.failure or self.freed or window is None:
            raise self._unusable()
        self.calls += 1
        steps = self._at_table(window, table, pick, out, x, self.calls, wait and self.may_spin)
        if self._last.steps is None:
            began = time.monotonic()
            for ready in steps:
                if not ready():
                    break
            else:
                self.waited_seconds += time.monotonic() - began
                return self.nothing_to_do
        else:
            ready = self._last.finished
        self._last = Pending(self, steps, table.what, self.calls)
        self._last.ready = ready
        return self.engine.start(self._last, wait)

    def result(self, what: str, work: Callable[[Call], Steps]) -> Any:
        """Runs a collective to its end."""
        pending = self.start(what, work)
        result, pending.result = pending.result, None
        return result

    def post(self, what: str, space: str, key: Hashable, x: Array, to: int, wait: bool) -> Pending:
        end = self._end_of_transfer(space, key, x, to, wait)
        return self.engine.start(
            Pending(self, self.transports.mailbox.post(end, self.piece_limit), what, peer=to), wait
        )

    def fetch(self, what: str, space: str, key: Hashable, out: Array, source: int, wait: bool) -> Pending:
        end = self._end_of_transfer(space, key, out, source, wait)
        return self.engine.start(Pending(self, self.transports.mailbox.fetch(end), what, peer=source), wait)

    def _end_of_transfer(self, space: str, key: Hashable, x: Array, peer: int, wait: bool) -> End:
        memory = self.transports.memory_of(x)
        address = Address(f"{self.context} {space}", self.members[peer], key)
        return End(address, x, memory, memory.mark(wait))

    def _start_on_device(
        self,
        call: Call,
        memory: DeviceMemory,
        what: str,
        work: Callable[[Call], Steps],
        wait: bool,
        checked: bool,
    ) -> Pending:
        mark = memory.mark(wait)

        def between_streams(call: Call) -> Steps:
            yield from memory.follow(mark)
            yield from work(call)
            return (yield from memory.finish(what))

        before: list[Ready] = [self._last.finished]
        if self.uses_nccl():  # NCCL needs one order over all communicators.
            before.append(self.transports.last_on_nccl)
        steps = self._collective(call, self.calls, what, between_streams, before, checked)
        self._last = Pending(self, steps, what, self.calls)
        self._last.hand_over = memory.hand_over
        if self.uses_nccl():
            self.transports.last_on_nccl = self._last.finished
        return self.engine.start(self._last, wait)

    def _collective(
        self,
        call: Call,
        number: int,
        what: str,
        work: Callable[[Call], Steps],
        before: list[Ready],
        checked: bool,
    ) -> Steps:
        for ready in before:
            if not ready():
                yield ready
        if self.window:
            self.window.polls = BRIEFLY if call.blocking else ONCE
        if checked and self.size > 1:
            consensus = yield from self._agree(call, what)
            if not consensus.holds():
                raise self._disagreement(consensus, number)
            call.blocking = consensus.blocking
            call.place = consensus.place
        return (yield from work(call))

    def _at_table(
        self,
        window: SharedWindow,
        table: InputTable,
        pick: Pick,
        out: np.ndarray,
        x: np.ndarray,
        number: int,
        spins: bool,
    ) -> Steps:
        window.polls = BRIEFLY if spins else ONCE
        inputs = table.inputs[window.half]
        if table.has_input:
            inputs[window.rank][...] = x
        yield window.sign(table.signature)
        if notes := window.differing_notes():
            raise self._disagreement(Consensus.of_notes(self.ranks_on_node, notes), number)
        table.quietly(pick, out, inputs)

    def _agree(self, call: Call, what: str) -> Steps:
        signature = agreement.sign(what, call.blocking, call.place)
        messages = self.transports.messages
        if cargo := call.cargo:
            cargo.load()
        if self.window is None:
            own = Consensus.of(self.rank, signature.packed)
            return (yield from agreement.by_messages(messages, self.mpi, own, cargo))
        adds = self.one_node or self.local_rank == 0
        consensus = yield from agreement.in_node(self.window, self.ranks_on_node, signature, cargo, adds)
        if self.one_node:
            return consensus
        if self.inter_node and self.local_rank == 0:
            consensus = yield from agreement.by_messages(messages, self.inter_node.mpi, consensus, cargo)
        return (yield from agreement.from_first_in_node(self.window, consensus, cargo))

    def _disagreement(self, consensus: Consensus, number: int) -> CommError:
        told = [f"{self.name(rank)} called {text}" for rank, text in consensus.sides()]
        return CommError(f"ranks disagree on collective {number}: {told[0]}, but {told[1]}")

    def on_failure(self, pending: Pending, error: BaseException) -> None:
        """A CommError has reached all whom it concerns. Anything else would leave the others waiting."""
        if not isinstance(error, CommError):
            self.abort(f"{pending.what} failed with {error!r}")

    def abort(self, reason: str) -> None:
        self.fail(f"{self.name(self.rank)} aborted the communicator: {reason}")
        self.engine.sweep()

    def fail(self, reason: str) -> None:
        """Each rank passes the news on once, so it costs the same whether one rank aborts or all do."""
        with self.engine.lock:
            if self.failure is None:
                self.fail_here(reason)
                for rank in relays(self.rank, self.size):
                    self.transports.mailbox.tell_abort(self.context, self.members[rank], reason)

    def fail_here(self, reason: str) -> None:
        with self.engine.lock:
            self.failure = reason
            self._was_interrupted |= self._is_in_use()
            self.engine.fail(self, CommError(reason))
            self.nccl.abort()
            self.drop_memory()

    def free(self) -> None:
        self.freed = True
        self.drop_memory()

    def drop_memory(self) -> None:
        """A group that has ended needs no other rank to return its window, once its own calls are over."""
        if (self.freed or self.failure) and not self._is_in_use():
            self.window = None
            self.plans = {}

    def can_release(self) -> bool:
        """An interrupted call may leave messages behind, which MPI would hand to the next owner of the handle."""
        return bool(self.freed or self.failure) and not (self.is_world or self._was_interrupted or self._is_in_use())

    def _is_in_use(self) -> bool:
        return any(pending.group is self for pending in tuple(self.engine.operations))

    def handles(self) -> list[Any]:
        return [self.mpi, self.inter_node.mpi] if self.inter_node else [self.mpi]

    def release(self) -> None:
        """Collective, and blocking."""
        self.nccl.destroy()
        for handle in self.handles():
            handle.Free()
        self.inter_node = None
