"""Logits and the vocabulary-parallel cross-entropy loss.

Logits are the largest array of a step, so they are never kept: the backward pass makes them a chunk of
rows at a time, and turns each chunk into its loss and its gradient at once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import numpy as np

from mpitrain.kernels import NO_LABEL, Accum, Float
from mpitrain.model.consistency import Consistency
from mpitrain.model.embedding import first_token
from mpitrain.model.loss_terms import LossTerms
from mpitrain.model.norm import SavedNorm
from mpitrain.model.parameters import Bucket, round_up
from mpitrain.model.spec import ModelSpec
from mpitrain.model.stack_end import StackEnd
from mpitrain.model.unit import Activations
from mpitrain.model.workspace import Workspace

FEWEST_ROWS, AMPLE_ROWS = 128, 512
"""With fewer rows in a chunk, reading the table would cost more than multiplying by it; with more, next to nothing."""
Hidden = Annotated[Float, "rows width"]
LogitBuffer = Annotated[Float, "chunk_rows vocab/(tp*tiles)"]


class LogitChunk(NamedTuple):
    rows: slice
    logits: Annotated[Float, "chunk_rows vocab/(tp*tiles)"]
    table: Annotated[Float, "vocab/(tp*tiles) width"]


class SavedHead(NamedTuple):
    hidden: Hidden
    norm: SavedNorm | None


@contextmanager
def labelled_rows(
    work: Workspace, hidden: Hidden, dhidden: Hidden = None, paired: bool = False
) -> Iterator[tuple[Workspace, Hidden, Hidden]]:
    """Lends its arguments without the rows that carry no loss, such as a chat's prompts, and puts results back.

    With `paired`, the batch holds its examples twice, and each token's two rows become neighbours. Otherwise a
    device keeps all rows, since its recorded graphs need shapes that repeat.
    """
    kernels = work.kernels
    batch = work.batch
    if work.dry_run or (not paired and (kernels.on_device or NO_LABEL not in batch.labels)):
        yield work, hidden, dhidden
        return
    chosen = np.flatnonzero(kernels.download(batch.labels) != NO_LABEL)
    rows = work.scratch.put(chosen.reshape(2, len(chosen) // 2).T.ravel() if paired else chosen)
    losses = work.scratch.take(len(rows), 2, dtype=kernels.sum_dtype)
    labelled = dataclasses.replace(batch, labels=batch.labels[rows], losses=losses)
    own_dhidden = None if dhidden is None else work.scratch.take(len(rows), hidden.shape[1])
    yield dataclasses.replace(work, batch=labelled), hidden[rows], own_dhidden
    for whole, part in ((batch.losses, losses), (dhidden, own_dhidden)):
        if whole is not None:
            kernels.copy(whole, None)
            whole[rows] = part


class Head(StackEnd):
    def __init__(self, spec: ModelSpec, index: int, tiles: tuple[Bucket, ...], biases: tuple[Bucket, ...]) -> None:
        super().__init__(spec, "head", "decoder", index)
        self.tiles = tiles
        self.tiled = len(tiles) > 1
        self.biases = biases
        self.shared = tiles + biases
        self.widest = tiles[0].parameters[0].largest_size // spec.config.width
        self.loss_terms = LossTerms(spec) if spec.train.loss_terms else None
        self.alpha = spec.train.consistency
        self.replayable = not (self.loss_terms or self.alpha)

    def scaled(self, work: Workspace, x: Hidden) -> Hidden:
        if not self.config.scale_logits:
            return x
        out = work.keep.take(*x.shape)
        work.kernels.copy(out, x)
        work.kernels.scale(out, self.config.width**-0.5)
        return out

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, SavedHead]:
        """Stops short of the logits; `score`, `backward` or a decoder goes on from the hidden states."""
        hidden, saved_norm = self.finish(work, activations.hidden)
        hidden = self.scaled(work, hidden)
        return Activations(hidden, None), SavedHead(hidden, saved_norm)

    def buffer(self, work: Workspace, rows: int) -> LogitBuffer:
        """Memory for one of several near-equal chunks. To get ample rows, it may grow as large as the table."""
        kernels = work.kernels
        most_rows = max(FEWEST_ROWS, min(AMPLE_ROWS, self.config.width), kernels.head_elements // self.widest)
        chunks = max(1, -(-rows // most_rows))
        chunk_rows = max(1, -(-rows // chunks))
        return work.scratch.take(round_up(chunk_rows, 2) if self.alpha else chunk_rows, kernels.row_stride(self.widest))

    def chunks(self, work: Workspace, hidden: Hidden, tile: int, buffer: LogitBuffer) -> Iterator[LogitChunk]:
        """One tile's logits. Every tensor rank cuts the rows at the same places."""
        with work.weights(self.tiles[tile]) as weights, work.weights(*self.biases[tile : tile + 1]) as bias:
            table = weights["table"]
            stride = min(work.kernels.row_stride(len(table)), buffer.shape[1])
            for start in range(0, len(hidden), len(buffer)):
                stop = min(start + len(buffer), len(hidden))
                logits = buffer.reshape(-1)[: (stop - start) * stride].reshape(-1, stride)[:, : len(table)]
                work.kernels.matmul(logits, hidden[start:stop], table.T, bias.get("table"))
                yield LogitChunk(slice(start, stop), logits, table)

    def cross_entropy(
        self, work: Workspace, stats: Annotated[Accum, "tiles rows 4"], lse: Annotated[Accum, "all_rows"], rows: slice
    ) -> None:
        """Joins the statistics of all parts of the vocabulary into these rows' losses and log-sum-exp."""
        smoothing = work.training.config.label_smoothing if work.training else 0.0
        stats = work.hooks.all_gather_over_tensor_ranks(stats, work.scratch)
        batch = work.batch
        work.kernels.loss(batch.losses[rows], lse[rows], stats, batch.labels[rows], smoothing, self.config.vocab_size)

    def score(self, work: Workspace, hidden: Hidden) -> None:
        """Fills `work.batch.losses`."""
        with labelled_rows(work, hidden) as (labelled, hidden, _):
            self.log_sum_exp(labelled, hidden, self.buffer(work, len(hidden)))

    def log_sum_exp(self, work: Workspace, hidden: Hidden, buffer: LogitBuffer) -> Annotated[Accum, "rows"]:
        """Goes through all logits, and fills `work.batch.losses` too."""
        kernels = work.kernels
        stats = work.scratch.take(len(self.tiles), len(hidden), 4, dtype=kernels.sum_dtype)
        for index, tile in enumerate(self.tiles):
            for rows, logits, _ in self.chunks(work, hidden, index, buffer):
                kernels.logit_statistics(stats[index, rows], logits, work.batch.labels[rows], first_token(tile))
        lse = work.scratch.take(len(hidden), dtype=kernels.sum_dtype)
        self.cross_entropy(work, stats, lse, slice(None))
        return lse

    def backward(self, work: Workspace, gradient: Activations, saved: SavedHead) -> Activations:
        dhidden = work.keep.take(*saved.hidden.shape)
        with labelled_rows(work, saved.hidden, dhidden, paired=self.alpha > 0) as (labelled, hidden, dlabelled):
            self.loss_and_gradient(labelled, hidden, dlabelled)
        dx = self.finish_backward(work, self.scaled(work, dhidden), saved.norm)
        if not self.config.is_encoder_decoder:
            return Activations(dx, None)
        return Activations(dx, work.keep.zeros(len(work.batch.encoder), self.config.width))

    def loss_and_gradient(self, work: Workspace, hidden: Hidden, dhidden: Hidden) -> None:
        """Fills `work.batch.losses` and `dhidden`, and adds to the gradients of the table and the bias."""
        assert work.training is not None
        kernels = work.kernels
        buffer = self.buffer(work, len(hidden))
        consistency = Consistency(work, self.alpha, self.config.vocab_size, buffer) if self.alpha else None
        scale = consistency.scale if consistency else work.training.loss_scale
        if self.tiled:
            # A row's gradient needs its statistics from every tile, so tiles cost another round of logits.
            lse = self.log_sum_exp(work, hidden, buffer)
            if consistency:
                self.sum_gaps(work, consistency, hidden, lse, buffer)
        else:
            lse = work.scratch.take(len(hidden), dtype=kernels.sum_dtype)

        for index, tile in enumerate(self.tiles):
            first = first_token(tile)
            with work.gradients(tile) as dtable, work.gradients(*self.biases[index : index + 1]) as dbias:
                for rows, logits, table in self.chunks(work, hidden, index, buffer):
                    self.replace_by_gradient(work, logits, lse, rows, first, scale, consistency)
                    dlogits = logits
                    if self.loss_terms and not work.dry_run:
                        self.loss_terms.add(work, dlogits, lse, rows, first, scale, to_loss=index == 0)
                    if consistency:
                        consistency.add_gradient(dlogits, rows)
                    kernels.matmul(dhidden[rows], dlogits, table, add=index > 0)
                    if dtable:
                        kernels.matmul(dtable["table"], dlogits.T, hidden[rows], add=True)
                    if dbias:
                        kernels.sum_rows(dbias["table"], dlogits)
        if consistency:
            consistency.finish_losses()

    def replace_by_gradient(
        self,
        work: Workspace,
        logits: LogitBuffer,
        lse: Annotated[Accum, "all_rows"],
        rows: slice,
        first: int,
        scale: Annotated[Accum, "1"],
        consistency: Consistency | None,
    ) -> None:
        """Turns a chunk into the cross-entropy's gradient. Without tiles, it also finds these rows' loss and `lse`."""
        assert work.training is not None
        kernels = work.kernels
        smoothing = work.training.config.label_smoothing
        labels = work.batch.labels[rows]
        if not self.tiled:
            stats = work.scratch.take(1, len(logits), 4, dtype=kernels.sum_dtype)
            if self.tensor.parts == 1 and not consistency:  # nothing comes between the steps, so they are fused
                kernels.cross_entropy(work.batch.losses[rows], lse[rows], stats, logits, labels, smoothing, scale)
                return
            kernels.logit_statistics(stats[0], logits, labels, first)
            self.cross_entropy(work, stats, lse, rows)
        if consistency:
            consistency.compare(logits, lse, rows)
            if not self.tiled:
                consistency.all_reduce(consistency.partial_gap()[None], rows)
        kernels.loss_backward(logits, lse[rows], labels, first, smoothing, self.config.vocab_size, scale)

    def sum_gaps(
        self, work: Workspace, consistency: Consistency, hidden: Hidden, lse: Accum, buffer: LogitBuffer
    ) -> None:
        partial_gaps = work.scratch.take(len(self.tiles), len(hidden), dtype=work.kernels.sum_dtype)
        for index in range(len(self.tiles)):
            for rows, logits, _ in self.chunks(work, hidden, index, buffer):
                consistency.compare(logits, lse, rows)
                work.kernels.copy(partial_gaps[index, rows], consistency.partial_gap())
        consistency.all_reduce(partial_gaps, slice(None))

    def multiplications(self, source: float, target: float) -> float:
        return target * self.widest * len(self.tiles) * self.config.width
