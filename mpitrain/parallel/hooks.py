"""The hooks through which the model's units communicate on a mesh."""

from mpitrain.comm import Communicator
from mpitrain.parallel.context_parallel import ContextParallelHooks
from mpitrain.parallel.tensor_parallel import TensorParallelHooks


class MeshHooks(TensorParallelHooks, ContextParallelHooks):
    def __init__(self, tensor: Communicator, context: Communicator) -> None:
        self.tensor = tensor
        self.context = context
