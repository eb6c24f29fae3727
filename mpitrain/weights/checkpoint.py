"""Checkpoint files, which hold logical tensors and know no layout. docs/formats.md specifies them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain import storage
from mpitrain.config import Config, changed, to_changes
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.model import Parameter, Transformer
from mpitrain.model.parameters import Box
from mpitrain.run.files import FOLDER

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

VERSION = 2
WHOLE_VERSION = 1
"""A checkpoint that holds every weight needs nothing of version 2, which may leave out the frozen ones."""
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
