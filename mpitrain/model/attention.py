"""Self-attention and cross-attention sublayers. Tensor ranks split the heads."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

from mpitrain.kernels import Accum, Attention, Float, Kernels, Segments
from mpitrain.model import mup
from mpitrain.model.decode_state import DecodeSize, KeyValueCache
from mpitrain.model.linear import ColumnParallelLinear, RowParallelLinear, SavedLinear
from mpitrain.model.packed_batch import Sequences, Stack
from mpitrain.model.parameters import ONES, Bucket, Initializer, Parameter, Views
from mpitrain.model.positions import Rotary
from mpitrain.model.spec import ModelSpec
from mpitrain.model.sublayer import EncoderOutput, SavedBranch, TensorParallelSublayer
from mpitrain.model.workspace import Workspace

Queries = Annotated[Float, "rows/cp heads/tp*head_width"]
KeysValues = Annotated[Float, "key_rows/cp 2*kv_heads/tp*head_width"]
QueriesKeysValues = Annotated[Float, "rows/cp (heads+2*kv_heads)/tp*head_width"]


def halves(keys_values: KeysValues) -> tuple[Float, Float]:
    width = keys_values.shape[1] // 2
    return keys_values[:, :width], keys_values[:, width:]


@contextmanager
def keys_apart(
    work: Workspace, keys_values: KeysValues, gradient: KeysValues, segments: Segments, sequences: Sequences
) -> Iterator[tuple[KeysValues, KeysValues, Segments]]:
    """A backward pass writes each key's gradient once. So each segment gets a copy of the rows that it shares."""
    if not sequences.has_twins:
        yield keys_values, gradient, segments
        return
    kernels, rows = work.kernels, segments.key_rows
    assert rows is not None
    contiguous = work.scratch.take(*keys_values.shape)
    kernels.copy(contiguous, keys_values)
    copies = work.scratch.zeros(len(rows), keys_values.shape[1])
    kernels.embed(copies, contiguous, rows, 0, 1.0)
    dcopies = work.scratch.take(*copies.shape)
    yield copies, dcopies, dataclasses.replace(segments, key_rows=None)
    sums = work.scratch.zeros(*keys_values.shape, dtype=kernels.sum_dtype)
    kernels.embed_backward(sums, dcopies, rows, 0, 1.0)
    kernels.copy(gradient, sums)


def relative_bias(spec: ModelSpec, stack: Stack) -> tuple[Bucket, ...]:
    """T5's table, which all layers of a stack share; or nothing."""
    config = spec.config
    if config.positions != "relative":
        return ()
    table = Parameter(
        f"{stack}.relative_bias.weight",
        view="table",
        shape=(config.relative_buckets, config.heads),
        initializer=Initializer("normal", mup.base_width(config) ** -0.5),
        axis=1,
        shard=spec.tensor,
    )
    return (spec.table(f"{stack}.relative_bias", table),)


class SavedAttention(NamedTuple):
    queries: Queries
    keys_values: KeysValues
    """Only this rank's rows. The backward pass gathers the others again, which keeps a long context's memory split."""
    lse: Annotated[Accum, "rows/cp heads/tp"]


class AttentionLayer(TensorParallelSublayer):
    causal = False
    window = 0

    def __init__(
        self,
        spec: ModelSpec,
        name: str,
        stack: Stack,
        index: int,
        projections: ColumnParallelLinear,
        core_parameters: Iterable[Parameter],
    ) -> None:
        config = spec.config
        output = RowParallelLinear(spec, name, stack, config.heads * config.head_size, {"output": config.width})
        super().__init__(spec, name, stack, index, projections, output, core_parameters)
        self.heads = config.heads // spec.tensor.parts
        self.scale = (config.attention_scale_width or config.head_size) ** -0.5 if config.scale_attention else 1.0
        self.scale *= mup.score_factor(config)
        self.key_value_width = 2 * config.key_heads * config.head_size

    def decode_state(self, kernels: Kernels) -> KeyValueCache | None:
        return KeyValueCache(kernels, self.key_value_width // self.tensor.parts) if self.stack == "decoder" else None

    def attention(self, work: Workspace, bias: Annotated[Float, "buckets heads/tp"]) -> Attention:
        token_indices = work.batch.sequences(self.stack).token_indices
        first_head = self.tensor.part * self.heads
        return Attention(
            head_width=self.config.head_size,
            scale=self.scale,
            causal=self.causal,
            dropout=work.dropout("attention_dropout", self.inner_site, token_indices, first_head),
            bias=bias,
            buckets=None if bias is None else work.tables.relative(self.causal),
            window=self.window,
        )

    def attend(
        self, work: Workspace, queries: Queries, keys_values: KeysValues, key_sequences: Sequences, segments: Segments
    ) -> tuple[Queries, SavedAttention]:
        out = work.keep.take(*queries.shape)
        lse = work.keep.take(len(queries), self.heads, dtype=work.kernels.sum_dtype)
        if cache := work.states.get(self.name):
            keys, values = halves(cache.extended(keys_values))
        else:
            keys, values = halves(work.hooks.all_gather_keys_values(keys_values, key_sequences, work.scratch))
        with work.weights(*self.shared) as bias:
            work.kernels.attend(out, lse, queries, keys, values, segments, self.attention(work, bias.get("table")))
        return out, SavedAttention(queries, keys_values, lse)

    def attend_backward(
        self,
        work: Workspace,
        dqueries: Queries,
        dkeys_values: KeysValues,
        dout: Queries,
        out: Queries,
        saved: SavedAttention,
        key_sequences: Sequences,
        segments: Segments,
    ) -> None:
        gathered = work.hooks.all_gather_keys_values(saved.keys_values, key_sequences, work.scratch)
        context_parallel = gathered is not saved.keys_values
        dgathered = work.scratch.take(*gathered.shape) if context_parallel else dkeys_values
        with (
            keys_apart(work, gathered, dgathered, segments, key_sequences) as (keys_values, dkeys_apart, segments),
            work.weights(*self.shared) as bias,
            work.gradients(*self.shared) as dbias,
        ):
            keys, values = halves(keys_values)
            dkeys, dvalues = halves(dkeys_apart)
            work.kernels.attend_backward(
                dqueries,
                dkeys,
                dvalues,
                dbias.get("table"),
                dout,
                out,
                saved.lse,
                saved.queries,
                keys,
                values,
                segments,
                self.attention(work, bias.get("table")),
            )
        if context_parallel:
            own = work.hooks.reduce_scatter_keys_values(dgathered, key_sequences, work.scratch)
            work.kernels.copy(dkeys_values, own)


class SelfAttention(AttentionLayer):
    def __init__(
        self, spec: ModelSpec, name: str, stack: Stack, index: int, layer: int, relative_bias: tuple[Bucket, ...]
    ) -> None:
        config = spec.config
        query_width = config.heads * config.head_size
        key_width = config.key_heads * config.head_size
        gate_width = query_width if config.gated_attention else 0
        outputs = {"query": query_width + gate_width, "key": key_width, "value": key_width}
        normed_widths = (query_width, key_width) if config.qk_norm_over_heads else 2 * (config.head_size,)
        head_norms = [
            Parameter(f"{name}.{view}", view, (width,), ONES, in_tensor_parallel_region=True)
            for view, width in zip(("query_norm.weight", "key_norm.weight"), normed_widths, strict=True)
            if config.qk_norm
        ]
        super().__init__(
            spec, name, stack, index, ColumnParallelLinear(spec, name, stack, config.width, outputs), head_norms
        )
        self.shared = relative_bias
        self.causal = stack == "decoder"
        self.decode_size = DecodeSize(per_token=self.key_value_width if self.causal else 0)
        self.window = config.window_of(layer) if self.causal else 0
        self.rotary = Rotary.of(config, sliding=self.window > 0)
        # These are columns of `QueriesKeysValues`.
        self.keys_from = query_width // spec.tensor.parts
        self.values_from = self.keys_from + key_width // spec.tensor.parts
        self.normed_columns = {
            "query_norm.weight": slice(0, self.keys_from),
            "key_norm.weight": slice(self.keys_from, self.values_from),
        }

    def variant(self) -> Hashable:
        return self.window

    def split(self, qkv: QueriesKeysValues) -> tuple[Queries, KeysValues]:
        return qkv[:, : self.keys_from], qkv[:, self.keys_from :]

    def rotate(self, work: Workspace, qkv: QueriesKeysValues, inverse: bool) -> None:
        if self.config.positions == "rotary":
            segments = work.batch.sequences(self.stack).segments
            table = work.tables.rotary(segments.most_keys, self.rotary)
            work.kernels.rotate(qkv[:, : self.values_from], segments.positions, table, inverse, self.config.head_size)

    def norm_heads(
        self, work: Workspace, weights: Views, qkv: QueriesKeysValues
    ) -> tuple[QueriesKeysValues, dict[str, Accum]]:
        """Returns a copy with each query and key head normed, and each norm's statistics."""
        kernels = work.kernels
        out = work.keep.take(*qkv.shape)
        stats = {}
        for view, columns in self.normed_columns.items():
            heads = (columns.stop - columns.start) // self.config.head_size
            stats[view] = work.keep.take(len(qkv), heads, dtype=kernels.sum_dtype)
            kernels.head_norm(out[:, columns], stats[view], qkv[:, columns], weights[view], self.config.norm_epsilon)
        kernels.copy(out[:, self.values_from :], qkv[:, self.values_from :])
        return out, stats

    def norm_heads_backward(
        self, work: Workspace, weight: Float, dweight: Accum, dheads: Float, heads: Float, stats: Accum
    ) -> None:
        """For the queries or the keys, in place."""
        work.kernels.head_norm_backward(dheads, dweight, dheads, heads, stats, weight)

    def core(
        self, work: Workspace, weights: Views, projected: QueriesKeysValues, encoder_output: EncoderOutput
    ) -> tuple[Queries, tuple[SavedAttention, dict[str, Accum]]]:
        sequences = work.batch.sequences(self.stack)
        qkv, norm_stats = self.norm_heads(work, weights, projected) if self.config.qk_norm else (projected, {})
        self.rotate(work, qkv, inverse=False)
        queries, keys_values = self.split(qkv)
        out, saved = self.attend(work, queries, keys_values, sequences, sequences.segments)
        return out, (saved, norm_stats)

    def core_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dout: Queries,
        dencoder_output: EncoderOutput,
        saved: SavedBranch,
    ) -> QueriesKeysValues:
        sequences = work.batch.sequences(self.stack)
        attended, norm_stats = saved.core
        dqkv = work.operands.take(*saved.projected.shape)
        dqueries, dkeys_values = self.split(dqkv)
        self.attend_backward(
            work, dqueries, dkeys_values, dout, saved.core_output, attended, sequences, sequences.segments
        )
        self.rotate(work, dqkv, inverse=True)
        for view, stats in norm_stats.items():
            dheads = dqkv[:, self.normed_columns[view]]
            heads = saved.projected[:, self.normed_columns[view]]
            self.norm_heads_backward(work, weights[view], gradients.get(view), dheads, heads, stats)
        return dqkv


class SavedCrossAttention(NamedTuple):
    encoder_output: EncoderOutput
    key_value: SavedLinear
    attended: SavedAttention


class CrossAttention(AttentionLayer):
    def __init__(self, spec: ModelSpec, name: str, index: int) -> None:
        config = spec.config
        query = ColumnParallelLinear(spec, name, "decoder", config.width, {"query": config.heads * config.head_size})
        outputs = dict.fromkeys(["key", "value"], config.key_heads * config.head_size)
        self.key_value = ColumnParallelLinear(spec, name, "encoder", config.width, outputs)
        super().__init__(spec, name, "decoder", index, query, self.key_value.parameters)
        self.decode_size = DecodeSize(per_source_token=self.key_value_width)

    def core(
        self, work: Workspace, weights: Views, projected: Queries, encoder_output: EncoderOutput
    ) -> tuple[Queries, SavedCrossAttention]:
        keys_values, saved_linear = self.key_value.forward(work, weights, encoder_output, work.keep)
        out, attended = self.attend(work, projected, keys_values, work.batch.encoder, work.batch.cross)
        return out, SavedCrossAttention(encoder_output, saved_linear, attended)

    def core_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dout: Queries,
        dencoder_output: EncoderOutput,
        saved: SavedBranch,
    ) -> Queries:
        encoder_output, saved_linear, attended = saved.core
        dqueries = work.operands.take(*attended.queries.shape)
        dkeys_values = work.operands.take(*attended.keys_values.shape)
        self.attend_backward(
            work, dqueries, dkeys_values, dout, saved.core_output, attended, work.batch.encoder, work.batch.cross
        )
        self.key_value.backward(
            work, weights, self.own_buckets, dencoder_output, dkeys_values, encoder_output, saved_linear, add=True
        )
        return dqueries
