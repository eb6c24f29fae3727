"""Checkpoint files, which hold logical tensors and know no layout. docs/formats.md specifies them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain import storage
from mpitrain.config import Config, to_changes
from mpitrain.config.stored import stored_config
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.model import Parameter, Transformer
from mpitrain.model.parameter_groups import WEIGHTS
from mpitrain.model.parameters import Box
from mpitrain.run.files import FOLDER
from mpitrain.weights.spec import InferenceSpec, spec_of_old_run

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

VERSION = 3


class Checkpoint:
    def __init__(self, path: str | Path, comm: Communicator | None = None) -> None:
        """With a communicator it is collective."""
        self.file = storage.open(path, comm, kind="checkpoint", newest_version=VERSION)
        self.path = self.file.path
        self.source = str(self.path.absolute())
        self.config = stored_config(self.file.attributes["config"])
        self.progress: dict[str, Any] = self.file.attributes["progress"]
        self.step: int = self.progress["step"]
        self.model = self.config.model
        self.run = self.path.parent.parent if self.path.parent.name == FOLDER else None
        self.description = f"{self.run or self.path} at step {self.step} of {self.config.train.steps}"

    @cached_property
    def spec(self) -> InferenceSpec:
        if self.file.version < 3:
            return spec_of_old_run(self.config, self.progress["corpora"], self.vocabulary, self.run or self.path.parent)
        return InferenceSpec.from_json(self.file.attributes["spec"])

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_bytes(self.file.blob("vocabulary"))

    @cached_property
    def digest(self) -> str:
        return self.file.digest(WEIGHTS)

    def read(self, parameter: Parameter, box: Box, group: str = WEIGHTS) -> np.ndarray:
        return self.file.read(f"{group}/{parameter.name}", box)


def save(
    comm: Communicator,
    path: Path,
    config: Config,
    progress: dict[str, Any],
    vocabulary: Vocabulary,
    spec: InferenceSpec,
    dtype: np.dtype,
    pieces: Iterable[storage.Piece],
    verify: bool = False,
) -> None:
    """Collective. Over all ranks, `pieces` must cover each of the model's `checkpoint_shapes` once."""
    shapes = Transformer(config.model, train=config.train).checkpoint_shapes
    with storage.create(
        path,
        {name: (shape, dtype) for name, shape in shapes.items()},
        comm,
        kind="checkpoint",
        version=VERSION,
        attributes={"config": to_changes(config), "progress": progress, "spec": spec.to_json()},
        blobs={"vocabulary": vocabulary.to_bytes()},
        verify=verify,
    ) as file:
        file.write_pieces(pieces)
