"""OLMoE's self-attention, which norms a row's queries over all heads at once, and likewise its keys."""

from __future__ import annotations

import dataclasses
from typing import Annotated

from mpitrain.kernels import Accum, Float
from mpitrain.kernels.arena import Arena
from mpitrain.model.attention import QueriesKeysValues, SelfAttention
from mpitrain.model.parameters import Views, cut
from mpitrain.model.workspace import Workspace

AllHeads = Annotated[Float, "rows heads*head_width"]


class JointNormAttention(SelfAttention):
    """Every tensor rank norms the whole row, and keeps its own heads."""

    def own(self, whole: AllHeads) -> Float:
        return whole[:, cut(whole.shape[1], *self.tensor)]

    def among_zeros(self, work: Workspace, x: Float, arena: Arena) -> AllHeads:
        whole = arena.zeros(len(x), x.shape[1] * self.tensor.parts)
        work.kernels.copy(self.own(whole), x)
        return whole

    def summed(self, work: Workspace, x: AllHeads, arena: Arena) -> AllHeads:
        all_rows = dataclasses.replace(work.batch.sequences(self.stack), tensor_rows=())
        return work.hooks.reduce_from_tensor_parallel_region(x, all_rows, arena)

    def norm_heads(
        self, work: Workspace, weights: Views, qkv: QueriesKeysValues
    ) -> tuple[QueriesKeysValues, dict[str, tuple[AllHeads, Accum]]]:
        kernels = work.kernels
        out = work.keep.take(*qkv.shape)
        saved = {}
        for view, columns in self.normed_columns.items():
            whole = self.summed(work, self.among_zeros(work, qkv[:, columns], work.keep), work.keep)
            normed = work.scratch.take(*whole.shape)
            stats = work.keep.take(len(qkv), 2, dtype=kernels.sum_dtype)
            kernels.norm(normed, stats, whole, weights[view], None, self.config.norm_epsilon, False)
            kernels.copy(out[:, columns], self.own(normed))
            saved[view] = whole, stats
        kernels.copy(out[:, self.values_from :], qkv[:, self.values_from :])
        return out, saved

    def norm_heads_backward(
        self, work: Workspace, weight: Float, dweight: Accum, dheads: Float, heads: Float, saved: tuple[AllHeads, Accum]
    ) -> None:
        dwhole = self.among_zeros(work, dheads, work.scratch)
        work.kernels.norm_backward(dwhole, dweight, None, dwhole, *saved, weight, False, False)
        work.kernels.copy(dheads, self.own(self.summed(work, dwhole, work.scratch)))
