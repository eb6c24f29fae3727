"""The feed-forward sublayer, plain or gated. Tensor ranks split its hidden width."""

from typing import Annotated

from mpitrain.kernels import Dropout, Float
from mpitrain.model.linear import ColumnParallelLinear, RowParallelLinear
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Views, cut
from mpitrain.model.spec import ModelSpec
from mpitrain.model.sublayer import EncoderOutput, SavedBranch, TensorParallelSublayer
from mpitrain.model.workspace import Workspace


class FeedForward(TensorParallelSublayer):
    def __init__(self, spec: ModelSpec, name: str, stack: Stack, index: int) -> None:
        config = spec.config
        outputs = dict.fromkeys(["gate", "up"] if config.gated else ["up"], config.ffn_width)
        up = ColumnParallelLinear(spec, name, stack, config.width, outputs)
        up.fused_bias_gradient = len(up.matmuls) == 1
        down = RowParallelLinear(spec, name, stack, config.ffn_width, {"down": config.width})
        super().__init__(spec, name, stack, index, up, down)
        self.columns = cut(config.ffn_width, *spec.tensor)

    def dropout(self, work: Workspace) -> Dropout | None:
        token_indices = work.batch.sequences(self.stack).token_indices
        return work.dropout("activation_dropout", self.inner_site, token_indices, self.columns.start)

    def core(
        self,
        work: Workspace,
        weights: Views,
        projected: Annotated[Float, "rows (gate+up)/tp"],
        encoder_output: EncoderOutput,
    ) -> tuple[Annotated[Float, "rows ffn_width/tp"], None]:
        # The output of a plain ReLU tells its slope, so its input need not be kept.
        in_place = self.config.activation == "relu" and not self.config.gated
        out = projected if in_place else work.keep.take(len(projected), self.columns.stop - self.columns.start)
        work.kernels.activate(out, projected, self.config.activation, self.dropout(work))
        return out, None

    def core_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dout: Annotated[Float, "rows ffn_width/tp"],
        dencoder_output: EncoderOutput,
        saved: SavedBranch,
    ) -> Annotated[Float, "rows (gate+up)/tp"]:
        dprojected = work.operands.take(*saved.projected.shape) if self.config.gated else dout
        up = self.column_parallel
        kind = self.config.activation
        dropout = self.dropout(work)
        dbias = gradients.get(up.matmuls[0].bias) if up.fused_bias_gradient else None
        if dbias is None:
            work.kernels.activate_backward(dprojected, dout, saved.projected, kind, dropout)
        else:
            work.kernels.bias_activate_backward(dprojected, dbias, dout, saved.projected, kind, dropout)
        return dprojected
