"""A model spread over ranks: its mesh, kernels, weights and executor."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from mpitrain.batch import Batch
from mpitrain.comm import Communicator
from mpitrain.config import Layout, ModelConfig
from mpitrain.kernels import Array, Kernels
from mpitrain.model import Parameter, Transformer
from mpitrain.model.parameters import Box
from mpitrain.parallel.data_parallel import BucketBuffer, ParameterBuffers
from mpitrain.parallel.executor import Executor
from mpitrain.parallel.mesh import Mesh, check_layout
from mpitrain.parallel.partition import Lengths, partition

PIECE = 1 << 20
"""The most elements of an array that pass between device, host and disk at a time."""
Reader = Callable[[Parameter, Box], np.ndarray]
"""Gives any box of any logical tensor."""


def in_pieces(span: slice, most: int = PIECE) -> Iterator[slice]:
    return (slice(start, min(start + most, span.stop)) for start in range(span.start, span.stop, most))


def typical_lengths(batch: Batch) -> Lengths:
    return Lengths(len(batch.source) / len(batch), len(batch.labels) / len(batch))


class Engine:
    def __init__(
        self,
        comm: Communicator,
        config: ModelConfig,
        layout: Layout,
        kernels: Kernels,
        lengths: Lengths,
        training: bool,
    ) -> None:
        check_layout(config, layout, comm.size)
        self.comm, self.layout, self.kernels = comm, layout, kernels
        self.mesh = Mesh(comm, layout)
        self.model = Transformer(config, self.mesh.tensor.rank, layout.tp, layout.tiles)
        chunks = partition(self.model, layout, lengths)
        self.buffers = ParameterBuffers(chunks, self.mesh, kernels, layout, training)
        self.executor = Executor(self.model, chunks, self.mesh, self.buffers, kernels, layout)

    def fill(self, out: Array, slot: BucketBuffer, span: slice, read: Reader) -> None:
        """Reads a range of a bucket into `out`, leaving the padding between parameters alone."""
        for piece in slot.bucket.pieces(span):
            self.kernels.upload(out[piece.place], piece.read(read))

    def load(self, read: Reader) -> None:
        """Each rank reads what it owns, a piece at a time."""
        with self.comm.together(), self.comm.busy("loading the weights"):
            for slot in self.buffers.slots.values():
                for span in in_pieces(slot.owned):
                    self.fill(slot.part(slot.weights, span), slot, span, read)
        self.buffers.all_gather_weights()

    def mean_loss(self, batches: Iterator[Batch], micros: int) -> tuple[float, int]:
        """Nats a token, unsmoothed and without dropout; and the number of tokens."""
        total, tokens = np.zeros(2), 0
        for batch in batches:
            total += self.executor.run(batch, micros)
            tokens += len(batch.labels)
        self.comm.all_reduce(total)
        return float(total[1]) / max(tokens, 1), tokens

    def close(self) -> None:
        self.mesh.free()
