"""The hooks through which the model's units communicate on a mesh."""

from mpitrain.comm import Communicator
from mpitrain.parallel.context_parallel import ContextParallelHooks
from mpitrain.parallel.expert_parallel import ExpertParallelHooks
from mpitrain.parallel.rows import Group
from mpitrain.parallel.tensor_parallel import TensorParallelHooks


class MeshHooks(TensorParallelHooks, ContextParallelHooks, ExpertParallelHooks):
    def __init__(self, tensor: Group, context: Group, expert: Communicator) -> None:
        self.tensor = tensor
        self.context = context
        self.expert = expert
