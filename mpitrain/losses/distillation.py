"""Distillation (Hinton et al., 2015): the student learns the teacher's whole distribution at each token.

With p the teacher's softmax and q the student's at temperature T, a token's loss is w * T^2 * KL(p || q), plus 1 - w
times its cross-entropy. The teacher's logits are made beside the student's, a chunk at a time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.errors import InputError
from mpitrain.kernels import Accum
from mpitrain.losses.cross_entropy import CrossEntropy
from mpitrain.model.logits import Logits
from mpitrain.model.loss import Loss
from mpitrain.model.output_layer import Hidden, LogitBuffer, LogitChunk, OutputLayer
from mpitrain.model.workspace import Lender

TEACHER = "teacher"
"""The note that holds a micro-batch's `TeacherHead`."""


class TeacherHead(NamedTuple):
    """What the teacher's logits are made from."""

    output: OutputLayer
    buffers: Lender
    hidden: Hidden


class Softened:
    """One model's logits over the temperature, and their log-sum-exp."""

    def __init__(self, logits: Logits, temperature: float, may_overwrite: bool) -> None:
        self.logits = logits
        self.work = work = logits.work
        self.temperature = temperature
        self.buffer = None if may_overwrite or temperature == 1 else work.scratch.take(logits.buffer.size)
        self.stats = logits.statistics(logits.tiles, len(logits))
        self.log_z = work.scratch.take(len(logits), dtype=work.kernels.sum_dtype)

    def of(self, chunk: LogitChunk) -> LogitBuffer:
        soft = chunk.logits
        if self.buffer is not None:
            soft = self.buffer[: soft.size].reshape(soft.shape)
            self.work.kernels.copy(soft, chunk.logits)
        if self.temperature != 1:
            self.work.kernels.scale(soft, 1 / self.temperature)
        return soft

    def note(self, chunk: LogitChunk, soft: LogitBuffer) -> None:
        self.work.kernels.logit_statistics(self.stats[chunk.tile, chunk.rows], soft, None, chunk.first_token)

    def join(self, rows: slice) -> None:
        """Over tiles and tensor ranks."""
        work, labels = self.work, self.logits.labels[rows]
        stats = work.hooks.all_gather_over_tensor_ranks(self.stats[:, rows], work.scratch)
        unused = work.scratch.take(len(labels), 2, dtype=work.kernels.sum_dtype)
        work.kernels.loss(unused, self.log_z[rows], stats, labels, 0.0, self.logits.output.config.vocab_size)


class Comparison:
    """Of a micro-batch's logits with the teacher's."""

    def __init__(self, logits: Logits, temperature: float) -> None:
        self.logits = logits
        self.work = work = logits.work
        self.student = Softened(logits, temperature, may_overwrite=False)
        self.teacher = Softened(logits, temperature, may_overwrite=True)
        self.buffer = work.scratch.take(*logits.buffer.shape)
        self.parts = work.scratch.take(logits.tiles, len(logits), dtype=work.kernels.sum_dtype)

    def beside(self, chunks: Iterator[LogitChunk]) -> Iterator[tuple[LogitChunk, LogitBuffer, LogitBuffer]]:
        """Each of the student's chunks, with its softened logits and the teacher's."""
        if self.work.dry_run:  # It has no teacher. The planner adds that model's work apart.
            pairs: Iterator[tuple[LogitChunk, LogitChunk]] = ((chunk, chunk) for chunk in chunks)
        else:
            pairs = zip(chunks, self._teachers_chunks(), strict=True)
        return ((chunk, self.student.of(chunk), self.teacher.of(theirs)) for chunk, theirs in pairs)

    def _teachers_chunks(self) -> Iterator[LogitChunk]:
        head: TeacherHead = self.work.batch.host.notes[TEACHER]
        work = dataclasses.replace(self.work, buffers=head.buffers)
        for tile in range(self.logits.tiles):
            yield from head.output.chunks(work, head.hidden, tile, self.buffer)

    def note(self, chunk: LogitChunk, student: LogitBuffer, teacher: LogitBuffer) -> None:
        self.student.note(chunk, student)
        self.teacher.note(chunk, teacher)

    def join(self, rows: slice) -> None:
        self.student.join(rows)
        self.teacher.join(rows)

    def differentiate(self, chunk: LogitChunk, student: LogitBuffer, teacher: LogitBuffer, weight: float) -> None:
        """Replaces the teacher's logits by the divergence's gradient."""
        assert self.work.training is not None
        rows = chunk.rows
        log_zs = self.teacher.log_z[rows], self.student.log_z[rows]
        scale = self.work.training.loss_scale
        self.work.kernels.divergence(self.parts[chunk.tile, rows], teacher, student, *log_zs, weight, scale)


class Distillation(Loss):
    metrics = ("loss", "cross_entropy", "divergence")

    def __init__(self, model: ModelConfig, train: TrainConfig) -> None:
        if not train.teacher:
            raise InputError("the loss distill needs a teacher: name its model with --teacher")
        self.plain = CrossEntropy(train.label_smoothing, model.vocab_size)
        self.smoothing = train.label_smoothing
        self.softening = train.teacher_temperature
        """Not `Loss.temperature`, which would divide the logits of the cross-entropy too."""
        self.weight = train.teacher_weight

    def differentiate(self, logits: Logits) -> None:
        comparison = Comparison(logits, self.softening)
        if logits.tiles > 1:  # A row's softmax needs its statistics from every tile.
            for compared in comparison.beside(logits.chunks()):
                comparison.note(*compared)
            comparison.join(slice(None))
        for chunk, student, teacher in comparison.beside(logits.backward()):
            if logits.tiles == 1:
                comparison.note(chunk, student, teacher)
                comparison.join(chunk.rows)
            comparison.differentiate(chunk, student, teacher, self.weight * self.softening)
            logits.replace_by_gradient(chunk, self.plain.coefficients(logits, chunk, 1 - self.weight))
            logits.work.kernels.add(chunk.logits, teacher)
        self.record(logits, comparison.parts)

    def record(self, logits: Logits, parts: Accum) -> None:
        work = logits.work
        parts = work.hooks.all_gather_over_tensor_ranks(parts, work.scratch)
        if not work.dry_run:
            cross_entropies, parts = work.kernels.download_all(logits.cross_entropy, parts)
            smoothed, plain = cross_entropies.T
            divergence = parts.sum(axis=0)
            loss = (1 - self.weight) * smoothed + self.weight * self.softening**2 * divergence
            logits.record(work.scratch.put(np.stack([loss, plain, divergence], axis=1), work.kernels.sum_dtype))
