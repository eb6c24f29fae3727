"""The end of a stack: a pre-norm model's last norm, and the way into the tensor-parallel region."""

from mpitrain.config import ModelConfig
from mpitrain.kernels import Array
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Bucket
from mpitrain.model.unit import Activations, Normed, Unit, norm, norm_backward, norm_parameters
from mpitrain.model.workspace import Workspace


class StackEnd(Unit):
    def __init__(self, config: ModelConfig, name: str, stack: Stack, index: int) -> None:
        super().__init__(config, name, stack, index)
        if config.norm_place == "pre":
            self.bucket = Bucket(f"{stack}.norm", norm_parameters(config, stack))

    def finish(self, work: Workspace, x: Array) -> tuple[Array, Normed | None]:
        x, normed = norm(self.config, work, self.bucket, x) if self.bucket else (x, None)
        return work.hooks.copy_to_tensor_parallel_region(x, work.batch.sequences(self.stack), work.keep), normed

    def finish_backward(self, work: Workspace, dy: Array, normed: Normed | None) -> Array:
        dx = work.hooks.reduce_from_tensor_parallel_region(dy, work.batch.sequences(self.stack), work.keep)
        if self.bucket and normed:
            norm_backward(self.config, work, self.bucket, dx, normed)
        return dx


class Bridge(StackEnd):
    """Turns the encoder's rows into the decoder's memory."""

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, Normed | None]:
        memory, normed = self.finish(work, activations.hidden)
        return Activations(None, memory), normed

    def backward(self, work: Workspace, gradient: Activations, saved: Normed | None) -> Activations:
        return Activations(self.finish_backward(work, gradient.encoder_output, saved), None)
