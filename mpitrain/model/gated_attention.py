"""Self-attention whose output is multiplied by a sigmoid gate (Qiu et al., 2025)."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from mpitrain.kernels import Float
from mpitrain.model.attention import Queries, QueriesKeysValues, SelfAttention, halves
from mpitrain.model.parameters import Views
from mpitrain.model.sublayer import EncoderOutput, SavedBranch
from mpitrain.model.workspace import Workspace

Projected = Annotated[Float, "rows/cp (2*heads+2*kv_heads)/tp*head_width"]
"""Each head's query and then its gate, as Qwen3.5 stores them in one matrix; then the keys and the values."""


class SavedGatedAttention(NamedTuple):
    qkv: QueriesKeysValues
    attended: Queries
    core: Any


class GatedAttention(SelfAttention):
    def by_head(self, x: Float) -> Annotated[Float, "rows/cp heads/tp columns"]:
        return x.reshape(len(x), self.heads, x.shape[1] // self.heads)

    def parts(self, projected: Projected) -> tuple[Float, Float, Float]:
        """The queries and the gates, both by head, and the keys and values."""
        both = self.by_head(projected[:, : 2 * self.keys_from])
        width = self.config.head_size
        return both[:, :, :width], both[:, :, width:], projected[:, 2 * self.keys_from :]

    def gates_beside(self, work: Workspace, projected: Projected, attended: Queries) -> Float:
        """As a gated activation takes them."""
        pair = work.scratch.take(len(projected), 2 * self.keys_from)
        left, right = halves(pair)
        work.kernels.copy(self.by_head(left), self.parts(projected)[1])
        work.kernels.copy(right, attended)
        return pair

    def core(
        self, work: Workspace, weights: Views, projected: Projected, encoder_output: EncoderOutput
    ) -> tuple[Queries, Any]:
        queries, _, keys_values = self.parts(projected)
        qkv = work.keep.take(len(projected), projected.shape[1] - self.keys_from)
        work.kernels.copy(self.by_head(qkv[:, : self.keys_from]), queries)
        work.kernels.copy(qkv[:, self.keys_from :], keys_values)
        attended, saved = super().core(work, weights, qkv, encoder_output)
        out = work.keep.take(*attended.shape)
        work.kernels.activate(out, self.gates_beside(work, projected, attended), "sigmoid", None)
        return out, SavedGatedAttention(qkv, attended, saved)

    def core_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dout: Queries,
        dencoder_output: EncoderOutput,
        saved: SavedBranch,
    ) -> Projected:
        qkv, attended, core = saved.core
        pair = self.gates_beside(work, saved.projected, attended)
        dpair = work.scratch.take(*pair.shape)
        work.kernels.activate_backward(dpair, dout, pair, "sigmoid", None)
        dgates, dattended = halves(dpair)
        ungated = saved._replace(projected=qkv, core=core, core_output=attended)
        dqkv = super().core_backward(work, weights, gradients, dattended, dencoder_output, ungated)
        dqueries, dkeys_values = self.split(dqkv)
        dprojected = work.operands.take(*saved.projected.shape)
        found = self.by_head(dqueries), self.by_head(dgates), dkeys_values
        for place, part in zip(self.parts(dprojected), found, strict=True):
            work.kernels.copy(place, part)
        return dprojected
