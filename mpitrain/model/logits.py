"""A micro-batch's logits as a loss sees them: in rounds of chunks, whatever the tiles and tensor ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import numpy as np

from mpitrain.kernels import Accum
from mpitrain.model.output_layer import Hidden, LogitChunk, OutputLayer
from mpitrain.model.workspace import Workspace

Coefficients = Annotated[Accum, "chunk_rows|1 3"]
"""The a, b and c of a row's gradient, a * softmax + b * one_hot + c."""


class Logits:
    """A round costs a matmul with the whole table. The last is `backward`, and most losses need no other."""

    def __init__(
        self,
        output: OutputLayer,
        work: Workspace,
        hidden: Hidden,
        rows: np.ndarray | None,
        neighbours: int = 1,
        smoothing: float = 0.0,
        temperature: float = 1.0,
    ) -> None:
        """Takes these `rows` of the batch, or all for None. No chunk parts a group of so many `neighbours`."""
        sum_dtype = work.kernels.sum_dtype
        self.output = output
        self.work = work
        self.rows = rows
        self.smoothing = smoothing
        self.temperature = temperature
        self.hidden = hidden
        self.labels = work.batch.labels
        if rows is not None:
            self.hidden = work.scratch.zeros(len(rows), hidden.shape[1])
            work.kernels.embed(self.hidden, hidden, work.scratch.put(rows), 0, 1.0)
            self.labels = work.scratch.put(work.kernels.download(self.labels)[rows])
        self.buffer = output.buffer(work, len(self), neighbours)
        self.log_z: Annotated[Accum, "rows"] = work.scratch.take(len(self), dtype=sum_dtype)
        self.cross_entropy: Annotated[Accum, "rows 2"] = work.scratch.take(len(self), 2, dtype=sum_dtype)
        """With label smoothing, and without."""
        self.scored = -1
        """So many rows have their `log_z` and `cross_entropy`. Even without rows, a round's collectives are due."""
        self.dhidden: Hidden = None
        work.kernels.copy(work.batch.metrics, None)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def tiles(self) -> int:
        return len(self.output.tiles)

    def chunks(self) -> Iterator[LogitChunk]:
        """A round that only reads."""
        for tile in range(self.tiles):
            yield from map(self._tempered, self.output.chunks(self.work, self.hidden, tile, self.buffer))

    def score(self) -> None:
        """Finds all rows' `log_z` and `cross_entropy`, in a round of its own."""
        if self.scored == len(self):
            return
        stats = self.statistics(self.tiles, len(self))
        for rows, logits, tile, first_token, _ in self.chunks():
            self.work.kernels.logit_statistics(stats[tile, rows], logits, self.labels[rows], first_token)
        self._join(stats, slice(0, len(self)))

    def log_probabilities(self) -> Annotated[np.ndarray, "target_rows"]:
        """Of the whole micro-batch's labels, over all context ranks, and 0 where there is none. It takes a round."""
        work = self.work
        sequences, host = work.batch.decoder, work.batch.host
        self.score()
        own = np.zeros((len(sequences), 1))
        if not work.dry_run:
            own[self.rows] = -work.kernels.download(self.cross_entropy)[:, 1:]
        sent = work.scratch.put(own, work.kernels.sum_dtype)
        gathered = work.hooks.all_gather_over_context_ranks(sent, sequences, work.scratch)
        if work.dry_run:
            return np.zeros(len(host.batch.labels))
        return work.kernels.download(gathered)[host.gathered_rows, 0].astype(np.float64)

    def score_chunk(self, chunk: LogitChunk) -> None:
        """The same for a chunk of `backward`, which spares that round."""
        if self.scored < chunk.rows.stop:
            stats = self.statistics(1, len(chunk.logits))
            self.work.kernels.logit_statistics(stats[0], chunk.logits, self.labels[chunk.rows], chunk.first_token)
            self._join(stats, chunk.rows)

    def backward(self) -> Iterator[LogitChunk]:
        """The last round, in which the loss must replace each chunk by its gradient."""
        work = self.work
        if self.tiles > 1:  # A row's gradient needs its statistics from every tile.
            self.score()
        self.dhidden = work.keep.take(len(work.batch.labels), self.hidden.shape[1])
        if self.rows is None:
            yield from map(self._tempered, self.output.backward(work, self.dhidden, self.hidden, self.buffer))
            return
        dchosen = work.scratch.take(*self.hidden.shape)
        yield from map(self._tempered, self.output.backward(work, dchosen, self.hidden, self.buffer))
        places = np.full(len(self.dhidden), -1)
        places[self.rows] = np.arange(len(self))
        work.kernels.copy(self.dhidden, None)
        work.kernels.embed(self.dhidden, dchosen, work.scratch.put(places), 0, 1.0)

    def replace_by_gradient(self, chunk: LogitChunk, coefficients: Coefficients) -> None:
        """The coefficients are those of the summed loss; the step's divisor is applied here."""
        assert self.work.training is not None
        kernels = self.work.kernels
        scale = self.work.training.loss_scale
        rows, logits = chunk.rows, chunk.logits
        labels = self.labels[rows]
        if self.output.is_whole and self.scored < rows.stop:  # Nothing comes between the steps, so they are fused.
            outputs = self.cross_entropy[rows], self.log_z[rows], self.statistics(1, len(logits))
            kernels.cross_entropy(*outputs, logits, labels, self.smoothing, coefficients, scale)
            self.scored = rows.stop
        else:
            self.score_chunk(chunk)
            kernels.loss_backward(logits, self.log_z[rows], labels, chunk.first_token, coefficients, scale)

    def record(self, metrics: Annotated[Accum, "rows metrics"]) -> None:
        """The step sums each column over all rows, micro-batches and ranks."""
        self.work.kernels.copy(self.work.batch.metrics[: len(metrics), : metrics.shape[1]], metrics)

    def _tempered(self, chunk: LogitChunk) -> LogitChunk:
        if self.temperature != 1:  # The buffer is scaled, since the chunk's rows need not follow each other in it.
            self.work.kernels.scale(self.buffer, 1 / self.temperature)
        return chunk

    def statistics(self, tiles: int, rows: int) -> Annotated[Accum, "tiles rows 4"]:
        return self.work.scratch.take(tiles, rows, 4, dtype=self.work.kernels.sum_dtype)

    def _join(self, stats: Annotated[Accum, "tiles rows 4"], rows: slice) -> None:
        work = self.work
        stats = work.hooks.all_gather_over_tensor_ranks(stats, work.scratch)
        vocab = self.output.config.vocab_size
        work.kernels.loss(self.cross_entropy[rows], self.log_z[rows], stats, self.labels[rows], self.smoothing, vocab)
        self.scored = rows.stop
