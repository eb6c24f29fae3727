"""The end of a stack: a pre-norm model's last norm, and the copy to the tensor-parallel region."""

from typing import Annotated

from mpitrain.kernels import Float
from mpitrain.model.norm import Norm, SavedNorm
from mpitrain.model.packed_batch import Stack
from mpitrain.model.spec import ModelSpec
from mpitrain.model.unit import Activations, Unit
from mpitrain.model.workspace import Workspace


class StackEnd(Unit):
    def __init__(self, spec: ModelSpec, name: str, stack: Stack, index: int) -> None:
        super().__init__(spec, name, stack, index)
        self.norm = None
        if spec.config.norm_place != "post":
            self.norm = Norm(spec.config, stack)
            self.own_buckets = spec.buckets(f"{stack}.norm", self.norm.parameters)

    def finish(
        self, work: Workspace, x: Annotated[Float, "own_rows width"]
    ) -> tuple[Annotated[Float, "rows width"], SavedNorm | None]:
        saved = None
        if self.norm:
            with work.weights(*self.own_buckets) as weights:
                x, saved = self.norm.forward(work, weights, x)
        return work.hooks.copy_to_tensor_parallel_region(x, work.batch.sequences(self.stack), work.keep), saved

    def finish_backward(
        self, work: Workspace, dy: Annotated[Float, "rows width"], saved: SavedNorm | None
    ) -> Annotated[Float, "own_rows width"]:
        dx = work.hooks.reduce_from_tensor_parallel_region(dy, work.batch.sequences(self.stack), work.keep)
        if self.norm and saved:
            with work.weights(*self.own_buckets) as weights, work.gradients(*self.own_buckets) as gradients:
                self.norm.backward(work, weights, gradients, dx, saved)
        return dx


class Bridge(StackEnd):
    """Turns the encoder's hidden states into the encoder output, which every decoder layer attends to."""

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, SavedNorm | None]:
        encoder_output, saved = self.finish(work, activations.hidden)
        return Activations(None, encoder_output), saved

    def backward(self, work: Workspace, gradient: Activations, saved: SavedNorm | None) -> Activations:
        return Activations(self.finish_backward(work, gradient.encoder_output, saved), None)
