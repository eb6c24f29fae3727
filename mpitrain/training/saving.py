"""Saves checkpoints so that a good one is never given up for a bad one."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.optim import Optimizer
from mpitrain.resolve.setup import Setup
from mpitrain.run.files import path_of, saved_steps
from mpitrain.run.folder import RunFolder
from mpitrain.run.progress import DivergedError, NotFiniteError, Progress
from mpitrain.storage import Piece
from mpitrain.training.background import BackgroundThread, Snapshot
from mpitrain.weights import checkpoint

SMALL_BYTES = 8 << 20
"""A smaller checkpoint is written in about the time that handing it to a thread would save."""


def finite(pieces: Iterable[Piece], step: int) -> Iterator[Piece]:
    """Weights whose squares overflow count as not finite: no forward pass survives them."""
    for piece in pieces:
        name, _, _, values = piece
        if name.startswith(checkpoint.WEIGHTS):
            with np.errstate(all="ignore"):
                if not np.isfinite(np.einsum("i,i", values, values)):  # np.dot would wake the threads of BLAS.
                    raise NotFiniteError(f"after step {step}, {name} is not finite or is about to overflow")
        yield piece


class Saver:
    """`save`, `prune`, `poll` and `wait` are collective."""

    def __init__(self, optimizer: Optimizer, setup: Setup, folder: RunFolder, progress: Progress, is_saved: bool):
        self.optimizer = optimizer
        self.engine = optimizer.engine
        self.comm = self.engine.comm
        self.config = setup.config
        self.corpora = setup.corpora
        self.vocabulary = setup.vocabulary
        self.spec = setup.spec
        self.folder = folder
        self.progress = progress
        self.saved = self.mark() if is_saved else None
        elements = sum(map(math.prod, self.engine.model.checkpoint_shapes.values()))
        self.size = elements * self.engine.kernels.sum_dtype.itemsize
        self.seconds = 0.0
        """How long the slowest save has taken, from its start to its name; 0 before the first has ended."""
        self._snapshot = Snapshot()
        self._thread: BackgroundThread | None = None
        self._has_begun_a_save = False
        self._verified = False
        self._published: list[Path] = []

    def mark(self) -> tuple[int, int]:
        return self.progress.step, self.progress.validated

    @property
    def unsaved(self) -> bool:
        """Whether there is progress that is neither saved nor being saved."""
        return self.saved != self.mark()

    def save(self, background: bool = False) -> None:
        """With `background`, and memory for a copy of the state, it returns once that copy is made."""
        self._finish_tasks()
        began = time.monotonic()
        with self.comm.together():
            for corpus in self.corpora:
                corpus.file.check_unchanged()
        self._agree()
        if self.progress.is_healthy:
            self.progress.healthy_steps = self.progress.results()
        pieces: Iterable[Piece] = self.optimizer.checkpoint_pieces()
        write = partial(self._write, progress=dataclasses.asdict(self.progress), began=began)
        if background and self.engine.layout.async_save and self.size >= SMALL_BYTES:
            self._thread = self._thread or BackgroundThread(self.comm)
            with self.comm.together():
                pieces = self._snapshot.take(pieces)
            self._thread.start(partial(write, pieces=pieces))
        else:
            write(self.comm, pieces=pieces)
        self.saved = self.mark()
        self._has_begun_a_save = True

    def _write(self, comm: Communicator, pieces: Iterable[Piece], progress: dict[str, Any], began: float) -> None:
        """A start's first checkpoint is read back: older ones are pruned only on a file system that has kept one."""
        path = path_of(self.folder.path, progress["step"])
        comm.ask_root(self.folder.flush_log)  # The metrics must never lag behind a checkpoint.
        checkpoint.save(
            comm,
            path,
            config=self.config,
            progress=progress,
            vocabulary=self.vocabulary,
            spec=self.spec,
            dtype=self.engine.kernels.sum_dtype,
            pieces=finite(pieces, progress["step"]),
            verify=not self._verified,
        )
        self._verified = True
        digest = comm.ask_root(lambda: checkpoint.Checkpoint(path).digest)
        self.folder.console.say(f"step {progress['step']}: saved, with weights of digest {digest}")
        self._published.append(path)
        self.seconds = max(self.seconds, time.monotonic() - began)

    def prune(self) -> None:
        """Removes old checkpoints. Behind a save that is under way, it waits for that to succeed."""
        if not self._has_begun_a_save:
            return
        spared = self.progress.never_pruned()
        run = self.folder.path
        keep = self.config.train.keep
        keep_every = self.config.train.keep_every

        def remove_old_checkpoints() -> None:
            for step in saved_steps(run)[:-keep] if keep else ():
                if step not in spared and not (keep_every and step % keep_every == 0):
                    path_of(run, step).unlink(missing_ok=True)

        if self._thread:
            self._thread.start(lambda comm: comm.ask_root(remove_old_checkpoints))
        else:
            self.comm.ask_root(remove_old_checkpoints)

    def poll(self) -> list[Path]:
        """The checkpoints that have been published since the last answer. Raises the error of a save that failed."""
        if self._agree():
            return []
        return self.wait()

    def wait(self) -> list[Path]:
        """As `poll`, once no save is under way."""
        self._finish_tasks()
        published, self._published = self._published, []
        return published

    def _finish_tasks(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread.raise_failure()

    def _agree(self) -> bool:
        """Whether any rank is still saving. The same all-reduce tells whether any has found a corpus touched."""
        is_saving = self._thread is not None and self._thread.is_busy
        flags = np.array([is_saving, *(corpus.file.touched for corpus in self.corpora)], np.int32)
        self.comm.all_reduce(flags, "max")
        for corpus, touched in zip(self.corpora, flags[1:], strict=True):
            if touched:
                corpus.file.verify_again(self.comm)
        return bool(flags[0])

    def close(self) -> None:
        """Lets a save that is under way end. It needs no other rank's main thread, so it serves after any failure."""
        if self._thread:
            self._thread.close()
            self._thread = None

    def most_at_once(self) -> int:
        """Those that are kept, the best, and the one being written."""
        train = self.config.train
        planned = train.steps // (train.save_every or train.steps) + 1
        for_good = train.steps // train.keep_every if train.keep_every else 0
        return for_good + (min(planned, train.keep + 2) if train.keep else planned)

    def explain(self, error: Exception) -> str:
        """The error's message, with what is safe and what to do. It says what the folder holds now."""
        self.close()
        if isinstance(error, DivergedError):
            after = max(self.progress.healthy_steps, default=0)
            self.comm.ask_root(partial(self.folder.set_aside, after=after, why="diverged"))
        steps = [step for step in saved_steps(self.folder.path) if step <= self.progress.step]
        text = str(error) if str(error).endswith((".", "?")) else f"{error}."
        if steps:
            text += f" The last good checkpoint is {path_of(self.folder.path, steps[-1])}."
        elif isinstance(error, DivergedError):
            text += " No checkpoint was saved before that."
        elif self._verified or self.folder.found:
            text += f" No checkpoint is left in {self.folder.path}: those that were saved have been removed."
        else:
            text += " No checkpoint has been saved yet."
        if isinstance(error, NotFiniteError | DivergedError):
            text += " Run again with a lower --lr, a longer --warmup or --set train.clip=1"
            if self.engine.kernels.dtype == np.float16:
                text += ", or with --precision bfloat16"
            if len(steps) > 1 and isinstance(error, NotFiniteError):
                text += "; if it fails at once, delete that checkpoint to go back further"
            text += "."
        return text
