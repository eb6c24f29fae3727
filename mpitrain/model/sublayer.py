"""The frames that attention and feed-forward layers share: a residual branch, and inside it a tensor-parallel one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from mpitrain.kernels import Float
from mpitrain.kernels.arena import Arena
from mpitrain.model.linear import ColumnParallelLinear, RowParallelLinear, SavedLinear
from mpitrain.model.norm import Norm, SavedNorm
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Parameter, Views
from mpitrain.model.spec import ModelSpec
from mpitrain.model.unit import Activations, Unit
from mpitrain.model.workspace import Workspace

Hidden = Annotated[Float, "own_rows width"]
EncoderOutput = Annotated[Float, "source_rows width"]


class SavedSublayer(NamedTuple):
    norm: SavedNorm
    branch: Any
    post_norm: SavedNorm | None


class ResidualUnit(Unit):
    """pre-norm:   x + dropout(branch(norm(x)))
    post-norm:  norm(x + dropout(branch(x)))
    sandwich:   x + dropout(post_norm(branch(norm(x))))
    """

    may_overwrite_dy = True

    def __init__(self, spec: ModelSpec, name: str, stack: Stack, index: int, parameters: Iterable[Parameter]) -> None:
        super().__init__(spec, name, stack, index)
        self.norm_first = spec.config.norm_place != "post"
        self.norm = Norm(spec.config, name)
        parameters = [*self.norm.parameters, *parameters]
        self.post_norm = None
        if spec.config.norm_place == "sandwich":
            self.post_norm = Norm(spec.config, name, "post_norm")
            parameters += self.post_norm.parameters
        self.alters_branch = self.post_norm is not None or spec.config.branch_factor != 1
        self.own_buckets = spec.buckets(name, parameters)

    @abstractmethod
    def branch(
        self, work: Workspace, weights: Views, x: Hidden, encoder_output: EncoderOutput, arena: Arena
    ) -> tuple[Hidden, Any]:
        """Returns its output, in `arena` and without the last bias; and what `branch_backward` needs."""

    @abstractmethod
    def branch_backward(
        self, work: Workspace, weights: Views, gradients: Views, dy: Hidden, dencoder_output: EncoderOutput, saved: Any
    ) -> Hidden:
        """Returns the gradient of `x`, and adds to that of the encoder's output."""

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, SavedSublayer]:
        x, encoder_output = activations
        with work.weights(*self.own_buckets) as weights:
            if self.norm_first:
                x, saved_norm = self.norm.forward(work, weights, x)
            arena = work.keep if self.post_norm else work.scratch
            y, saved_branch = self.branch(work, weights, x, encoder_output, arena)
            bias = weights.get(RowParallelLinear.BIAS)
            saved_post_norm = None
            if self.alters_branch and bias is not None:
                work.kernels.residual(y, None, y, bias, None)
                bias = None
            if self.post_norm:
                y, saved_post_norm = self.post_norm.forward(work, weights, y)
            if self.config.branch_factor != 1:
                work.kernels.scale(y, self.config.branch_factor)
            out = y if self.post_norm else work.keep.take(*y.shape)
            work.kernels.residual(out, activations.hidden, y, bias, self.residual_dropout(work))
            if not self.norm_first:
                out, saved_norm = self.norm.forward(work, weights, out)
        return Activations(out, encoder_output), SavedSublayer(saved_norm, saved_branch, saved_post_norm)

    def backward(self, work: Workspace, gradient: Activations, saved: SavedSublayer) -> Activations:
        if not self.needs_backward:
            return gradient
        kernels = work.kernels
        dhidden, dencoder_output = gradient
        with work.weights(*self.own_buckets) as weights, work.gradients(*self.own_buckets) as gradients:
            if not self.norm_first:
                self.norm.backward(work, weights, gradients, dhidden, saved.norm)
            dropout = self.residual_dropout(work)
            # Without dropout the branch's gradient is the stream's, which lasts until the branch has read it.
            needs_copy = dropout or self.alters_branch or self.may_overwrite_dy or work.deferred is not None
            dy = work.operands.take(*dhidden.shape) if needs_copy else dhidden
            dbias = gradients.get(RowParallelLinear.BIAS)
            if self.alters_branch:
                kernels.residual_backward(dy, None, dhidden, dropout)
                if self.config.branch_factor != 1:
                    kernels.scale(dy, self.config.branch_factor)
                if self.post_norm and saved.post_norm:
                    self.post_norm.backward(work, weights, gradients, dy, saved.post_norm)
                if dbias is not None:
                    kernels.sum_rows(dbias, dy)
            elif needs_copy:
                kernels.residual_backward(dy, dbias, dhidden, dropout)
            elif dbias is not None:
                kernels.sum_rows(dbias, dy)
            dx = self.branch_backward(work, weights, gradients, dy, dencoder_output, saved.branch)
            if self.norm_first:
                self.norm.backward(work, weights, gradients, dx, saved.norm, add_to=dhidden)
            else:
                kernels.add(dhidden, dx)
        return gradient


class SavedBranch(NamedTuple):
    x: Hidden
    column_parallel: SavedLinear
    projected: Annotated[Float, "rows projected/tp"]
    core: Any
    core_output: Annotated[Float, "rows inner/tp"]
    row_parallel: SavedLinear


class TensorParallelSublayer(ResidualUnit):
    """Its branch is a column-parallel layer, a core that is local to a tensor rank, and a row-parallel layer."""

    may_overwrite_dy = False

    def __init__(
        self,
        spec: ModelSpec,
        name: str,
        stack: Stack,
        index: int,
        column_parallel: ColumnParallelLinear,
        row_parallel: RowParallelLinear,
        core_parameters: Iterable[Parameter] = (),
    ) -> None:
        parameters = [*column_parallel.parameters, *core_parameters, *row_parallel.parameters]
        super().__init__(spec, name, stack, index, parameters)
        self.column_parallel = column_parallel
        self.row_parallel = row_parallel

    @abstractmethod
    def core(
        self,
        work: Workspace,
        weights: Views,
        projected: Annotated[Float, "rows projected/tp"],
        encoder_output: EncoderOutput,
    ) -> tuple[Annotated[Float, "rows inner/tp"], Any]:
        """Returns its output, and what `core_backward` needs."""

    @abstractmethod
    def core_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dout: Annotated[Float, "rows inner/tp"],
        dencoder_output: EncoderOutput,
        saved: SavedBranch,
    ) -> Annotated[Float, "rows projected/tp"]:
        """Returns the gradient of `projected`, in `work.operands`."""

    def branch(
        self, work: Workspace, weights: Views, x: Hidden, encoder_output: EncoderOutput, arena: Arena
    ) -> tuple[Hidden, SavedBranch]:
        sequences = work.batch.sequences(self.stack)
        all_rows = work.hooks.copy_to_tensor_parallel_region(x, sequences, work.scratch)
        projected, saved_column = self.column_parallel.forward(work, weights, all_rows, work.keep)
        core_output, saved_core = self.core(work, weights, projected, encoder_output)
        partial_sum, saved_row = self.row_parallel.forward(work, weights, core_output, arena)
        y = work.hooks.reduce_from_tensor_parallel_region(partial_sum, sequences, arena)  # the all-reduce
        return y, SavedBranch(x, saved_column, projected, saved_core, core_output, saved_row)

    def branch_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dy: Hidden,
        dencoder_output: EncoderOutput,
        saved: SavedBranch,
    ) -> Hidden:
        sequences = work.batch.sequences(self.stack)
        dy = work.hooks.copy_to_tensor_parallel_region(dy, sequences, work.operands)
        dcore = work.operands.take(*saved.core_output.shape)
        self.row_parallel.backward(work, weights, self.own_buckets, dcore, dy, saved.core_output, saved.row_parallel)
        dprojected = self.core_backward(work, weights, gradients, dcore, dencoder_output, saved)
        x = None
        if self.column_parallel.trains:
            # Gathering the input again spares sequence parallelism from keeping every rank's rows.
            x = work.hooks.copy_to_tensor_parallel_region(saved.x, sequences, work.operands)
        dx = work.scratch.take(*dy.shape)
        self.column_parallel.backward(work, weights, self.own_buckets, dx, dprojected, x, saved.column_parallel)
        return work.hooks.reduce_from_tensor_parallel_region(dx, sequences, work.scratch)  # the all-reduce
