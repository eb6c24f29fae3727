"""Extends sequences through the same units and executor as training, and so in any layout."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpitrain.batch import offsets_of, ranges
from mpitrain.decode.fixed_step import can_be_fixed, fixed_step, is_worth_fixing
from mpitrain.decode.sequences import OpenSequences, Tokens, packed
from mpitrain.kernels import Array, Draws
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, Unit, Workspace, extensions
from mpitrain.model.sublayer import ResidualUnit
from mpitrain.parallel.engine import Engine

Summarize = Callable[[Workspace, Array, slice, int], tuple[np.ndarray, ...]]
"""From a block of logits, its rows and its first token to host arrays [rows, any]."""


class Candidates(NamedTuple):
    """Both are [sequences, count], with the likeliest first."""

    logprobs: np.ndarray
    ids: np.ndarray


class LabelScores(NamedTuple):
    """Both are [labels]."""

    logprobs: np.ndarray
    greedy: np.ndarray
    """Whether the label was the likeliest token."""


def after_first_step(unit: Unit) -> bool:
    return not (unit.stack == "encoder" and isinstance(unit, ResidualUnit))


def log_sum_exp(x: np.ndarray) -> np.ndarray:
    """[rows, columns] to [rows, 1]."""
    peak = x.max(axis=1, keepdims=True)
    return peak + np.log(np.exp(x - peak).sum(axis=1, keepdims=True))


def statistics(work: Workspace, logits: Array, labels: Array | None, first: int) -> tuple[np.ndarray, ...]:
    """Each row's log-sum-exp, maximum and label's logit within a block of logits, each as [rows, 1]."""
    stats = work.scratch.take(len(logits), 4, dtype=work.kernels.sum_dtype)
    work.kernels.logit_statistics(stats, logits, labels, first)
    peak, spread, _, chosen = work.kernels.download(stats).astype(np.float64).T[:, :, None]
    return peak + np.log(spread), peak, chosen


class Decoder:
    """Holds one batch of sequences at a time. Every method that takes tokens appends them to the sequences.

    Its units' states serve batch after batch, since the first touch of new memory costs more than filling it.
    """

    sequences: OpenSequences

    def __init__(self, engine: Engine, observe: Callable[[Unit, Activations], None] | None = None) -> None:
        self.engine = engine
        self.observe = observe
        self.engines = [engine]
        self.vocab_size = engine.model.config.vocab_size
        self.states = {unit.name: state for unit in engine.model.units if (state := unit.decode_state(engine.kernels))}
        self.inputs = Arena(engine.kernels)
        self.replays = engine.buffers.zero < 3 and can_be_fixed(engine.model, self.states)
        """Whether steps of one token are replayed."""
        if not engine.kernels.on_device:  # A CPU's recordings would keep the caches alive.
            weakref.finalize(self, engine.kernels.drop_graphs)
        config = engine.model.config
        mixes_otherwise = extensions.token_mixer(config) or engine.model.decode_size.per_sequence
        self.shares_prefixes = not (config.is_encoder_decoder or mixes_otherwise or observe)
        self.draws = engine.kernels.on_device and engine.model.head.output.is_whole
        """Whether `draw` serves, which needs each row of logits in one piece."""

    def anyone(self, wants_more: bool) -> bool:
        """Under ZeRO-3 or `--ep` every step needs the other replicas' weights, so all go on while any has work."""
        if self.engine.buffers.zero < 3 and self.engine.layout.ep == 1:
            return wants_more
        wanted = np.array([wants_more], np.int32)
        self.engine.mesh.data.all_reduce(wanted, "max")
        return bool(wanted[0])

    def begin(self, sources: Tokens) -> None:
        for state in self.states.values():
            state.begin(len(sources))
        self.sequences = OpenSequences(sources, self.engine.model.config.is_encoder_decoder)

    def select(self, parents: np.ndarray) -> None:
        for state in self.states.values():
            state.select(parents)
        self.sequences.select(parents)

    def best(self, tokens: Tokens, count: int) -> Candidates:
        """The likeliest next tokens. Only these leave the device."""
        kernels = self.engine.kernels

        def summarize(work: Workspace, logits: Array, rows: slice, first: int) -> tuple[np.ndarray, ...]:
            kept = min(count, logits.shape[1])
            values = work.scratch.take(len(logits), kept, dtype=kernels.sum_dtype)
            ids = work.scratch.take(len(logits), kept, dtype=np.int32)
            lse, _, _ = statistics(work, logits, None, first)
            kernels.top(values, ids, logits)
            return lse, kernels.download(values).astype(np.float64), kernels.download(ids) + first

        if not (joined := self._step(tokens, 1, summarize)):
            return Candidates(np.empty((0, count)), np.empty((0, count), int))
        lse, values, ids = joined
        values -= log_sum_exp(lse)
        if lse.shape[1] == 1:  # One part of the vocabulary is in order already.
            return Candidates(values, ids)
        order = np.argsort(-values, axis=1, kind="stable")[:, :count]
        return Candidates(np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1))

    def draw(self, tokens: Tokens, draws: Draws) -> Candidates:
        """One candidate for each of the `draws`, whose arrays are the host's and whose rows rise."""
        kernels = self.engine.kernels

        def summarize(work: Workspace, logits: Array, rows: slice, first: int) -> tuple[np.ndarray, ...]:
            own, put = slice(*np.searchsorted(draws.rows, [rows.start, rows.stop])), work.scratch.put
            own_rows = draws.rows[own] - rows.start
            chances = put(draws.chances[own], kernels.sum_dtype)
            arrays = put(own_rows), chances, put(draws.seen[own]), put(draws.banned[own])
            ids, values = (work.scratch.take(len(own_rows), dtype=dtype) for dtype in (np.int32, kernels.sum_dtype))
            kernels.draw(ids, values, logits, Draws(draws.drawing, draws.penalty, *arrays))
            lse, _, _ = statistics(work, logits, None, first)
            ids, values = kernels.download_all(ids, values)
            return values[:, None] - lse[own_rows], ids[:, None]

        return Candidates(*self._step(tokens, 1, summarize) or (np.empty((0, 1)), np.empty((0, 1), int)))

    def logits(self, tokens: Tokens, last: int = 1) -> np.ndarray:
        """[sequences x last, vocabulary]: after each of the `last` tokens of each sequence."""

        def summarize(work: Workspace, logits: Array, rows: slice, first: int) -> tuple[np.ndarray, ...]:
            return (work.kernels.download(logits).astype(work.kernels.sum_dtype),)

        joined = self._step(tokens, last, summarize)
        return joined[0] if joined else np.empty((0, self.vocab_size))

    def logprobs(self, tokens: Tokens) -> np.ndarray:
        """[sequences, vocabulary]: of the next token."""
        logits = self.logits(tokens).astype(np.float64)
        return logits - log_sum_exp(logits)

    def score(self, tokens: Tokens, labels: Tokens) -> LabelScores:
        """A sequence's n labels are what follows each of its last n tokens. It ends the batch."""
        flat, counts = packed(labels)

        def summarize(work: Workspace, logits: Array, rows: slice, first: int) -> tuple[np.ndarray, ...]:
            return statistics(work, logits, work.scratch.put(flat[rows]), first)

        if not (joined := self._step(tokens, counts, summarize, ends=True)):
            return LabelScores(np.empty(0), np.empty(0, bool))
        lse, peaks, chosen = joined
        logit = chosen.sum(axis=1)  # The parts of the vocabulary that lack the label give 0.
        return LabelScores(logit - log_sum_exp(lse)[:, 0], logit >= peaks.max(axis=1))

    def _step(
        self, tokens: Tokens, last: int | np.ndarray, summarize: Summarize, ends: bool = False
    ) -> list[np.ndarray]:
        """Joins the summaries of the logits after each sequence's `last` tokens: rows down, vocabulary parts across."""
        executor = self.engine.executor
        pipeline = self.engine.mesh.pipeline
        last = np.broadcast_to(last, len(tokens))
        if self.shares_prefixes and not self.sequences.encoded:
            tokens = self.sequences.share_prefixes(tokens, last)
        flat, counts = packed(tokens)
        if self.sequences.encoded:
            extensions.check_decoding(self.engine.model.config)
        wanted = after_first_step if self.sequences.encoded else lambda unit: True
        only_step = ends and not self.sequences.encoded
        self.inputs.clear()
        if self.replays and self.sequences.cached and is_worth_fixing(self.engine.kernels, counts) and not self.observe:
            batch, states, key = fixed_step(self.sequences, flat, self.engine.model, self.states, self.inputs)
        else:
            batch, states, key = self.sequences.extend(flat, counts, self.inputs), self.states, None
        work = executor.workspace(batch)
        work.states = {} if only_step else states
        hidden = executor.infer(work, wanted, self.observe, key).hidden
        joined = []
        if executor.has_head:
            hidden = hidden[: len(flat)]
            if (last != counts).any():
                rows = work.keep.put(ranges(offsets_of(counts)[1:] - last, last))
                chosen = work.keep.zeros(len(rows), hidden.shape[1])
                work.kernels.embed(chosen, hidden, rows, 0, 1.0)
                hidden = chosen
            joined = self._summarize_logits(work, hidden, summarize)
        executor.release(work)
        return pipeline.broadcast_object(joined, root=pipeline.size - 1) if pipeline.size > 1 else joined

    def _summarize_logits(self, work: Workspace, hidden: Array, summarize: Summarize) -> list[np.ndarray]:
        output = self.engine.model.head.output
        tensor = self.engine.mesh.tensor
        buffer = output.buffer(work, len(hidden))
        parts = []
        for index in range(len(output.tiles)):
            chunks = output.chunks(work, hidden, index, buffer)
            summaries = [summarize(work, chunk.logits, chunk.rows, chunk.first_token) for chunk in chunks]
            parts.append([np.concatenate(arrays) for arrays in zip(*summaries, strict=True)])
        if tensor.size > 1:
            parts = [part for theirs in tensor.gather_objects(parts) for part in theirs]
        return [np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)]
