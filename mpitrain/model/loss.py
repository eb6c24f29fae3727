"""What the head asks of a training loss. The losses themselves are in `mpitrain.losses`."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from mpitrain.batch import Batch
from mpitrain.kernels import NO_LABEL
from mpitrain.model.logits import Logits
from mpitrain.model.workspace import Workspace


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
    """The columns that it records. Each is logged as its sum over the step, divided by the step's tokens."""
    replayable = False
    """Whether it calls nothing but kernels, so that a CUDA graph can record it."""
    smoothing = 0.0
    neighbours = 1
    """So many of its rows in a row belong together, and lie in one chunk."""

    def expand(self, batch: Batch) -> Batch:
        """The examples that pass through the model for a micro-batch."""
        return batch

    def rows(self, work: Workspace) -> np.ndarray | None:
        """The rows whose logits it needs, in its order; None for all."""
        return labelled_rows(work)

    @abstractmethod
    def differentiate(self, logits: Logits) -> None:
        """Replaces each chunk of `logits.backward()` by its gradient, and records the metrics."""
