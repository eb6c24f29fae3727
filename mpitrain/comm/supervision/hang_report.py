"""Turns the ranks' answers to the watchdog into the message that ends a hung job."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mpitrain.comm.progress import Pending

MOST_STACKS = 6


class Work(NamedTuple):
    """The latest that is known of a rank's `busy` blocks."""

    change: int
    what: str | None
    """None once it has ended."""
    limit: float
    since: float
    """On the clock of the rank that holds this; in an answer, counted from the time of the answer."""


class Answer(NamedTuple):
    calls: dict[str, int]
    """Collectives entered, by communicator."""
    exited: bool
    waits_in: str | None
    waited: float
    """By the threads that are busy, if any are."""
    work: dict[int, Work]
    stack: str


def latest_work(answers: dict[int, Answer]) -> dict[int, Work]:
    latest: dict[int, Work] = {}
    for answer in answers.values():
        for rank, work in answer.work.items():
            latest[rank] = max(latest.get(rank, work), work, key=lambda work: work.change)
    return latest


def absent(pending: Pending, calls: dict[int, dict[str, int]]) -> list[int]:
    """The world ranks that are not known to have done their part."""
    group = pending.group
    if pending.peer is not None:
        return [group.members[pending.peer]]
    entered = {rank: counts.get(group.context, math.inf) for rank, counts in calls.items()}
    return [member for member in group.members if entered.get(member, 0) < pending.number]


def spans(numbers: Iterable[int]) -> str:
    """As in "0-3, 6"."""
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def name_ranks(ranks: Iterable[int], hosts: list[str]) -> str:
    """As in "ranks 0-3, 6 on a; rank 9 on b"."""
    by_host = defaultdict(list)
    for rank in sorted(ranks):
        by_host[hosts[rank]].append(rank)
    return "; ".join(f"rank{'s' if here[1:] else ''} {spans(here)} on {host}" for host, here in by_host.items())


def describe_hang(
    pending: Pending, answers: dict[int, Answer], hosts: list[str], timeout: float, guest_of: list[int] | None
) -> str:
    rank = pending.group.members[pending.group.rank]
    exited = {rank for rank, answer in answers.items() if answer.exited}
    missing = absent(pending, {rank: answer.calls for rank, answer in answers.items()})
    number = f" (collective {pending.number})" if pending.peer is None else ""
    whom = f"for {name_ranks(missing, hosts)}" if missing else "although all its ranks have entered it"
    lines = [
        f"{name_ranks([rank], hosts)} has waited "
        f"{time.monotonic() - pending.awaited_since:.0f} s in {pending.what}{number} {whom}."
    ]
    if guest_of and (in_world := [guest_of[rank] for rank in missing]) != missing:
        lines.append(f"Those are ranks of the wrapped communicator; in MPI.COMM_WORLD, it waits for {spans(in_world)}.")
    states = defaultdict(list)
    for rank in dict.fromkeys([*missing, *range(len(hosts))]):  # those who are awaited come first
        if rank in exited:
            state = "has exited"
        elif rank not in answers:
            state = "does not answer (stopped, cut off, or in code that holds the GIL)"
        else:
            doing = f"waits in {answers[rank].waits_in}" if answers[rank].waits_in else "is not communicating"
            state = f"{doing}:\n{answers[rank].stack.rstrip()}"
        states[state].append(rank)
    for index, (state, ranks) in enumerate(states.items()):
        shown = state if index < MOST_STACKS else state.partition(":\n")[0]
        lines.append(f"{name_ranks(ranks, hosts)} {shown}")
    if not exited.intersection(missing):
        ending = "Giving up" if guest_of else "Ending the job"
        lines.append(
            f"{ending} after the time-out of {timeout:g} s. If that work is meant to take so long, "
            "put it in `with comm.busy(...)`, or raise the time-out with MPITRAIN_TIMEOUT."
        )
    return "\n".join(lines)
