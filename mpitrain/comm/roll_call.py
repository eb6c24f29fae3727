"""Waits for all ranks to come to `world` or `wrap`, and names those that do not.

There is no communicator of our own yet. So the roll is called on the program's, but only once the wait has failed.
"""

import atexit
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from mpitrain.comm import launcher, mpi
from mpitrain.comm.errors import CommError
from mpitrain.comm.supervision.aborting import abort_job
from mpitrain.comm.supervision.hang_report import spans
from mpitrain.comm.supervision.limits import ANSWER_SECONDS, turn_to_speak

NO_CONTACT = (
    "MPI started, but the ranks could not reach each other. On hosts with several network "
    "interfaces, name the right one (OMPI_MCA_btl_tcp_if_include, UCX_NET_DEVICES), and check for a firewall"
)
LISTENING_AFTER_SECONDS = 0.5


def await_world(seconds: float) -> None:
    def end_job(absent: list[int]) -> None:
        message = (
            f"mpitrain: {_waited('world()', mpi.COMM_WORLD, seconds, absent)}. Every rank of the job must call it; "
            "for only some of them, pass their mpi4py communicator to mpitrain.comm.wrap, or as comm=."
        )
        abort_job(message if launcher.is_on_one_host() else f"{message}\nIf all did call it: {NO_CONTACT}", 1)

    _await_all(mpi.COMM_WORLD, seconds, end_job)


def await_wrapped(ranks: Any, seconds: float) -> None:
    if absent := _await_all(ranks, seconds, lambda _: None):
        error = CommError(f"{_waited('wrap()', ranks, seconds, absent)}; every rank of the communicator must call it")
        # If the program dies of this, the end of MPI would wait for the same ranks for ever.
        atexit.register(lambda: getattr(sys, "last_value", None) is error and abort_job(None, 1))
        raise error


def _waited(call: str, ranks: Any, seconds: float, absent: list[int]) -> str:
    in_world = ranks.group.Translate_ranks(absent, mpi.COMM_WORLD.group)
    alias = "" if in_world == absent else f" ({spans(in_world)} in MPI.COMM_WORLD)"
    named = f"rank{'s' if absent[1:] else ''} {spans(absent)}{alias}"
    return f"rank {ranks.rank} has waited {seconds:g} s in {call} for {named}"


def _await_all(ranks: Any, seconds: float, on_absence: Callable[[list[int]], None]) -> list[int]:
    """Gives the ranks that have not come. The one that calls the roll runs `on_absence` before it tells the others."""
    arrived = ranks.Ibarrier()
    tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
    began = time.monotonic()
    ask_at = seconds + turn_to_speak(ranks.rank, ranks.size)
    judge_at = math.inf
    present = {ranks.rank}
    sending = []
    while not arrived.Test():
        waited = time.monotonic() - began
        while waited > min(LISTENING_AFTER_SECONDS, seconds) and (message := ranks.improbe(tag=tag)):
            kind, contents = message.recv()
            if kind == "verdict":
                return contents
            present.add(contents)
            if kind == "question":
                sending.append(ranks.isend(("answer", ranks.rank), contents, tag))
                ask_at = max(ask_at, waited + 2 * ANSWER_SECONDS)
        if waited > ask_at:
            sending += [ranks.isend(("question", ranks.rank), rank, tag) for rank in range(ranks.size)]
            ask_at = math.inf
            judge_at = waited + ANSWER_SECONDS
        if waited > judge_at and (absent := sorted(set(range(ranks.size)) - present)):
            on_absence(absent)
            mpi.Request.Waitall([ranks.isend(("verdict", absent), rank, tag) for rank in present - {ranks.rank}])
            return absent
        time.sleep(min(waited / 8, 0.02))
    return []
