"""R-Drop (Liang et al., 2021): each example passes twice, with other dropout masks, and the two must agree.

A token's loss is the mean of its two cross-entropies, plus alpha / 4 * (KL(p || q) + KL(q || p)), which is half of
the paper's. With logits a and b, the two divergences add up to E_p[a - b] + E_q[b - a]. So each row needs just one
sum over the vocabulary, its `gap`, which tiles and tensor ranks can add up in parts.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np

from mpitrain.batch import Batch, offsets_of
from mpitrain.config import TrainConfig
from mpitrain.errors import InputError
from mpitrain.kernels import Accum, Float
from mpitrain.losses.cross_entropy import CrossEntropy
from mpitrain.model.logits import Logits
from mpitrain.model.loss import Loss, labelled_rows
from mpitrain.model.output_layer import LogitBuffer, LogitChunk
from mpitrain.model.workspace import Workspace

SECOND_PASS = 1 << 30
"""Added to the global token index of a repeated row, which gives it dropout masks of its own."""


class DoubledBatch(Batch):
    """The second half of its examples repeats the first."""

    def token_indices(self, first: int, rows: int) -> np.ndarray:
        once = super().token_indices(first, rows // 2)
        return np.concatenate([once, once + SECOND_PASS])


def by_pair(x: LogitBuffer) -> Annotated[Float, "chunk_rows/2 2 vocab/(tp*tiles)"]:
    return x.reshape(len(x) // 2, 2, x.shape[1])


class Divergence:
    """Between neighbouring rows. It computes with plain array operations, which a dry run's arrays do not have."""

    def __init__(self, logits: Logits) -> None:
        self.logits = logits
        self.work = work = logits.work
        self.buffers = work.scratch.take(3, logits.buffer.size)
        self.partial_gaps = work.scratch.take(logits.tiles, len(logits), dtype=work.kernels.sum_dtype)
        self.gap = work.scratch.take(len(logits), dtype=work.kernels.sum_dtype)

    def compare(self, chunk: LogitChunk) -> None:
        """Takes what is needed of a chunk before its logits are overwritten, and finds its part of the gaps."""
        work = self.work
        rows, logits = chunk.rows, chunk.logits
        self.logits.score_chunk(chunk)
        self.p, self.difference, product = (each[: logits.size].reshape(logits.shape) for each in self.buffers)
        work.kernels.copy(self.p, logits)
        softmax = work.tables.constants(1.0, 0.0, 0.0)
        one = work.scratch.put(np.ones(1), work.kernels.sum_dtype)
        work.kernels.loss_backward(self.p, self.logits.log_z[rows], self.logits.labels[rows], 0, softmax, one)
        if not work.dry_run:
            np.subtract(by_pair(logits), by_pair(logits)[:, ::-1], out=by_pair(self.difference))
            np.multiply(self.p, self.difference, out=product)
            self.partial_gaps[chunk.tile, rows] = product.sum(axis=1, dtype=self.gap.dtype)

    def sum_gaps(self, rows: slice) -> None:
        """Over tiles and tensor ranks."""
        parts = self.work.hooks.all_gather_over_tensor_ranks(self.partial_gaps[:, rows], self.work.scratch)
        if not self.work.dry_run:
            self.gap[rows] = parts.sum(axis=0)

    def add_gradient(self, chunk: LogitChunk, factor: Annotated[Accum, "1"]) -> None:
        """The divergences' gradient by a is p * (a - b - gap + 1) - q."""
        gradient = self.difference
        gradient -= (self.gap[chunk.rows] - 1)[:, None]
        gradient *= self.p
        by_pair(gradient)[...] -= by_pair(self.p)[:, ::-1]
        gradient *= factor
        chunk.logits[...] += gradient


class RDrop(Loss):
    neighbours = 2

    def __init__(self, plain: CrossEntropy, train: TrainConfig) -> None:
        if not (train.dropout or train.attention_dropout or train.activation_dropout or train.lora_dropout):
            raise InputError("train.consistency compares two passes, which are equal without dropout; set --dropout")
        self.plain = plain
        self.smoothing = plain.smoothing
        self.weight = train.consistency / 4

    def expand(self, batch: Batch) -> Batch:
        return DoubledBatch(
            source=np.tile(batch.source, 2),
            source_offsets=offsets_of(np.tile(np.diff(batch.source_offsets), 2)),
            inputs=np.tile(batch.inputs, 2),
            labels=np.tile(batch.labels, 2),
            target_offsets=offsets_of(np.tile(np.diff(batch.target_offsets), 2)),
            first_source_index=batch.first_source_index,
            first_target_index=batch.first_target_index,
        )

    def rows(self, work: Workspace) -> np.ndarray:
        """A token's two rows become neighbours."""
        return np.stack(np.split(labelled_rows(work), 2), axis=1).ravel()

    def differentiate(self, logits: Logits) -> None:
        work = logits.work
        assert work.training is not None
        divergence = Divergence(logits)
        if logits.tiles > 1:
            logits.score()
            for chunk in logits.chunks():
                divergence.compare(chunk)
            divergence.sum_gaps(slice(None))
        for chunk in logits.backward():
            divergence.compare(chunk)
            if logits.tiles == 1:
                divergence.sum_gaps(chunk.rows)
            # The step counts a token once, so each of its two rows has half the weight.
            logits.replace_by_gradient(chunk, self.plain.coefficients(logits, chunk, weight=0.5))
            if not work.dry_run:
                divergence.add_gradient(chunk, self.weight * work.training.loss_scale)
        if not work.dry_run:
            logits.record(logits.cross_entropy[:, :1] / 2 + self.weight * divergence.gap[:, None])
