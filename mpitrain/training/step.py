"""One optimiser step, and the record of how far a run has come."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpitrain.batch import Batch
from mpitrain.config import TrainConfig
from mpitrain.data.batches import Batches
from mpitrain.errors import MpitrainError
from mpitrain.kernels import Adam, random
from mpitrain.model.workspace import StepContext
from mpitrain.optim.adamw import Optimizer
from mpitrain.optim.lr_schedules import learning_rate
from mpitrain.parallel.engine import Engine

STEPS_TO_DOUBLE_SCALE = 2000


class NotFiniteError(MpitrainError):
    pass


@dataclass
class Progress:
    """With the weights and moments, all that a resumed run needs."""

    corpora: list[str]
    """Their digests."""
    position: Any
    """The epoch and cursor in each corpus."""
    step: int = 0
    updates: int = 0
    """Steps that were not skipped."""
    loss_scale: float = 2.0**16
    """Used under float16 only."""
    steps_at_scale: int = 0
    validated: int = 0
    """The step of the last validation."""
    best: dict[str, Any] | None = None
    """The best validation's record."""
    since_best: int = 0


class Stepper:
    def __init__(self, engine: Engine, optimizer: Optimizer, batches: Batches, config: TrainConfig, micros: int):
        self.engine, self.optimizer, self.batches, kernels = engine, optimizer, batches, engine.kernels
        self.config, self.micros = config, micros
        self.taken: tuple[Any, Batch, Any] | None = None
        self.training = StepContext(config, kernels.empty(1, np.uint64), kernels.empty(1, kernels.sum_dtype))
        self.scales_loss = kernels.dtype == np.float16

    def take(self, position: Any) -> tuple[Batch, Any]:
        """The batch at a position, packed, and the position after it. A step takes the next one's ahead."""
        if self.taken is None or self.taken[0] != position:
            with self.engine.executor.timeline.span("data"):
                self.taken = position, *self.batches.take(position, self.config.batch_tokens)
            self.engine.executor.pack(self.taken[1], self.micros)
        return self.taken[1:]

    def step(self, progress: Progress) -> dict[str, Any]:
        """Advances `progress`, and returns the step's metrics. Every rank decides from the same sums."""
        engine, config, step = self.engine, self.config, progress.step + 1
        timeline, scale = engine.executor.timeline, progress.loss_scale if self.scales_loss else 1.0
        batch, position = self.take(progress.position)
        tokens, lr = len(batch.labels), learning_rate(config, step)
        engine.kernels.upload(self.training.dropout_key, np.array([random.stable_hash(config.seed, step)], np.uint64))
        engine.kernels.upload(self.training.loss_scale, np.array([scale / tokens]))
        with np.errstate(all="ignore"):  # what is not finite is reported below, once
            losses = engine.executor.run(batch, self.micros, self.training, lambda: self.take(position))
            with timeline.span("gradient norm"):
                sums = np.array([losses[0], self.optimizer.squared_norm()])
                engine.comm.all_reduce(sums)
        loss, norm = float(sums[0]) / tokens, math.sqrt(sums[1]) / scale
        overflow = self.scales_loss and scale > 1 and math.isfinite(loss) and not math.isfinite(norm)
        if not (overflow or math.isfinite(loss + norm)):
            raise NotFiniteError(f"step {step} is not finite (loss {loss:g}, gradient norm {norm:g})")
        if not overflow:
            progress.updates += 1
            clipping = config.clip / norm if 0 < config.clip < norm else 1.0
            decays = config.beta1, config.beta2, config.epsilon, config.weight_decay
            with timeline.span("update"):
                self.optimizer.update(Adam(lr, *decays, progress.updates, clipping / scale))
        if self.scales_loss:
            self.adapt_scale(progress, overflow)
        progress.step, progress.position = step, position
        metrics = {"step": step, "loss": loss, "grad_norm": norm, "lr": lr, "tokens": tokens}
        return metrics | {"grad_norm": None, "skipped": True} if overflow else metrics

    @staticmethod
    def adapt_scale(progress: Progress, overflow: bool) -> None:
        progress.steps_at_scale += 1
        if overflow or progress.steps_at_scale >= STEPS_TO_DOUBLE_SCALE:
            progress.loss_scale *= 0.5 if overflow else 2
            progress.steps_at_scale = 0
