"""Checkpoint files, which hold logical tensors and know no layout. docs/formats.md specifies them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain import storage
from mpitrain.config import Config, changed, to_changes
from mpitrain.console import Console
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.model import Parameter, Transformer
from mpitrain.model.parameters import Box

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

VERSION = 2
WHOLE_VERSION = 1
"""A checkpoint that holds every weight needs nothing of version 2, which may leave out the frozen ones."""
FOLDER = "checkpoints"
WEIGHTS = "weights"
GROUPS = (WEIGHTS, "first_moment", "second_moment")


class Checkpoint:
    def __init__(self, path: str | Path, comm: Communicator | None = None) -> None:
        """With a communicator it is collective."""
        self.file = storage.open_file(path, "checkpoint", VERSION, comm)
        self.path = self.file.path
        self.source = str(self.path.absolute())
        self.config = changed(Config(), self.file.attributes["config"])
        self.progress: dict[str, Any] = self.file.attributes["progress"]
        self.step: int = self.progress["step"]
        self.model = self.config.model

    @property
    def window(self) -> int:
        """A language model that began from another still reads what that one could, however it was fine-tuned."""
        trained_on = self.config.data.window
        return max(trained_on, self.model.context) if trained_on and self.config.train.init else trained_on

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_bytes(self.file.blob("vocabulary"))

    @cached_property
    def digest(self) -> str:
        return self.file.digest(WEIGHTS)

    @property
    def description(self) -> str:
        train = self.config.train
        name = self.path.parent.parent if self.path.parent.name == FOLDER else self.path
        if self.step >= train.steps:
            return f"{name} at step {self.step}, its last"
        if 0 < train.patience <= self.progress["since_best"]:
            return f"{name} at step {self.step}, where it ran out of patience"
        return f"{name} at step {self.step} of {train.steps} (unfinished)"

    def read(self, parameter: Parameter, box: Box, group: str = WEIGHTS) -> np.ndarray:
        return self.file.read(f"{group}/{parameter.name}", box)


def save(
    comm: Communicator,
    path: Path,
    config: Config,
    progress: dict[str, Any],
    vocabulary: Vocabulary,
    dtype: np.dtype,
    pieces: Iterable[storage.Piece],
    verify: bool = False,
) -> None:
    """Collective. Over all ranks, `pieces` must cover every trained tensor of every group once."""
    model = Transformer(config.model, train=config.train)
    shapes = model.trained_shapes
    with storage.create(
        comm,
        path,
        kind="checkpoint",
        version=WHOLE_VERSION if shapes == model.shapes else VERSION,
        datasets={f"{group}/{name}": (shape, dtype) for group in GROUPS for name, shape in shapes.items()},
        attributes={"config": to_changes(config), "progress": progress},
        blobs={"vocabulary": vocabulary.to_bytes()},
        verify=verify,
    ) as file:
        file.write(pieces)


def path_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:08d}.h5"


def saved_steps(run: Path) -> list[int]:
    """Oldest first."""
    folder = run / FOLDER
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d{8,})\.h5", name)))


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
        listed = saved_steps(run) if comm is None else comm.on_root(lambda: saved_steps(run), bounded=True)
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
            if comm and comm.on_root(path_of(run, step).exists, bounded=True):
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
