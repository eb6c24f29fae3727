"""Tensor, sequence and context parallelism: the collectives behind the model's hooks."""

from __future__ import annotations

from mpitrain.comm import Communicator
from mpitrain.kernels import Array
from mpitrain.kernels.arena import Arena
from mpitrain.model import Hooks, Sequences


def gather_rows(group: Communicator, x: Array, rows: tuple[int, ...], arena: Arena) -> Array:
    out = arena.take(sum(rows), x.shape[1])
    own = out[sum(rows[: group.rank]) :][: len(x)]
    arena.kernels.copy(own, x)
    group.all_gather(out, own, counts=[count * x.shape[1] for count in rows])
    return out


def scatter_rows(group: Communicator, x: Array, rows: tuple[int, ...], arena: Arena) -> Array:
    own = arena.take(rows[group.rank], x.shape[1])
    group.reduce_scatter(own, x, counts=[count * x.shape[1] for count in rows])
    return own


class MeshHooks(Hooks):
    def __init__(self, tensor: Communicator, context: Communicator) -> None:
        self.tensor, self.context = tensor, context

    def copy_to_tensor_parallel_region(self, x: Array, side: Sequences, arena: Arena) -> Array:
        return gather_rows(self.tensor, x, side.tensor_rows, arena) if side.tensor_rows else x

    def reduce_from_tensor_parallel_region(self, x: Array, side: Sequences, arena: Arena) -> Array:
        if side.tensor_rows:
            return scatter_rows(self.tensor, x, side.tensor_rows, arena)
        if self.tensor.size > 1 and len(x):
            self.tensor.all_reduce(x)
        return x

    def all_gather_over_tensor_ranks(self, x: Array, arena: Arena) -> Array:
        if self.tensor.size == 1:
            return x
        out = arena.take(self.tensor.size * len(x), *x.shape[1:], dtype=x.dtype)
        self.tensor.all_gather(out, x)
        return out

    def all_gather_keys_values(self, unit: str, keys_values: Array, side: Sequences, arena: Arena) -> Array:
        return gather_rows(self.context, keys_values, side.context_rows, arena) if side.context_rows else keys_values

    def reduce_scatter_keys_values(self, gradient: Array, side: Sequences, arena: Arena) -> Array:
        return scatter_rows(self.context, gradient, side.context_rows, arena) if side.context_rows else gradient
