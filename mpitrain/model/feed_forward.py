"""The feed-forward sublayer, plain or gated."""

from mpitrain.kernels import Array, Dropout
from mpitrain.model.parameters import Parameter, Views, cut
from mpitrain.model.sublayer import Saved, Sublayer
from mpitrain.model.workspace import Workspace


class FeedForward(Sublayer):
    def projections(self) -> list[Parameter]:
        width, hidden = self.config.width, self.config.ffn_width
        return [
            *(self.projection("gate", "inner", hidden, width) if self.config.gated else []),
            *self.projection("up", "inner", hidden, width),
            *self.projection("down", "outer", width, hidden),
        ]

    def dropout(self, work: Workspace) -> Dropout | None:
        first_column = cut(self.config.ffn_width, *self.tensor).start
        return work.dropout(
            "activation_dropout", self.inner_site, work.batch.sequences(self.stack).token_indices, first_column
        )

    def mix(self, work: Workspace, weights: Views, inner: Array, memory: Array) -> tuple[Array, None]:
        in_place = self.config.activation == "relu" and not self.config.gated  # its output tells its slope
        out = inner if in_place else work.keep.take(len(inner), weights["outer.weight"].shape[1])
        work.kernels.activate(out, inner, self.config.activation, self.dropout(work))
        return out, None

    def mix_backward(self, work: Workspace, weights: Views, dmixed: Array, dmemory: Array, saved: Saved) -> Array:
        dinner = work.operands.take(*saved.inner.shape) if self.config.gated else dmixed
        work.kernels.activate_backward(dinner, dmixed, saved.inner, self.config.activation, self.dropout(work))
        return dinner
