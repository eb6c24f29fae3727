"""What the head asks of a training loss. The losses themselves are in `mpitrain.losses`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from mpitrain.batch import Batch
from mpitrain.kernels import NO_LABEL
from mpitrain.model.logits import Logits
from mpitrain.model.workspace import Workspace

REFERENCE = "reference"
"""The column with the reference's log-probability of each label. A stored reference keeps only sequences' sums."""


def labelled_rows(work: Workspace) -> np.ndarray:
    return np.flatnonzero(work.kernels.download(work.batch.labels) != NO_LABEL)


def scored_rows(work: Workspace) -> np.ndarray | None:
    """Leaves out rows without loss, such as a chat's prompts. A device keeps them, so that its shapes repeat."""
    if work.kernels.on_device or NO_LABEL not in work.batch.labels:
        return None
    return labelled_rows(work)


class Loss(ABC):
    """It holds no arrays. In a dry run the logits have no values, and it must ask for the same memory and rounds."""

    metrics: tuple[str, ...] = ("loss",)
    """The columns that it records. The step sums each, and `means` makes the log's numbers of them."""
    validated: tuple[str, ...] = ()
    """Those of its `means` that validation gives, by `evaluate`, in place of the plain cross-entropy."""
    is_like_cross_entropy = True
    """Whether a value far above a uniform guess's cross-entropy shows that the run has diverged."""
    needs_reference = False
    """Whether it reads the column `REFERENCE`, which the engine then fills."""
    stores_reference = False
    """Whether the sums over a corpus's sequences are all that it needs of the reference."""
    repeats_prompts = False
    """Whether neighbouring sequences often begin alike, so that it pays to compute those rows once."""
    replayable = False
    """Whether it calls nothing but kernels, so that a CUDA graph can record it."""
    smoothing = 0.0
    temperature = 1.0
    """It divides the logits that the loss is given."""
    neighbours = 1
    """So many of its rows in a row belong together, and lie in one chunk."""

    def expand(self, batch: Batch) -> Batch:
        """The examples that pass through the model for a micro-batch."""
        return batch

    def count(self, batch: Batch) -> tuple[int, ...]:
        """What it divides by, beside the tokens. Their sums over the step become the note "counts"."""
        return ()

    def means(self, sums: Mapping[str, float], tokens: int) -> dict[str, float]:
        return {name: total / tokens for name, total in sums.items()}

    def evaluate(self, logits: Logits) -> None:
        """Records the metrics alone. Only a loss that names some as `validated` needs it."""
        raise NotImplementedError

    def rows(self, work: Workspace) -> np.ndarray | None:
        """The rows whose logits it needs, in its order; None for all."""
        return labelled_rows(work)

    @abstractmethod
    def differentiate(self, logits: Logits) -> None:
        """Replaces each chunk of `logits.backward()` by its gradient, and records the metrics."""
