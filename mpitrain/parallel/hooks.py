"""The hooks through which the model's units communicate on a mesh."""

from mpitrain.parallel.context_parallel import ContextParallelHooks
from mpitrain.parallel.rows import Group
from mpitrain.parallel.tensor_parallel import TensorParallelHooks


class MeshHooks(TensorParallelHooks, ContextParallelHooks):
    def __init__(self, tensor: Group, context: Group) -> None:
        self.tensor = tensor
        self.context = context
