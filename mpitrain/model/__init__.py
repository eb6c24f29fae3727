"""The one transformer, as a list of units with explicit forward and backward passes."""

from mpitrain.model.packed_batch import PackedBatch, Sequences
from mpitrain.model.parameters import Bucket, Parameter, ParameterRange
from mpitrain.model.transformer import Transformer
from mpitrain.model.unit import Activations, Unit
from mpitrain.model.workspace import Hooks, Workspace

__all__ = [
    "Activations",
    "Bucket",
    "Hooks",
    "PackedBatch",
    "Parameter",
    "ParameterRange",
    "Sequences",
    "Transformer",
    "Unit",
    "Workspace",
]
