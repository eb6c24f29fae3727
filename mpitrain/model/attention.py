"""Self-attention and cross-attention sublayers. Tensor ranks split the heads."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from mpitrain.config import ModelConfig
from mpitrain.kernels import Array, Attention, Segments
from mpitrain.model.packed_batch import Sequences, Stack
from mpitrain.model.parameters import Bucket, Parameter, Shard, Views
from mpitrain.model.sublayer import Saved, Sublayer
from mpitrain.model.workspace import Workspace


def halves(keys_values: Array) -> tuple[Array, Array]:
    width = keys_values.shape[1] // 2
    return keys_values[:, :width], keys_values[:, width:]


def relative_bias(config: ModelConfig, stack: Stack, tensor: Shard) -> Bucket | None:
    """One table for all layers of a stack."""
    if config.positions != "relative":
        return None
    shape, spread = (config.relative_buckets, config.heads), config.width**-0.5
    table = Parameter(f"{stack}.relative_bias.weight", "table", shape, ("normal", spread), 1, tensor)
    return Bucket(f"{stack}.relative_bias", [table])


class Attended(NamedTuple):
    queries: Array
    keys_values: Array
    """Of this rank's rows. The backward pass gathers the others again, which keeps a long context's memory split."""
    lse: Array
    memory: Array = None


class AttentionLayer(Sublayer):
    keys_role: str
    relative_bias: Bucket | None = None
    causal = False

    @property
    def heads(self) -> int:
        return self.config.heads // self.tensor.parts

    def projections(self) -> list[Parameter]:
        config = self.config
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        return [
            *self.projection("query", "inner", queries, config.width),
            *self.projection("key", self.keys_role, keys, config.width),
            *self.projection("value", self.keys_role, keys, config.width),
            *self.projection("output", "outer", config.width, queries),
        ]

    def bias_views(self, work: Workspace, gradients: bool = False) -> AbstractContextManager[Views]:
        if self.relative_bias is None:
            return nullcontext({})
        return (work.buffers.gradients if gradients else work.buffers.weights)(self.relative_bias)

    def attention(self, work: Workspace, bias: Array) -> Attention:
        size, places = self.config.head_size, work.batch.sequences(self.stack).token_indices
        dropout = work.dropout("attention_dropout", self.inner_site, places, self.tensor.part * self.heads)
        buckets = None if bias is None else work.tables.relative(self.causal)
        return Attention(size, size**-0.5 if self.config.scale_attention else 1.0, self.causal, dropout, bias, buckets)

    def attend(
        self, work: Workspace, queries: Array, keys_values: Array, key_side: Sequences, segments: Segments
    ) -> tuple[Array, Attended]:
        out = work.keep.take(*queries.shape)
        lse = work.keep.take(len(queries), self.heads, dtype=work.kernels.sum_dtype)
        visible = work.hooks.all_gather_keys_values(self.name, keys_values, key_side, work.scratch)
        with self.bias_views(work) as bias:
            attention = self.attention(work, bias.get("table"))
            work.kernels.attend(out, lse, queries, *halves(visible), segments, attention)
        return out, Attended(queries, keys_values, lse)

    def attend_backward(
        self,
        work: Workspace,
        dqueries: Array,
        dkeys_values: Array,
        dout: Array,
        saved: Saved,
        key_side: Sequences,
        segments: Segments,
    ) -> None:
        queries, keys_values, lse, _ = saved.mixing
        visible = work.hooks.all_gather_keys_values(self.name, keys_values, key_side, work.scratch)
        dvisible = dkeys_values if visible is keys_values else work.scratch.take(*visible.shape)
        with self.bias_views(work) as bias, self.bias_views(work, gradients=True) as dbias:
            (dkeys, dvalues), (keys, values) = halves(dvisible), halves(visible)
            gradients = dqueries, dkeys, dvalues, dbias.get("table")
            attention = self.attention(work, bias.get("table"))
            work.kernels.attend_backward(*gradients, dout, saved.mixed, lse, queries, keys, values, segments, attention)
        if dvisible is not dkeys_values:
            work.kernels.copy(dkeys_values, work.hooks.reduce_scatter_keys_values(dvisible, key_side, work.scratch))

    def multiplications(self, source: float, target: float) -> float:
        queries = source if self.stack == "encoder" else target
        pairs = queries * (target / 2 if self.causal else source)
        return super().multiplications(source, target) + 2 * pairs * self.heads * self.config.head_size


class SelfAttention(AttentionLayer):
    keys_role = "inner"

    def __init__(
        self, config: ModelConfig, name: str, stack: Stack, index: int, tensor: Shard, relative_bias: Bucket | None
    ) -> None:
        super().__init__(config, name, stack, index, tensor)
        self.causal = stack == "decoder"
        self.relative_bias, self.shared = relative_bias, (relative_bias,) if relative_bias else ()

    def split(self, inner: Array) -> tuple[Array, Array]:
        width = self.heads * self.config.head_size
        return inner[:, :width], inner[:, width:]

    def rotate(self, work: Workspace, inner: Array, inverse: bool) -> None:
        if self.config.positions == "rotary":
            segments = work.batch.sequences(self.stack).segments
            queries_keys = inner[:, : -self.config.key_heads // self.tensor.parts * self.config.head_size]
            work.kernels.rotate(queries_keys, segments.positions, work.tables.rotary(segments.most_keys), inverse)

    def mix(self, work: Workspace, weights: Views, inner: Array, memory: Array) -> tuple[Array, Attended]:
        side = work.batch.sequences(self.stack)
        self.rotate(work, inner, inverse=False)
        return self.attend(work, *self.split(inner), side, side.segments)

    def mix_backward(self, work: Workspace, weights: Views, dmixed: Array, dmemory: Array, saved: Saved) -> Array:
        side, dinner = work.batch.sequences(self.stack), work.operands.take(*saved.inner.shape)
        self.attend_backward(work, *self.split(dinner), dmixed, saved, side, side.segments)
        self.rotate(work, dinner, inverse=True)
        return dinner


class CrossAttention(AttentionLayer):
    keys_role = "memory"

    def mix(self, work: Workspace, weights: Views, inner: Array, memory: Array) -> tuple[Array, Attended]:
        keys_values = work.project(memory, weights, "memory", work.keep)
        out, attended = self.attend(work, inner, keys_values, work.batch.encoder, work.batch.cross)
        return out, attended._replace(memory=memory)

    def mix_backward(self, work: Workspace, weights: Views, dmixed: Array, dmemory: Array, saved: Saved) -> Array:
        dqueries = work.operands.take(*saved.inner.shape)
        dkeys_values = work.operands.take(*saved.mixing.keys_values.shape)
        self.attend_backward(work, dqueries, dkeys_values, dmixed, saved, work.batch.encoder, work.batch.cross)
        work.kernels.matmul(dmemory, dkeys_values, weights["memory.weight"], add=True)
        work.weight_gradient(self.bucket, "memory", dkeys_values, saved.mixing.memory)
        return dqueries
