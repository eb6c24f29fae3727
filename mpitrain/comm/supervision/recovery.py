"""Lets the ranks go on together after some of them have dropped out of a piece of work, as in a failed test."""

import threading
import time
from collections import Counter
from typing import Any

from mpitrain.comm import mpi
from mpitrain.comm.group import Group
from mpitrain.comm.supervision.hang_report import absent

TICK_SECONDS = 0.05
DROPPED_OUT = "has dropped out, so this call cannot finish"


class Recovery:
    """A rank that drops out says how many calls it has made. Only a call that waits for it in vain is then failed.

    One that all its ranks have entered goes on, since some of them may be inside MPI, where nothing reaches them.
    """

    def __init__(self, meeting: Group) -> None:
        """Collective. `meeting` has all ranks, and is where they wait for each other afterwards."""
        self.was_interrupted = False
        self.last_words: dict[int, str] = {}
        """By the ranks that have dropped out."""
        self._meeting = meeting
        self._mpi = meeting.mpi.Dup()
        self._calls: dict[int, dict[str, int]] = {}
        self._sending: list[Any] = []
        self._renewals = 0
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mpitrain-recovery", daemon=True)
        self._thread.start()

    def drop_out(self, last_words: str) -> None:
        news = self._mpi.rank, self._meeting.registry.calls(), last_words
        self._sending = [self._mpi.isend(news, rank) for rank in range(self._mpi.size)]

    def forget(self, dropouts: int) -> None:
        """Collective, at the meeting after that many ranks have dropped out."""
        with self._lock:
            while len(self._calls) < dropouts:
                self._listen()
                time.sleep(0)
            self._calls = {}
            self.last_words = {}
            self.was_interrupted = False
            mpi.Request.Waitall(self._sending)
            self._mpi.Barrier()  # Nobody drops out anew before all have forgotten.

    def renew(self) -> None:
        """Collective. Gives every communicator that no rank has freed a clean start, whatever was left in it."""
        registry = self._meeting.registry
        groups = [group for group in registry.groups.copy().values() if group is not self._meeting and not group.freed]
        for group in groups:
            group.fail_here("this call was left unfinished by work that has failed")
        votes = self._mpi.allreduce(Counter(group.context for group in groups))
        numbers = {context: number for number, context in enumerate(sorted(votes))}
        self._renewals += 1
        for group in sorted(groups, key=lambda group: group.context):
            if votes[group.context] == group.size:
                registry.retired += registry.groups.pop(group.context).handles()
                handle = self._mpi.Create_group(self._mpi.group.Incl(group.members))
                group.connect(handle, f"renewal {self._renewals}.{numbers[group.context]}")
                registry.add(group)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _listen(self) -> None:
        while message := self._mpi.improbe():
            rank, self._calls[rank], self.last_words[rank] = message.recv()

    def _watch(self) -> None:
        suspects: set[Any] = set()
        while not self._stopped.wait(TICK_SECONDS):
            with self._lock:
                self._listen()
                suspects = self._interrupt(suspects) if self._calls else set()

    def _interrupt(self, suspects: set[Any]) -> set[Any]:
        """A call gets a tick's grace, since a transfer's data may be on its way. Gives those that have had it."""
        in_vain = set()
        for pending in tuple(self._meeting.engine.operations):
            group: Any = pending.group
            gone = [rank for rank in absent(pending, self._calls) if rank in self._calls]
            if gone and group is not self._meeting:
                in_vain.add(pending)
                if pending in suspects:
                    self.was_interrupted = True
                    group.fail_here(f"{self._meeting.name(gone[0])} {DROPPED_OUT}")
        return in_vain
