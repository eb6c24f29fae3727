"""Ends a job that hangs, and says who waits for whom.

A thread on each rank wakes a few times a second. When a wait is overdue, one rank asks all the others where they
are; their threads answer even if the program is stuck. Collectives pay nothing for this but a time stamp.
"""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from contextlib import AbstractContextManager
from typing import Any

from mpitrain.comm import mpi
from mpitrain.comm.group import Group
from mpitrain.comm.progress import POLLING_GAP, Pending
from mpitrain.comm.supervision.aborting import abort_job, say
from mpitrain.comm.supervision.busy import Block, BusyBlocks
from mpitrain.comm.supervision.hang_report import Answer, Work, absent, describe_hang, latest_work, name_ranks
from mpitrain.comm.supervision.limits import ANSWER_SECONDS, Limits, turn_to_speak
from mpitrain.comm.supervision.sentinel import Sentinel
from mpitrain.comm.topology import relays

TICK_SECONDS = 0.2
EXITED_SECONDS = 2.0
"""What a rank sent before it exited has this long to arrive."""
REMINDER_SECONDS = 600.0
SUSPENDED_SECONDS = 30.0
"""A tick that comes this late was slept through, as when Slurm suspends the job."""


class Watchdog:
    def __init__(self, world: Group, limits: Limits, sentinel: Sentinel, guest_of: list[int] | None) -> None:
        """Collective. A guest's world is these ranks of a larger program, to which it reports a hang as an error."""
        self._guest_of = guest_of
        self._world = world
        self._limits = limits
        self._sentinel = sentinel
        self._mpi = world.mpi.Dup()
        self._turn = turn_to_speak(world.rank, world.size)
        self._lock = threading.RLock()
        self._sending: list[Any] = []
        self._receiving: list[Any] = []
        self._busy = BusyBlocks(self._announce_work)
        self._changes = 0
        self._work: dict[int, Work] = {}
        self._exiting = False
        self._counted_at = math.inf
        """When this rank began to wait for the others to exit, or last asked who is still there."""
        self._silent_since: dict[int, float] = {}
        self._followers: list[int] = []
        """Those who want to hear of this rank's exit."""
        self._followed: set[int] = set()
        self._exited: dict[int, tuple[dict[str, int], float]] = {}
        """By rank: its counts of calls, and when they arrived."""
        self._answers: dict[int, Answer] = {}
        self._asking = False
        self._excused_at = self._reminded_at = self._woke_at = -math.inf
        self._stopped = threading.Event()
        self._tell_sentinel()
        self._thread = threading.Thread(target=self._watch, name="mpitrain-watchdog", daemon=True)
        self._thread.start()

    @property
    def timeout(self) -> float:
        return self._limits.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._limits.timeout = seconds
        self._tell_sentinel()

    def busy(self, what: str, bounded: bool, brief: bool = False) -> AbstractContextManager[None]:
        return self._busy.enter(what, bounded, brief)

    def _limit(self, block: Block | None) -> float:
        if not (block and block.bounded):
            return math.inf
        return self.timeout if block.brief else self._limits.slow

    def announce_exit(self) -> None:
        self._sentinel.tell(self.timeout, "exiting")
        with self._lock:
            self._exiting = True
            self._counted_at = math.inf if self._guest_of else time.monotonic()
            for rank in self._followers:
                self._send(rank, "exited", self._world.registry.calls())

    def expect_end(self) -> None:
        """All ranks are exiting, and only MPI's own end is left, in which no thread of ours runs."""
        self._sentinel.tell(self.timeout, "ending MPI", self._limits.for_mpi)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._serve()

    def _tell_sentinel(self) -> None:
        block = self._busy.most_patient()
        self._sentinel.tell(self.timeout, f"busy with {block.what}" if block else "")

    def _announce_work(self, block: Block | None) -> None:
        """Busy code may hold the GIL and answer nothing, so a few ranks are told now, to vouch for it."""
        if self._stopped.is_set():
            return
        self._changes += 1
        work = Work(self._changes, block.what if block else None, self._limit(block), time.monotonic())
        self._work[self._world.rank] = work
        self._tell_sentinel()
        for rank in relays(self._world.rank, self._world.size):
            self._send(rank, "work", work)

    def _send(self, rank: int, kind: str, contents: Any = None) -> None:
        with self._lock:
            self._sending.append(self._mpi.isend((kind, self._world.rank, contents), rank))

    def _serve(self) -> None:
        for _ in range(4):  # Each probe is one turn of MPI's progress, and a new connection takes several.
            while message := self._mpi.improbe():
                self._receiving.append(message.irecv())
        for request in self._receiving:
            arrived, message = request.test()
            if arrived:
                self._read(*message)
        self._receiving = [request for request in self._receiving if request]
        with self._lock:
            if self._sending:
                mpi.Request.Testsome(self._sending)
                self._sending = [request for request in self._sending if request]

    def _read(self, kind: str, sender: int, contents: Any) -> None:
        now = time.monotonic()
        if kind == "work":
            if sender not in self._work or contents.change > self._work[sender].change:
                self._work[sender] = contents._replace(since=now)
        elif kind == "exited":
            self._exited[sender] = contents, now
        elif kind == "answer":
            self._answers[sender] = contents
        elif self._stopped.is_set():
            return
        elif kind == "follow":
            with self._lock:
                self._followers.append(sender)
                if self._exiting:
                    self._send(sender, "exited", self._world.registry.calls())
        else:
            self._send(sender, "answer", self._answer())
            # One report is enough. Of the ranks that ask at the same time, the lowest gives it.
            if sender < self._world.rank or not (self._asking or self._world.rank == 0):
                self._excused_at = now + 2 * ANSWER_SECONDS

    def _waits(self) -> list[Pending]:
        """The longest first."""
        recently = time.monotonic() - POLLING_GAP
        awaited = [pending for pending in tuple(self._world.engine.operations) if pending.polled_at > recently]
        return sorted(awaited, key=lambda pending: pending.awaited_since)

    def _answer(self) -> Answer:
        now = time.monotonic()
        waits = self._waits()
        by_thread = {pending.thread: now - pending.awaited_since for pending in reversed(waits)}
        of_busy_threads = [by_thread.get(block.thread, 0.0) for block in self._busy.innermost()]
        return Answer(
            calls=self._world.registry.calls(),
            exited=self._exiting,
            waits_in=waits[0].what if waits else None,
            waited=min(of_busy_threads, default=max(by_thread.values(), default=0.0)),
            work={rank: work._replace(since=work.since - now) for rank, work in self._work.copy().items()},
            stack=_stack([thread.ident for thread in threading.enumerate() if not thread.daemon]),
        )

    def _watch(self) -> None:
        ticked_at = time.monotonic()
        while not self._stopped.wait(TICK_SECONDS):
            if time.monotonic() - ticked_at > SUSPENDED_SECONDS:
                self._woke_at = time.monotonic()
            engine = self._world.engine
            engine.select_gpu()
            if not engine.operations:
                engine.nudge()  # An idle rank must still pass on the news of an abort.
            self._serve()
            self._check_own_work()
            self._check_gpus()
            self._check_the_rest_live()
            for pending in self._waits():
                self._follow_awaited(pending)
                waited = time.monotonic() - max(pending.awaited_since, self._excused_at, self._woke_at)
                if waited > self.timeout + self._turn or self._waits_in_vain(pending):
                    self._investigate(pending)
                    break
            ticked_at = time.monotonic()

    def _check_own_work(self) -> None:
        """All ranks may be stuck in bounded work, as on a file system that has gone, and then none waits."""
        for block in self._busy.innermost():
            spent = time.monotonic() - max(block.since, self._woke_at)
            if spent > self._limit(block) + self._turn and time.monotonic() > self._excused_at:
                self._ask_all()  # This keeps the others quiet.
                if time.monotonic() > self._excused_at and block in self._busy.innermost():
                    stack = _stack([block.thread])
                    abort_job(self._overrun(self._world.rank, block.what, spent, self._limit(block), stack), 1)

    def _check_the_rest_live(self) -> None:
        """While this rank exits, the others may work on for as long as they like, but not fall silent."""
        if time.monotonic() - max(self._counted_at, self._excused_at) < self.timeout + self._turn:
            return
        self._ask_all()
        now = self._counted_at = time.monotonic()
        unlimited = {rank for rank, work in latest_work(self._answers).items() if work.what and work.limit == math.inf}
        silent = set(range(self._world.size)) - self._answers.keys() - unlimited
        self._silent_since = {rank: max(self._silent_since.get(rank, now), self._woke_at) for rank in silent}
        lost = [rank for rank, since in self._silent_since.items() if now - since > self._limits.slow]
        if lost and not self._stopped.is_set():
            names = name_ranks(lost, self._world.topology.hosts.tolist())
            abort_job(f"mpitrain: no answer from {names} for {self._limits.slow:g} s, while other ranks exit", 1)

    def _check_gpus(self) -> None:
        """Collectives that were left to a stream have no caller to raise an error in, so theirs end the job."""
        devices = list(self._world.transports.devices.values())
        name = self._world.name(self._world.rank)
        for group in self._world.registry.groups.copy().values() if devices else ():
            if error := group.nccl.error():
                if any(device.stream_ordered for device in devices):
                    abort_job(f"mpitrain: on {name}, {error}", 1)
                group.abort(error)
        for queued in filter(None, (device.oldest_unfinished() for device in devices)):
            waited = time.monotonic() - max(queued.since, self._woke_at)
            if waited > self.timeout + self._turn:
                abort_job(f"mpitrain: the GPU of {name} has not finished {queued.what} after {waited:.0f} s", 1)

    def _overrun(self, rank: int, what: str, seconds: float, limit: float, stack: str) -> str:
        setting = "MPITRAIN_SLOW_TIMEOUT" if limit == self._limits.slow else "train.timeout or MPITRAIN_TIMEOUT"
        return (
            f"mpitrain: {self._world.name(rank)} has been busy with {what} for {seconds:.0f} s.\n{stack}"
            f"Ending the job. If that work is meant to take so long, raise {setting}."
        )

    def _follow_awaited(self, pending: Pending) -> None:
        """Asks a few ranks to tell of their exit. If some of a group have exited, one of the rest follows one."""
        if time.monotonic() - pending.awaited_since < TICK_SECONDS:
            return
        group = pending.group
        size = len(group.members)
        after = relays(group.rank, size)
        before = [(2 * group.rank - rank) % size for rank in after]
        for rank in after + before if pending.peer is None else [pending.peer]:
            if group.members[rank] not in self._followed:
                self._followed.add(group.members[rank])
                self._send(group.members[rank], "follow")

    def _waits_in_vain(self, pending: Pending) -> bool:
        """A rank that has exited without making the call will never make it."""
        long_ago = time.monotonic() - EXITED_SECONDS - self._turn
        if max(pending.awaited_since, self._excused_at) > long_ago:
            return False
        calls = {rank: calls for rank, (calls, heard) in self._exited.items() if heard < long_ago}
        return bool(calls) and any(rank in calls for rank in absent(pending, calls))

    def _ask_all(self) -> None:
        self._asking = True
        self._answers = {}
        size = self._world.size
        for rank in range(size):
            self._send(rank, "question")
        deadline = time.monotonic() + ANSWER_SECONDS
        while len(self._answers) < size and time.monotonic() < deadline and not self._stopped.wait(0.01):
            self._serve()
        self._stopped.wait(TICK_SECONDS)  # A lower rank's question may be on its way.
        self._serve()
        self._asking = False

    def _investigate(self, pending: Pending) -> None:
        excused_at = self._excused_at
        self._ask_all()
        if self._stopped.is_set() or pending.finished() or self._excused_at != excused_at:
            return
        if self._waits_in_vain(pending) or not self._excuse(pending):
            hosts = self._world.topology.hosts.tolist()
            report = describe_hang(pending, self._answers, hosts, self.timeout, self._guest_of)
            if not self._guest_of or pending.is_inside_mpi():
                abort_job(f"mpitrain: {report}", 1)
            pending.group.fail(report)

    def _excuse(self, pending: Pending) -> bool:
        """The clock stands still while any rank is busy, since the awaited ones may be waiting for it."""
        now = time.monotonic()
        for rank, work in latest_work(self._answers).items():
            if rank in self._answers and self._answers[rank].waited >= self.timeout / 2:
                continue  # It waits itself, whatever it has declared.
            age = min(-work.since, now - self._woke_at)
            if work.what and age > work.limit:
                stack = self._answers[rank].stack if rank in self._answers else "It does not answer.\n"
                abort_job(self._overrun(rank, work.what, age, work.limit, stack), 1)
            self._excused_at = max(self._excused_at, now if work.what else now - age)
            if work.what and now - max(pending.awaited_since, self._reminded_at) >= REMINDER_SECONDS:
                self._reminded_at = now
                say(f"mpitrain: {self._world.name(rank)} is still busy: {work.what}")
        return now - self._excused_at < self.timeout


def _stack(threads: list[int | None]) -> str:
    frames = sys._current_frames()
    return "".join(line for thread in threads if thread in frames for line in traceback.format_stack(frames[thread]))
