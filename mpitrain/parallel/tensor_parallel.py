"""Tensor and sequence parallelism, after Megatron-LM.

A tensor-parallel region starts with a column-parallel matmul and ends with a row-parallel one. Between regions every
rank holds all rows or, under sequence parallelism, its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Annotated

from mpitrain.comm import Communicator
from mpitrain.kernels import Accum, Array, Float, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Hooks, Parameter, Sequences
from mpitrain.parallel.flat_buffers import BucketShard
from mpitrain.parallel.rows import Group, all_gather_rows, reduce_scatter_rows


class TensorParallelHooks(Hooks):
    tensor: Group

    def copy_to_tensor_parallel_region(
        self, x: Annotated[Float, "own_rows width"], sequences: Sequences, arena: Arena
    ) -> Annotated[Float, "rows width"]:
        """Identity, or an all-gather under sequence parallelism. Backward passes call `reduce_from_...` themselves."""
        if not sequences.tensor_rows:
            return x
        return all_gather_rows(self.tensor, x, sequences.tensor_rows, arena)

    def reduce_from_tensor_parallel_region(
        self, x: Annotated[Float, "rows width"], sequences: Sequences, arena: Arena
    ) -> Annotated[Float, "own_rows width"]:
        """The tensor-parallel all-reduce, or a reduce-scatter under sequence parallelism."""
        if sequences.tensor_rows:
            return reduce_scatter_rows(self.tensor, x, sequences.tensor_rows, arena)
        if self.tensor.size > 1 and len(x):
            self.tensor.all_reduce(x)
        return x

    def all_gather_over_tensor_ranks(self, x: Array, arena: Arena) -> Array:
        if self.tensor.size == 1:
            return x
        out = arena.take(self.tensor.size * len(x), *x.shape[1:], dtype=x.dtype)
        self.tensor.all_gather(out, x)
        return out


class ReplicatedGradients:
    """The gradients of the parameters that every tensor rank holds whole, such as norms.

    A rank has a partial sum if it saw only its own rows (sequence parallelism), or only its own heads or columns (a
    parameter inside the region). Otherwise each has the whole gradient already, but hosts of two makes would round
    it apart, so only the first rank's counts.
    """

    def __init__(
        self, shards: Iterable[BucketShard], tensor: Communicator, kernels: Kernels, sequence_parallel: bool
    ) -> None:
        self.tensor = tensor
        self.kernels = kernels
        self.gradients: list[tuple[Accum, bool]] = []
        """Each range of a gradient, and whether this rank's values go into the sum."""

        def contributes(parameter: Parameter) -> bool:
            return sequence_parallel or parameter.in_tensor_parallel_region or tensor.rank == 0

        for shard in shards if tensor.size > 1 else ():
            replicated = (piece for piece in shard.bucket.pieces(shard.owned) if piece.parameter.axis is None)
            self.gradients += [(shard.gradient[piece.place], contributes(piece.parameter)) for piece in replicated]
        sizes = [len(gradient) for gradient, _ in self.gradients]
        self.joined = kernels.empty(sum(sizes), kernels.sum_dtype)
        edges = itertools.accumulate(sizes, initial=0)
        self.parts = [self.joined[start:stop] for start, stop in itertools.pairwise(edges)]

    def all_reduce(self) -> None:
        """They are small, so they travel as one message."""
        if not self.gradients:
            return
        for part, (gradient, contributes) in zip(self.parts, self.gradients, strict=True):
            self.kernels.copy(part, gradient if contributes else None)
        self.tensor.all_reduce(self.joined)
        for part, (gradient, _) in zip(self.parts, self.gradients, strict=True):
            self.kernels.copy(gradient, part)
