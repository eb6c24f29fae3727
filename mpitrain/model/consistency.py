"""R-Drop (Liang et al., 2021): each example passes twice, with other dropout masks, and the two must agree.

A token's loss is the mean of its two cross-entropies, plus alpha / 4 * (KL(p || q) + KL(q || p)), which is half of
the paper's. With logits a and b, the two divergences add up to E_p[a - b] + E_q[b - a]. So each row needs just one
sum over the vocabulary, its `gap`, which tiles and tensor ranks can add up in parts.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np

from mpitrain.kernels import Accum, Float
from mpitrain.model.workspace import Workspace

Logits = Annotated[Float, "chunk_rows vocab/(tp*tiles)"]


def by_pair(x: Logits) -> Annotated[Float, "chunk_rows/2 2 vocab/(tp*tiles)"]:
    return x.reshape(len(x) // 2, 2, x.shape[1])


class Consistency:
    """For one backward pass of the head, in which a token's two rows are neighbours.

    It computes with plain array operations, which a dry run's arrays do not have.
    """

    def __init__(self, work: Workspace, alpha: float, vocab_size: int, buffer: Logits) -> None:
        assert work.training is not None
        sum_dtype = work.kernels.sum_dtype
        self.work = work
        self.weight = alpha / 2
        self.vocab_size = vocab_size
        self.buffers = work.scratch.take(3, buffer.size)
        self.gap = work.scratch.take(len(work.batch.labels), dtype=sum_dtype)
        self.one = work.scratch.put(np.ones(1), sum_dtype)
        # The step counts a token once, so each of its two rows has half the weight.
        self.scale = self.one if work.dry_run else work.training.loss_scale / 2

    def compare(self, logits: Logits, lse: Annotated[Accum, "rows"], rows: slice) -> None:
        """Takes what `partial_gap` and `add_gradient` need of a chunk, before its logits are overwritten."""
        work = self.work
        self.p, self.difference, self.product = (each[: logits.size].reshape(logits.shape) for each in self.buffers)
        work.kernels.copy(self.p, logits)
        # Past the vocabulary's end no column is a label, so the gradient of the plain loss is the softmax.
        first = self.vocab_size
        work.kernels.loss_backward(self.p, lse[rows], work.batch.labels[rows], first, 0.0, self.vocab_size, self.one)
        if not work.dry_run:
            np.subtract(by_pair(logits), by_pair(logits)[:, ::-1], out=by_pair(self.difference))

    def partial_gap(self) -> Annotated[Accum, "chunk_rows"]:
        if self.work.dry_run:
            return self.gap[: len(self.p)]
        return np.multiply(self.p, self.difference, out=self.product).sum(axis=1, dtype=self.gap.dtype)

    def all_reduce(self, partial_gaps: Annotated[Accum, "tiles rows"], rows: slice) -> None:
        """Sums these rows' gaps over tiles and tensor ranks."""
        parts = self.work.hooks.all_gather_over_tensor_ranks(partial_gaps, self.work.scratch)
        if not self.work.dry_run:
            self.gap[rows] = parts.sum(axis=0)

    def add_gradient(self, dlogits: Logits, rows: slice) -> None:
        """The divergences' gradient by a is p * (a - b - gap + 1) - q."""
        if self.work.dry_run:
            return
        gradient = self.difference
        gradient -= (self.gap[rows] - 1)[:, None]
        gradient *= self.p
        by_pair(gradient)[...] -= by_pair(self.p)[:, ::-1]
        gradient *= self.weight * self.scale
        dlogits += gradient

    def finish_losses(self) -> None:
        if not self.work.dry_run:
            losses = self.work.batch.losses
            losses[:, 0] += self.weight * self.gap
            losses /= 2
