"""Logits and the loss.

Logits are the largest array of a step, so they are never kept: the backward pass makes them a chunk of
rows at a time, and turns each chunk into its loss and its gradient at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from mpitrain.config import ModelConfig
from mpitrain.kernels import Array
from mpitrain.model.embedding import first_token
from mpitrain.model.parameters import Bucket
from mpitrain.model.stack_end import StackEnd
from mpitrain.model.unit import Activations, Normed
from mpitrain.model.workspace import Workspace

FEWEST_ROWS = 128  # in a chunk; with fewer, reading the table would cost more than multiplying by it


class Chunk(NamedTuple):
    rows: slice
    logits: Array
    table: Array


class Head(StackEnd):
    def __init__(self, config: ModelConfig, index: int, tiles: tuple[Bucket, ...], biases: tuple[Bucket, ...]) -> None:
        super().__init__(config, "head", "decoder", index)
        self.tiles, self.biases, self.shared = tiles, biases, tiles + biases
        self.widest = tiles[0].parameters[0].largest_size // config.width

    def scaled(self, work: Workspace, x: Array) -> Array:
        if not self.config.scale_logits:
            return x
        out = work.keep.take(*x.shape)
        work.kernels.copy(out, x)
        work.kernels.scale(out, self.config.width**-0.5)
        return out

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, tuple[Array, Normed | None]]:
        """Stops short of the logits; `score`, `backward` or a decoder goes on from the activations."""
        hidden, normed = self.finish(work, activations.hidden)
        hidden = self.scaled(work, hidden)
        return Activations(hidden, None), (hidden, normed)

    def chunks(self, work: Workspace, hidden: Array, tile: int, buffer: Array) -> Iterator[Chunk]:
        """One tile's logits. Every tensor rank cuts the rows at the same places."""
        with ExitStack() as stack:
            table = stack.enter_context(work.buffers.weights(self.tiles[tile]))["table"]
            bias = stack.enter_context(work.buffers.weights(self.biases[tile]))["table"] if self.biases else None
            for start in range(0, len(hidden), len(buffer)):
                rows = slice(start, min(start + len(buffer), len(hidden)))
                logits = buffer.reshape(-1)[: (rows.stop - start) * len(table)].reshape(-1, len(table))
                work.kernels.matmul(logits, hidden[rows], table.T, bias)
                yield Chunk(rows, logits, table)

    def buffer(self, work: Workspace, rows: int) -> Array:
        """Room for one of several near-equal chunks."""
        chunks = max(1, -(-rows // max(FEWEST_ROWS, work.kernels.head_elements // self.widest)))
        return work.scratch.take(max(1, -(-rows // chunks)), self.widest)

    def join(self, work: Workspace, stats: Array, lse: Array, rows: slice) -> None:
        smoothing = work.training.config.label_smoothing if work.training else 0.0
        stats, labels = work.hooks.all_gather_over_tensor_ranks(stats, work.scratch), work.batch.labels[rows]
        work.kernels.loss(work.batch.losses[rows], lse[rows], stats, labels, smoothing, self.config.vocab_size)

    def score(self, work: Workspace, hidden: Array, buffer: Array = None) -> Array:
        """Fills `work.batch.losses`, and returns each row's log-sum-exp."""
        kernels, count = work.kernels, len(hidden)
        buffer = self.buffer(work, count) if buffer is None else buffer
        stats = work.scratch.take(len(self.tiles), count, 4, dtype=kernels.sum_dtype)
        for index, tile in enumerate(self.tiles):
            for rows, logits, _ in self.chunks(work, hidden, index, buffer):
                kernels.logit_statistics(stats[index, rows], logits, work.batch.labels[rows], first_token(tile))
        lse = work.scratch.take(count, dtype=kernels.sum_dtype)
        self.join(work, stats, lse, slice(None))
        return lse

    def backward(self, work: Workspace, gradient: Activations, saved: tuple[Array, Normed | None]) -> Activations:
        assert work.training is not None
        kernels, (hidden, normed), tiled = work.kernels, saved, len(self.tiles) > 1
        loss = work.training.config.label_smoothing, self.config.vocab_size, work.training.loss_scale
        buffer, dhidden = self.buffer(work, len(hidden)), work.keep.take(*hidden.shape)
        # A row's gradient needs its statistics from every tile, so tiles cost a second round of logits.
        lse = self.score(work, hidden, buffer) if tiled else work.scratch.take(len(hidden), dtype=kernels.sum_dtype)
        for index, tile in enumerate(self.tiles):
            with ExitStack() as stack:
                dtable = stack.enter_context(work.buffers.gradients(tile))["table"]
                dbias = stack.enter_context(work.buffers.gradients(self.biases[index])) if self.biases else {}
                for rows, logits, table in self.chunks(work, hidden, index, buffer):
                    labels, first = work.batch.labels[rows], first_token(tile)
                    if not tiled:
                        stats = work.scratch.take(1, len(logits), 4, dtype=kernels.sum_dtype)
                        kernels.logit_statistics(stats[0], logits, labels, first)
                        self.join(work, stats, lse, rows)
                    kernels.loss_backward(logits, lse[rows], labels, first, *loss)
                    kernels.matmul(dhidden[rows], logits, table, add=index > 0)
                    kernels.matmul(dtable, logits.T, hidden[rows], add=True)
                    if dbias:
                        kernels.sum_rows(dbias["table"], logits)
        dx = self.finish_backward(work, self.scaled(work, dhidden), normed)
        dmemory = work.keep.zeros(len(work.batch.encoder), self.config.width) if self.config.encoder_layers else None
        return Activations(dx, dmemory)

    def multiplications(self, source: float, target: float) -> float:
        return target * self.widest * len(self.tiles) * self.config.width
