"""Which of a run's checkpoints is meant, and opening it whole."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpitrain import storage
from mpitrain.config import to_changes
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.run.files import path_of, saved_steps
from mpitrain.weights.checkpoint import WEIGHTS, Checkpoint

if TYPE_CHECKING:
    from mpitrain.comm import Communicator


def open_whole(comm: Communicator | None, path: Path, prefix: str) -> Checkpoint:
    """With a communicator it is collective, and every rank comes to the same verdict."""
    checkpoint = Checkpoint(path, comm)
    checkpoint.file.verify(comm, prefix)
    return checkpoint


def newest_whole(
    comm: Communicator | None, run: Path, count: int, prefix: str
) -> tuple[list[Checkpoint], list[storage.DamagedError]]:
    """Up to `count` checkpoints whose datasets under `prefix` are whole, oldest first; and those that were not.

    Training may prune the run meanwhile. An open file outlives its name, so all are opened before any is verified.
    One that has gone has made way for a newer one, so the folder is then listed again.
    """
    opened: dict[int, Checkpoint] = {}
    verified: set[int] = set()
    passed_over: set[int] = set()
    damage: list[storage.DamagedError] = []
    while True:
        listed = saved_steps(run) if comm is None else comm.ask_root(lambda: saved_steps(run))
        steps = sorted({*listed, *opened} - passed_over)[-count:]
        try:
            for step in steps:
                if step not in opened:
                    opened[step] = Checkpoint(path_of(run, step), comm)
            for step in reversed(steps):
                if step not in verified:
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


def newest(comm: Communicator | None, run: Path, console: Console, prefix: str = "") -> Checkpoint | None:
    """A run's newest checkpoint whose datasets under `prefix` are whole; None if it has never saved one."""
    found, damage = newest_whole(comm, run, 1, prefix)
    for error in damage if found else damage[:-1]:
        console.say(f"WARNING: {error}. Falling back to the checkpoint before it.")
    if damage and not found:
        raise InputError(f"{damage[-1]}; and {run} has no other whole checkpoint")
    return found[0] if found else None


def open_best(comm: Communicator | None, run: str | Path, console: Console) -> Checkpoint:
    """The checkpoint of a run's best validation, with its weights verified."""
    if not Path(run).is_dir():
        raise InputError(f"--best needs a run folder, and {run} is not one")
    last = open_checkpoint(run, comm, console)
    if not last.progress["best"]:
        raise InputError(f"{run} has no best checkpoint: it has not been validated. Leave out --best to take its last")
    step = last.progress["best"]["step"]
    if step == last.step:
        return last
    try:
        return open_whole(comm, path_of(Path(run), step), WEIGHTS)
    except storage.MissingError as error:
        raise InputError(f"the best validation of {run} was at step {step}, but {error}") from None


def open_checkpoint(path: str | Path, comm: Communicator | None = None, console: Console | None = None) -> Checkpoint:
    """A checkpoint file, or a run folder's newest, with its weights verified."""
    if not Path(path).is_dir():
        return open_whole(comm, Path(path), WEIGHTS)
    checkpoint = newest(comm, Path(path), console or Console(True), WEIGHTS)
    if checkpoint is None:
        raise InputError(f"{path} has no checkpoint: it is not a run, or has not saved one yet")
    return checkpoint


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
        **({"base": base} if (base := checkpoint.progress.get("base")) else {}),
        "model": {key.removeprefix("model."): value for key, value in settings.items() if key.startswith("model.")},
    }
