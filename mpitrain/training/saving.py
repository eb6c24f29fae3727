"""Saves checkpoints so that a good one is never given up for a bad one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from mpitrain.optim.adamw import Optimizer
from mpitrain.storage import Piece
from mpitrain.training.run_folder import RunFolder
from mpitrain.training.setup import Setup
from mpitrain.training.step import NotFiniteError, Progress
from mpitrain.weights import checkpoint


def finite(pieces: Iterable[Piece], step: int) -> Iterator[Piece]:
    """Weights whose squares overflow count as not finite: no forward pass survives them."""
    for piece in pieces:
        name, _, _, values = piece
        if name.startswith(checkpoint.WEIGHTS):
            with np.errstate(all="ignore"):
                if not np.isfinite(np.dot(values, values)):
                    raise NotFiniteError(f"after step {step}, {name} is not finite or is about to overflow")
        yield piece


class Saver:
    def __init__(self, optimizer: Optimizer, setup: Setup, folder: RunFolder, progress: Progress, resumed: bool):
        self.optimizer, self.engine, self.folder, self.progress = optimizer, optimizer.engine, folder, progress
        self.config, self.vocabulary = setup.config, setup.corpora[0].vocabulary
        self.steps = [step for step in folder.found if step <= progress.step]
        self.saved = self.mark() if resumed else None
        self.size = len(checkpoint.GROUPS) * self.engine.model.parameter_count * self.engine.kernels.sum_dtype.itemsize

    def mark(self) -> tuple[int, int]:
        return self.progress.step, self.progress.validated

    @property
    def unsaved(self) -> bool:
        return self.saved != self.mark()

    def save(self) -> None:
        step = self.progress.step
        self.folder.sync()
        contents = self.config, dataclasses.asdict(self.progress), self.vocabulary, self.engine.kernels.sum_dtype
        pieces = finite(self.optimizer.checkpoint_pieces(), step)
        checkpoint.save(self.engine.comm, checkpoint.path_of(self.folder.path, step), *contents, pieces)
        self.saved, self.steps = self.mark(), sorted({*self.steps, step})

    def prune(self) -> None:
        best = self.progress.best["step"] if self.progress.best else None
        self.folder.prune(self.config.train.keep, best)

    def most_at_once(self) -> int:
        """Those that are kept, the best, and the one being written."""
        train = self.config.train
        planned = train.steps // (train.save_every or train.steps) + 1
        return min(planned, train.keep + 2) if train.keep else planned

    def explain(self, error: Exception) -> str:
        """The error's message, with what is safe and what to do."""
        text = str(error) if str(error).endswith((".", "?")) else f"{error}."
        if self.steps:
            text += f" The last good checkpoint is {checkpoint.path_of(self.folder.path, self.steps[-1])}."
        else:
            text += " No checkpoint has been saved yet."
        return f"{text} {self.advice_on_divergence()}" if isinstance(error, NotFiniteError) else text

    def advice_on_divergence(self) -> str:
        advice = "Run again with a lower --lr, a longer --warmup or --set train.clip=1"
        if self.engine.kernels.dtype == np.float16:
            advice += ", or with --precision bfloat16"
        if len(self.steps) > 1:
            advice += "; if it fails at once, delete that checkpoint to go back further"
        return advice + "."
