"""Pipeline schedules as data: each stage's list of actions. Gradient accumulation is the one-stage case."""

from __future__ import annotations

from typing import Literal, NamedTuple

from mpitrain.config import Layout


class Action(NamedTuple):
    kind: Literal["forward", "backward", "weights"]
    """Where a schedule has `weights` actions, `backward` leaves the weights' gradients to them."""
    micro: int
    chunk: int


def alternate(forwards: list[Action], backwards: list[Action], ahead: int) -> list[Action]:
    """Runs some forward passes ahead, then one of each in turn, then the remaining backward ones."""
    steady = list(zip(forwards[ahead:], backwards, strict=False))
    return [*forwards[:ahead], *(action for pair in steady for action in pair), *backwards[len(steady) :]]


def passes(stage: int, micros: int) -> tuple[list[Action], list[Action]]:
    forwards = [Action("forward", micro, stage) for micro in range(micros)]
    return forwards, [action._replace(kind="backward") for action in forwards]


def gpipe(stage: int, layout: Layout, micros: int) -> list[Action]:
    """GPipe: all forward passes, then all backward ones."""
    return alternate(*passes(stage, micros), ahead=micros)


def one_forward_one_backward(stage: int, layout: Layout, micros: int) -> list[Action]:
    """1F1B: a stage warms up with one forward pass for each stage after it, and then alternates."""
    return alternate(*passes(stage, micros), ahead=layout.pp - 1 - stage)


def interleaved(stage: int, layout: Layout, micros: int) -> list[Action]:
    """Rounds of `pp` micro-batches go through each of the stage's chunks in turn.

    A short last round is scheduled as a full one and thinned out: a part of a sound order is sound.
    """
    stages, chunks = layout.pp, range(stage, layout.chunks, layout.pp)
    rounds = [range(first, first + stages) for first in range(0, micros, stages)]
    forwards = [Action("forward", micro, chunk) for group in rounds for chunk in chunks for micro in group]
    backwards = [Action("backward", micro, chunk) for group in rounds for chunk in chunks[::-1] for micro in group]
    ahead = 2 * (stages - 1 - stage) + (len(chunks) - 1) * stages
    return [action for action in alternate(forwards, backwards, ahead) if action.micro < micros]


def zero_bubble(stage: int, layout: Layout, micros: int) -> list[Action]:
    """Known as ZB-H1: stage s runs its weight gradients s micro-batches late, in time that 1F1B leaves idle."""
    actions = []
    for action in one_forward_one_backward(stage, layout, micros):
        actions.append(action)
        if action.kind == "backward" and action.micro >= stage:
            actions.append(Action("weights", action.micro - stage, stage))
    return actions + [Action("weights", micro, stage) for micro in range(max(micros - stage, 0), micros)]


SCHEDULES = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
}


def actions_of(stage: int, layout: Layout, micros: int) -> list[Action]:
    return SCHEDULES[layout.schedule if layout.pp > 1 else "1f1b"](stage, layout, micros)


def last_kind(layout: Layout) -> str:
    """The kind of action that ends a micro-batch's stay on a chunk."""
    return "weights" if layout.schedule == "zero-bubble" and layout.pp > 1 else "backward"
