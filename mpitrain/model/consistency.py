"""R-Drop (Liang et al., 2021): each example passes twice, with other dropout masks, and the two must agree.

A token's loss is the mean of its two cross-entropies, plus alpha / 4 * (KL(p || q) + KL(q || p)), which is half of
the paper's. With logits a and b, the two divergences add up to E_p[a - b] + E_q[b - a]. So each row needs just one
sum over the vocabulary, its `gap`, which tiles and tensor ranks can add up in parts.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np

from mpitrain.kernels import Accum, Float, Index
from mpitrain.model.workspace import Workspace

Logits = Annotated[Float, "chunk_rows vocab/(tp*tiles)"]


def by_pair(x: Logits) -> Annotated[Float, "chunk_rows/2 2 vocab/(tp*tiles)"]:
    return x.reshape(len(x) // 2, 2, x.shape[1])


class Consistency:
    """For one backward pass of the head. A token's two rows are neighbours."""

    def __init__(self, work: Workspace, alpha: float, vocab_size: int, buffer: Logits) -> None:
        self.work = work
        self.weight = alpha / 2
        self.vocab_size = vocab_size
        self.buffers = work.scratch.take(3, buffer.size)
        self.one = work.scratch.put(np.ones(1), work.kernels.sum_dtype)

    def compare(
        self, logits: Logits, lse: Annotated[Accum, "chunk_rows"], labels: Annotated[Index, "chunk_rows"]
    ) -> None:
        """Takes what `partial_gap` and `add_gradient` need, before the logits are overwritten."""
        kernels = self.work.kernels
        self.p, self.difference, self.product = (each[: logits.size].reshape(logits.shape) for each in self.buffers)
        kernels.copy(self.p, logits)
        # In columns that hold no label, the gradient of the plain loss is the softmax.
        kernels.loss_backward(self.p, lse, labels, self.vocab_size, 0.0, self.vocab_size, self.one)
        if not self.work.dry_run:
            np.subtract(by_pair(logits), by_pair(logits)[:, ::-1], out=by_pair(self.difference))

    def partial_gap(self, out: Annotated[Accum, "chunk_rows"]) -> None:
        if not self.work.dry_run:
            np.multiply(self.p, self.difference, out=self.product).sum(axis=1, dtype=out.dtype, out=out)

    def all_reduce(self, gap: Annotated[Accum, "rows"], partial_gaps: Annotated[Accum, "tiles rows"]) -> None:
        """Sums over tiles and tensor ranks."""
        parts = self.work.hooks.all_gather_over_tensor_ranks(partial_gaps, self.work.scratch)
        if not self.work.dry_run:
            gap[...] = parts.sum(axis=0)

    def halved(self, scale: Annotated[Accum, "1"]) -> Annotated[Accum, "1"]:
        """The step counts a token once, so each of its two rows has half the weight."""
        return scale if self.work.dry_run else scale / 2

    def finish_losses(self, gap: Annotated[Accum, "rows"]) -> None:
        if not self.work.dry_run:
            losses = self.work.batch.losses
            losses[:, 0] += self.weight * gap
            losses /= 2

    def add_gradient(self, dlogits: Logits, gap: Annotated[Accum, "chunk_rows"], scale: Annotated[Accum, "1"]) -> None:
        """The divergences' gradient by a is p * (a - b - gap + 1) - q."""
        if self.work.dry_run:
            return
        gradient = self.difference
        gradient -= (gap - 1)[:, None]
        gradient *= self.p
        by_pair(gradient)[...] -= by_pair(self.p)[:, ::-1]
        gradient *= self.weight * scale
        dlogits += gradient
