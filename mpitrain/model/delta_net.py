"""The gated delta net (Yang et al., 2024), which reads a sequence's past from a state of fixed size.

Tensor ranks split its heads. Context ranks trade their rows of all those heads for all rows of some, since the state
must pass through a whole sequence. The backward pass makes the rule's inputs again, which halves what the layer keeps.
"""

from __future__ import annotations

import itertools
from typing import Annotated, NamedTuple

from mpitrain.kernels import CHUNK, Accum, DeltaRule, Float, Kernels, Spans
from mpitrain.model.attention import halves
from mpitrain.model.decode_state import DecodeSize, RecurrentState
from mpitrain.model.linear import ColumnParallelLinear, RowParallelLinear
from mpitrain.model.parameters import ONES, Initializer, Parameter, Views, cut
from mpitrain.model.spec import ModelSpec
from mpitrain.model.sublayer import EncoderOutput, SavedBranch, TensorParallelSublayer
from mpitrain.model.workspace import Workspace

CONVOLUTIONS = ("query_convolution.weight", "key_convolution.weight", "value_convolution.weight")
DECAY = {"log_rate": Initializer("uniform", 3.0), "step_bias": Initializer("constant", -3.0)}
"""At first the heads remember between one token and 400."""
GAIN = "gain.weight"
LENGTH_EPSILON = 1e-6
"""Is added to a query's or a key's squared length."""

Projected = Annotated[Float, "rows/cp (queries+keys+values+strengths+steps+gates)/tp"]
Mixed = Annotated[Float, "rows (queries+keys+values+strengths+steps)/tp/cp"]
Values = Annotated[Float, "rows/cp heads/tp*value_width"]


class Inputs(NamedTuple):
    """The rule's arguments, and the steps on the way to them."""

    rule: DeltaRule
    convolved: Annotated[Float, "rows (queries+keys+values)/tp/cp"]
    activated: Annotated[Float, "rows (queries+keys+values)/tp/cp"]
    inverse_rms: list[Annotated[Accum, "rows key_heads/tp/cp"]]


class SavedDeltaNet(NamedTuple):
    mixed: Mixed
    checkpoints: Annotated[Accum, "rows//CHUNK state/tp/cp"] | None
    read: Values


class DeltaNet(TensorParallelSublayer):
    def __init__(self, spec: ModelSpec, name: str, index: int) -> None:
        config = spec.config
        self.shape = key_heads, heads, key_width, value_width = config.delta_shape
        keys, values, taps = key_heads * key_width, heads * value_width, config.delta_taps
        mixed = {"in_query": keys, "in_key": keys, "in_value": values, "in_strength": heads, "in_step": heads}
        inputs = ColumnParallelLinear(spec, name, "decoder", config.width, mixed | {"in_gate": values})
        output = RowParallelLinear(spec, name, "decoder", values, {"out": config.width})

        def split(view: str, shape: tuple[int, ...], initializer: Initializer) -> Parameter:
            return Parameter(f"{name}.{view}", view, shape, initializer, axis=0, shard=spec.tensor)

        filters = zip(CONVOLUTIONS, (keys, keys, values), strict=True)
        parameters = [
            *(split(view, (width, taps), Initializer("uniform", taps**-0.5)) for view, width in filters),
            *(split(view, (heads,), initializer) for view, initializer in DECAY.items()),
            Parameter(f"{name}.{GAIN}", GAIN, (value_width,), ONES, in_tensor_parallel_region=True),
        ]
        super().__init__(spec, name, "decoder", index, inputs, output, parameters)
        self.widths = [width // spec.tensor.parts for width in mixed.values()]
        self.decode_size = DecodeSize(per_sequence=(taps - 1) * (2 * keys + values) + key_width * values)

    def decode_state(self, kernels: Kernels) -> RecurrentState:
        """A row has each convolution's history, and then the rule's state."""
        return RecurrentState(kernels, self.decode_size.per_sequence // self.tensor.parts)

    def columns(self, mixed: Mixed) -> list[slice]:
        """Of the queries, the keys, the values, and the strengths and steps together."""
        sizes = [width * mixed.shape[1] // sum(self.widths) for width in self.widths[:3]]
        edges = [*itertools.accumulate(sizes, initial=0), mixed.shape[1]]
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def of_own_heads(self, work: Workspace, views: Views) -> Views:
        """This context rank's part of the weights, or of the gradients, that belong to heads."""
        shard = work.hooks.context_shard(work.batch.decoder)
        return {view: views[view][cut(len(views[view]), *shard)] for view in (*CONVOLUTIONS, *DECAY) if view in views}

    def head_scales(self, work: Workspace) -> list[Annotated[Float, "key_width"]]:
        """As weights of an RMS norm, they give queries the length 1 / root(width), and keys the length 1."""
        width = self.shape.key_width
        return [work.tables.filled(width, scale) for scale in (1 / width, width**-0.5)]

    def inputs(self, work: Workspace, weights: Views, mixed: Mixed, history: Accum | None = None) -> Inputs:
        kernels, scratch, sequences = work.kernels, work.scratch, work.batch.decoder
        segments, own, key_width = sequences.segments, self.of_own_heads(work, weights), self.shape.key_width
        # The rows of all context ranks lie as attention's gathered keys do.
        spans = (
            Spans(segments.table[:, 2:], segments.key_rows) if sequences.context_rows else Spans(segments.table[:, :2])
        )
        *qkv, steps = self.columns(mixed)
        reach = self.config.delta_taps - 1
        convolved, activated = (scratch.take(len(mixed), steps.start) for _ in range(2))
        for view, columns in zip(CONVOLUTIONS, qkv, strict=True):
            before = None if history is None else history[:, reach * columns.start : reach * columns.stop]
            kernels.convolve(convolved[:, columns], mixed[:, columns], own[view], spans, before)
        kernels.activate(activated, convolved, "silu", None)

        keys = qkv[0].stop
        q, k = (scratch.take(len(mixed), keys) for _ in range(2))
        inverse_rms = [scratch.take(len(mixed), keys // key_width, dtype=kernels.sum_dtype) for _ in range(2)]
        for out, stats, columns, scales in zip((q, k), inverse_rms, qkv, self.head_scales(work), strict=False):
            kernels.head_norm(out, stats, activated[:, columns], scales, LENGTH_EPSILON / key_width)
        gates = scratch.take(*mixed[:, steps].shape, dtype=kernels.sum_dtype)
        kernels.delta_gates(gates, mixed[:, steps], own["log_rate"], own["step_bias"])
        return Inputs(DeltaRule(q, k, activated[:, qkv[2]], gates, spans, key_width), convolved, activated, inverse_rms)

    def gates_beside(self, work: Workspace, weights: Views, projected: Projected, read: Values) -> tuple[Float, Accum]:
        """The gates and the normed heads, as a gated activation takes them; and the norm's statistics."""
        rows, width = read.shape
        pair = work.scratch.take(rows, 2 * width)
        inverse_rms = work.scratch.take(rows, width // self.shape.value_width, dtype=work.kernels.sum_dtype)
        work.kernels.copy(pair[:, :width], projected[:, -width:])
        work.kernels.head_norm(pair[:, width:], inverse_rms, read, weights[GAIN], self.config.norm_epsilon)
        return pair, inverse_rms

    def core(
        self, work: Workspace, weights: Views, projected: Projected, encoder_output: EncoderOutput
    ) -> tuple[Values, SavedDeltaNet]:
        kernels, sequences = work.kernels, work.batch.decoder
        history = states = checkpoints = None
        if state := work.states.get(self.name):
            history, states = state.rows, state.rows[:, -self.shape.key_width * self.widths[2] :]
        mixed = work.hooks.rows_to_heads(
            projected[:, : sum(self.widths)], self.widths, sequences, work.keep, work.scratch
        )
        rule = self.inputs(work, weights, mixed, history).rule
        if work.training:
            checkpoints = work.keep.take(len(mixed) // CHUNK, rule.key_width * rule.v.shape[1], dtype=kernels.sum_dtype)
        read = (work.scratch if sequences.context_rows else work.keep).take(*rule.v.shape)
        kernels.delta_rule(read, checkpoints, rule, states)
        read = work.hooks.heads_to_rows(read, self.widths[2:3], sequences, work.keep, work.scratch)
        out = work.keep.take(*read.shape)
        kernels.activate(out, self.gates_beside(work, weights, projected, read)[0], "silu", None)
        return out, SavedDeltaNet(mixed, checkpoints, read)

    def core_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dout: Values,
        dencoder_output: EncoderOutput,
        saved: SavedBranch,
    ) -> Projected:
        kernels, sequences = work.kernels, work.batch.decoder
        mixed, checkpoints, read = saved.core
        pair, inverse_rms = self.gates_beside(work, weights, saved.projected, read)
        dpair = work.scratch.take(*pair.shape)
        kernels.activate_backward(dpair, dout, pair, "silu", None)
        dgates, dread = halves(dpair)
        kernels.head_norm_backward(dread, gradients.get(GAIN), dread, read, inverse_rms, weights[GAIN])
        dread = work.hooks.rows_to_heads(dread, self.widths[2:3], sequences, work.scratch, work.scratch)

        dprojected = work.operands.take(*saved.projected.shape)
        own_rows = dprojected[:, : sum(self.widths)]
        dmixed = work.scratch.take(*mixed.shape) if sequences.context_rows else own_rows
        self.rule_backward(work, weights, gradients, dmixed, dread, mixed, checkpoints)
        if sequences.context_rows:
            kernels.copy(own_rows, work.hooks.heads_to_rows(dmixed, self.widths, sequences, work.scratch, work.scratch))
        kernels.copy(dprojected[:, sum(self.widths) :], dgates)
        return dprojected

    def rule_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dmixed: Mixed,
        dread: Float,
        mixed: Mixed,
        checkpoints: Accum,
    ) -> None:
        """Back through the rule, and through `inputs`."""
        kernels = work.kernels
        own, sums = self.of_own_heads(work, weights), self.of_own_heads(work, gradients)
        rule, convolved, activated, inverse_rms = self.inputs(work, weights, mixed)
        *qkv, steps = self.columns(mixed)
        dqkv = work.scratch.take(*activated.shape)
        dq, dk, dv = (dqkv[:, columns] for columns in qkv)
        dgates = work.scratch.take(*rule.gates.shape, dtype=kernels.sum_dtype)
        kernels.delta_rule_backward(dq, dk, dv, dgates, dread, checkpoints, rule)
        ddecay = sums.get("log_rate"), sums.get("step_bias")
        kernels.delta_gates_backward(
            dmixed[:, steps], *ddecay, dgates, mixed[:, steps], own["log_rate"], own["step_bias"]
        )
        for dheads, stats, columns, scales in zip((dq, dk), inverse_rms, qkv, self.head_scales(work), strict=False):
            kernels.head_norm_backward(dheads, None, dheads, activated[:, columns], stats, scales)
        kernels.activate_backward(dqkv, dqkv, convolved, "silu", None)
        for view, columns in zip(CONVOLUTIONS, qkv, strict=True):
            kernels.convolve_backward(
                dmixed[:, columns], sums.get(view), dqkv[:, columns], mixed[:, columns], own[view], rule.spans
            )
