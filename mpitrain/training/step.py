"""One training step, from its batch to its updated weights. `Stepper.step` shows all of it, for every layout."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from mpitrain.config import Config
from mpitrain.data.batches import BatchSource, Position
from mpitrain.model.balance import Balance
from mpitrain.model.workspace import StepContext
from mpitrain.optim import Optimizer
from mpitrain.parallel.engine import Engine, StepBatch
from mpitrain.parallel.loader import DataLoader
from mpitrain.run.progress import NotFiniteError, Progress
from mpitrain.run.records import Record
from mpitrain.system.hashing import stable_hash
from mpitrain.training.rate import rate_at
from mpitrain.training.spikes import is_spike

STEPS_TO_DOUBLE_SCALE = 2000
STEPS_BETWEEN_POSITIONS = 100
"""From a logged position, `inspect --batch` finds the batches that follow."""


class Stepper:
    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer,
        batches: BatchSource,
        config: Config,
        position: Position,
        step: int = 0,
    ):
        kernels = engine.kernels
        self.engine = engine
        self.optimizer = optimizer
        self.batches = batches
        self.config = config.train
        self.loader = DataLoader(engine, batches, config, position, step)
        self.context = StepContext(config.train, kernels.empty(1, np.uint64), kernels.empty(1, kernels.sum_dtype))
        self.scales_loss = kernels.dtype == np.float16

    def step(self, progress: Progress) -> Record:
        """Advances `progress`, and returns the step's metrics. Every rank decides from the same sums."""
        engine, config = self.engine, self.config
        step = progress.step + 1
        lr = rate_at(config, progress, step)
        loss_scale = self.loss_scale(progress)

        # This rank's shard of the global batch, packed into micro-batches.
        batch = next(self.loader)
        self.set_context(dropout_key=stable_hash(config.seed, step), loss_weight=loss_scale / batch.tokens)
        balance = self.balance(batch, progress, loss_scale)

        with np.errstate(all="ignore"):  # What is not finite is reported below, once.
            # All micro-batches, in the order of the pipeline's schedule (parallel/schedules.py).
            # Tensor parallelism all-reduces inside each layer (parallel/tensor_parallel.py).
            # ZeRO-3 (FSDP) all-gathers a layer's weights before each pass through it (parallel/zero.py).
            # A gradient's all-reduce, or under ZeRO its reduce-scatter, starts as soon as the gradient is complete
            # (parallel/data_parallel.py).
            engine.forward_backward(batch, dataclasses.replace(self.context, balance=balance))
            self.loader.prefetch()
            engine.finish_gradient_sync()
            sums, scaled_norm = engine.all_reduce_metrics_and_gradient_norm()
        means = engine.loss.means(sums, batch.tokens)
        if balance:
            engine.comm.all_reduce(balance.counts)
            means["expert_load"] = balance.load()
        loss = means["loss"]
        norm = scaled_norm / loss_scale

        overflow = loss_scale > 1 and math.isfinite(loss) and not math.isfinite(norm)
        skipped = overflow or config.skips(step)
        if not skipped and not math.isfinite(loss + norm):
            too_large = ": too large for the sums of --bitwise" if config.bitwise and math.isinf(norm) else ""
            raise NotFiniteError(f"step {step} is not finite (loss {loss:g}, gradient norm {norm:g}{too_large})")
        skipped = skipped or is_spike(progress, config, loss, norm, batch.tokens / config.budget_at(step))
        if not skipped:
            # Each rank updates the weights that it owns (optim/), which under ZeRO are a shard.
            progress.updates += 1
            progress.expert_shares = balance.shares() if balance else progress.expert_shares
            clipping = config.clip / norm if 0 < config.clip < norm else 1.0
            self.optimizer.step(lr=lr, number=progress.updates, gradient_scale=clipping / loss_scale)
            # This is for ZeRO-1 and ZeRO-2 only. ZeRO-3 keeps its weights sharded, and gathers them in each pass.
            engine.all_gather_weights()

        self.adapt_loss_scale(progress, overflow)
        progress.step = step
        progress.position = batch.position
        progress.tokens_seen += batch.tokens
        metrics = {
            "step": step,
            **{name: float(mean) if math.isfinite(mean) else None for name, mean in means.items()},
            **batch.metrics,
            "grad_norm": norm if math.isfinite(norm) else None,
            "lr": lr,
            "tokens": batch.tokens,
            "source_rows": batch.rows.source,
            "target_rows": batch.rows.target,
            "epoch": self.batches.epochs(batch.position),
            "tokens_seen": progress.tokens_seen,
        }
        if step % STEPS_BETWEEN_POSITIONS == 0:
            metrics["position"] = batch.position
        return metrics | {"skipped": True} if skipped else metrics

    def balance(self, batch: StepBatch, progress: Progress, loss_scale: float) -> Balance | None:
        model = self.engine.model
        rows = {
            unit.name: batch.rows.source if unit.stack == "encoder" else batch.rows.target for unit in model.mixtures
        }
        if not (rows and batch.rows.target):  # GRPO passes no rows if each group's rewards are equal.
            return None
        return Balance(model.config, rows, progress.expert_shares, self.config.balance * loss_scale)

    def set_context(self, dropout_key: int, loss_weight: float) -> None:
        """They live on the device, so that a recorded CUDA graph sees each step's values."""
        self.engine.kernels.upload(self.context.dropout_key, np.array([dropout_key], np.uint64))
        self.engine.kernels.upload(self.context.loss_scale, np.array([loss_weight]))

    def loss_scale(self, progress: Progress) -> float:
        """Under float16 the loss is multiplied by this, so that small gradients do not round to 0."""
        return progress.loss_scale if self.scales_loss else 1.0

    def adapt_loss_scale(self, progress: Progress, overflow: bool) -> None:
        if not self.scales_loss:
            return
        progress.steps_at_scale += 1
        if overflow or progress.steps_at_scale >= STEPS_TO_DOUBLE_SCALE:
            progress.loss_scale *= 0.5 if overflow else 2
            progress.steps_at_scale = 0
