"""Times a schedule without running it, and so shows whether it can deadlock.

Nothing is buffered: as in the executor, a message stays with its sender, and travels only once its
receiver has reached the action that needs it. A stage's step ends when all of its messages have left.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpitrain.parallel.schedules import Action


class DeadlockError(Exception):
    pass


class Simulation(NamedTuple):
    spans: dict[Action, tuple[float, float]]
    ends: list[float]
    """When each stage is free."""

    @property
    def seconds(self) -> float:
        return max(self.ends)


def needs(action: Action, chunks: int) -> Action | None:
    """The action whose output this one takes."""
    kind, micro, chunk = action
    if kind == "forward":
        return Action(kind, micro, chunk - 1) if chunk else None
    if kind == "weights":
        return Action("backward", micro, chunk)
    return Action(kind, micro, chunk + 1) if chunk + 1 < chunks else Action("forward", micro, chunk)


def simulate(
    schedule: Sequence[Sequence[Action]],
    seconds: Callable[[Action], float],
    transfer_seconds: Callable[[int], float] = lambda chunk: 0.0,
) -> Simulation:
    """`schedule` has each stage's actions; `transfer_seconds(c)` is for the activations that enter chunk c."""
    stages, chunks = len(schedule), 1 + max(action.chunk for actions in schedule for action in actions)
    queues, ready = [deque(actions) for actions in schedule], list(range(stages))
    spans: dict[Action, tuple[float, float]] = {}
    waiting: dict[Action, int] = {}
    clocks, sent = [0.0] * stages, [0.0] * stages
    while ready:
        stage = ready.pop()
        while queues[stage]:
            action, start = queues[stage][0], clocks[stage]
            if (needed := needs(action, chunks)) is not None:
                if needed not in spans:
                    waiting[needed] = stage
                    break
                if (sender := needed.chunk % stages) != stage:
                    start = max(start, spans[needed][1]) + transfer_seconds(max(needed.chunk, action.chunk))
                    sent[sender] = max(sent[sender], start)
            clocks[stage] = start + seconds(action)
            spans[queues[stage].popleft()] = start, clocks[stage]
            if action in waiting:
                ready.append(waiting.pop(action))
    if any(queues):
        raise DeadlockError(", ".join(f"stage {at} waits at {queue[0]}" for at, queue in enumerate(queues) if queue))
    return Simulation(spans, list(map(max, clocks, sent)))
