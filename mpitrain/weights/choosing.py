"""Which of a run's checkpoints is meant, and opening it whole."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from mpitrain import storage
from mpitrain.config import to_changes
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.run.files import path_of, saved_steps
from mpitrain.weights.checkpoint import WEIGHTS, Checkpoint

if TYPE_CHECKING:
    from mpitrain.comm import Communicator


Which = Literal["best if validated", "best", "last"]
T = TypeVar("T")


def ask(comm: Communicator | None, look: Callable[[], T]) -> T:
    return comm.ask_root(look) if comm else look()


def split_step(name: str | os.PathLike[str]) -> tuple[Path, int | None]:
    """The run and step of RUN@STEP. Any other name, such as that of a folder with an @, has no step."""
    run, _, step = os.fspath(name).rpartition("@")
    if step.isdecimal() and os.path.isdir(run) and not os.path.exists(name):
        return Path(run), int(step)
    return Path(name), None


def open_whole(comm: Communicator | None, path: Path, prefix: str) -> Checkpoint:
    """With a communicator it is collective, and every rank comes to the same verdict."""
    checkpoint = Checkpoint(path, comm)
    checkpoint.file.verify(comm, prefix)
    return checkpoint


def newest_whole(
    comm: Communicator | None, run: Path, count: int, prefix: str | None
) -> tuple[list[Checkpoint], list[storage.DamagedError]]:
    """Up to `count` checkpoints whose datasets under `prefix` (if any) are whole, oldest first; and the damage met.

    Training may prune the run meanwhile. An open file outlives its name, so all are opened before any is verified.
    One that has gone has made way for a newer one, so the folder is then listed again.
    """
    opened: dict[int, Checkpoint] = {}
    verified: set[int] = set()
    passed_over: set[int] = set()
    damage: list[storage.DamagedError] = []
    while True:
        steps = sorted({*ask(comm, lambda: saved_steps(run)), *opened} - passed_over)[-count:]
        try:
            for step in steps:
                if step not in opened:
                    opened[step] = Checkpoint(path_of(run, step), comm)
            for step in reversed(steps):
                if prefix is not None and step not in verified:
                    opened[step].file.verify(comm, prefix)
                    verified.add(step)
            return [opened[step] for step in steps], damage
        except storage.MissingError:
            if comm and comm.ask_root(path_of(run, step).exists):
                raise  # It is there, but not for every rank.
            passed_over.add(step)
        except storage.DamagedError as error:
            passed_over.add(step)
            damage.append(error)


def newest(comm: Communicator | None, run: Path, console: Console) -> Checkpoint | None:
    """For resuming, which alone may pass over damage, since it trains the lost steps again."""
    found, damage = newest_whole(comm, run, 1, prefix="")
    for error in damage if found else damage[:-1]:
        console.say(f"WARNING: {error}. Falling back to the checkpoint before it.")
    if damage and not found:
        raise InputError(f"{damage[-1]}; and {run} has no other whole checkpoint")
    return found[0] if found else None


def refusal(run: Path, error: storage.DamagedError) -> InputError:
    return InputError(f"{error}. To take another checkpoint, name it as {run}@STEP.")


def state_of(last: Checkpoint) -> str:
    train = last.config.train
    if last.step >= train.steps:
        return f"finished at step {last.step}"
    if 0 < train.patience <= last.progress["since_best"]:
        return f"out of patience at step {last.step}"
    return f"unfinished at step {last.step} of {train.steps}"


def open_from_run(comm: Communicator | None, run: Path, which: Which) -> Checkpoint:
    found, damage = newest_whole(comm, run, 1, prefix=None)
    if damage:
        raise damage[0]
    if not found:
        raise InputError(f"{run} has no checkpoint: it is not a run, or has not saved one yet")
    chosen = last = found[0]
    best = (last.progress["best"] or {}).get("step")  # Step 0 is the model that the run began from, and not its work.
    if which == "best" and not best:
        raise InputError(f"{run} has no best checkpoint among those it trained. Leave out --best to take its last")
    if which != "last" and best and best != last.step:
        try:
            chosen = Checkpoint(path_of(run, best), comm)
        except storage.MissingError as error:
            raise InputError(f"the best of {run} was step {best}, but {error}. --last takes its newest") from None
    chosen.file.verify(comm, WEIGHTS)
    role = "best" if best and chosen.step == best else "last"
    chosen.description = f"{run} at step {chosen.step}, its {role} ({state_of(last)})"
    return chosen


def open_checkpoint(name: str | Path, comm: Communicator | None = None, which: Which = "last") -> Checkpoint:
    """A checkpoint file, RUN@STEP, or one of a run's, with its weights verified. With `comm` it is collective."""
    path, step = ask(comm, lambda: split_step(name))
    if step is not None:
        if step not in (steps := ask(comm, lambda: saved_steps(path))):
            kept = ", ".join(map(str, steps[-20:])) or "none"
            raise InputError(f"{path} has no checkpoint of step {step}; the steps that it keeps are: {kept}")
        path = path_of(path, step)
    if not ask(comm, path.is_dir):
        return open_whole(comm, path, WEIGHTS)
    try:
        return open_from_run(comm, path, which)
    except storage.DamagedError as error:
        raise refusal(path, error) from None


def describe(path: str | Path) -> dict[str, Any]:
    checkpoint = open_checkpoint(path)
    settings = to_changes(checkpoint.config)
    shapes = (shape for name, (shape, _) in checkpoint.file.datasets.items() if name.startswith(WEIGHTS))
    return {
        "format": checkpoint.file.version,
        "type": "checkpoint",
        "path": str(checkpoint.path),
        "digest": checkpoint.digest,
        "step": checkpoint.step,
        "parameters": sum(map(math.prod, shapes)),
        "best": checkpoint.progress["best"],
        "window": checkpoint.spec.window,
        "directions": [str(direction) for direction in checkpoint.spec.directions],
        **({"base": base} if (base := checkpoint.progress.get("base")) else {}),
        "model": {key.removeprefix("model."): value for key, value in settings.items() if key.startswith("model.")},
    }
