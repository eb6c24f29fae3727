"""Extends sequences a token at a time, through the same units and executor as training, in any layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpitrain.batch import offsets_of, ranges
from mpitrain.kernels import Array, Segments
from mpitrain.kernels.arena import Arena
from mpitrain.model import PackedBatch, Sequences, Unit, Workspace
from mpitrain.model.embedding import first_token
from mpitrain.model.sublayer import Sublayer
from mpitrain.parallel.collator import segments
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.hooks import MeshHooks


class Cache(MeshHooks):
    """Appends each unit's new keys and values to its earlier ones, which never move: beams point at them.

    After the first step the memory has no rows, so cross-attention projects nothing and sees what it cached.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.mesh.tensor, engine.mesh.context)
        self.kernels = engine.kernels
        self.buffers: dict[str, Array] = {}
        self.filled: dict[str, int] = {}

    def all_gather_keys_values(self, unit: str, keys_values: Array, side: Sequences, arena: Arena) -> Array:
        if unit.startswith("encoder"):
            return keys_values
        start, (added, width) = self.filled.get(unit, 0), keys_values.shape
        stop = self.filled[unit] = start + added
        old = self.buffers.get(unit)
        if old is None or stop > len(old):
            rows = stop * 2 if start else stop
            self.buffers[unit] = self.kernels.empty(rows * width, self.kernels.dtype).reshape(rows, width)
            if start and old is not None:
                self.kernels.copy(self.buffers[unit][:start], old[:start])
        self.kernels.copy(self.buffers[unit][start:stop], keys_values)
        return self.buffers[unit][:stop]


def after_first_step(unit: Unit) -> bool:
    return not (unit.stack == "encoder" and isinstance(unit, Sublayer))


def table(*columns: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), axis=1)


class Decoder:
    """Holds one batch of sequences at a time. They all have the same length, and a row each."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.executor, self.cache = engine, engine.executor, Cache(engine)
        self.inputs = Arena(engine.kernels)

    def anyone(self, wants_more: bool) -> bool:
        """Under ZeRO-3 every step gathers weights from all replicas, so all go on while any has work."""
        if self.engine.buffers.zero < 3:
            return wants_more
        return any(self.engine.mesh.data.gather_objects(wants_more))

    def begin(self, sources: Sequence[Sequence[int]]) -> None:
        """One sequence for each source; a language model's are empty."""
        self.cache.filled.clear()
        self.source_lengths = np.array([len(source) for source in sources], int)
        self.source_starts = offsets_of(self.source_lengths)[:-1]
        self.unread: np.ndarray | None = np.array([token for source in sources for token in source], int)
        self.owners = np.arange(len(sources))
        self.history = np.empty((len(sources), 0), np.int32)
        """The cache row of each position of each sequence."""
        self.cached = 0

    def select(self, parents: np.ndarray) -> None:
        """Goes on with these sequences, each any number of times; those of one source stay together."""
        self.owners, self.history = self.owners[parents], self.history[parents]

    def best(self, tokens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Reads tokens [sequences, n]; returns the likeliest next ones' log-probabilities and ids, best first."""
        kernels = self.engine.kernels

        def summarise(work: Workspace, logits: Array, first: int) -> tuple[np.ndarray, ...]:
            shape = len(logits), min(count, logits.shape[1])
            stats = work.scratch.take(len(logits), 4, dtype=kernels.sum_dtype)
            values, ids = (
                work.scratch.take(*shape, dtype=kernels.sum_dtype),
                work.scratch.take(*shape, dtype=np.int32),
            )
            kernels.logit_statistics(stats, logits, None, first)
            kernels.top(values, ids, logits)
            stats = kernels.download(stats).astype(np.float64)
            lse = stats[:, :1] + np.log(stats[:, 1:2])
            return lse, kernels.download(values).astype(np.float64), kernels.download(ids) + first

        if not (joined := self._step(tokens, summarise)):
            return np.empty((0, count)), np.empty((0, count), int)
        lse, values, ids = joined
        order = np.argsort(-values, axis=1, kind="stable")[:, :count]
        values -= np.logaddexp.reduce(lse, axis=1, keepdims=True)
        return np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """Reads tokens [sequences, n]; returns the logits of every next token."""
        download = self.engine.kernels.download
        return self._step(tokens, lambda work, logits, first: (download(logits).astype(np.float64),))[0]

    def _step(self, tokens: np.ndarray, summarise: Callable[..., tuple[np.ndarray, ...]]) -> list[np.ndarray]:
        """Joins what `summarise` makes of each chunk of logits: rows downwards, vocabulary parts sideways."""
        mesh, head, first_step = self.engine.mesh, self.engine.model.head, self.unread is not None
        work = self.executor.workspace(self._rows(tokens), self.cache)
        activations = self.executor.infer(work, (lambda unit: True) if first_step else after_first_step)
        joined: list[np.ndarray] = []
        if self.executor.has_head:
            hidden = work.keep.take(len(tokens), activations.hidden.shape[1])
            work.kernels.copy(hidden, activations.hidden[tokens.shape[1] - 1 :: tokens.shape[1]])
            buffer, parts = head.buffer(work, len(hidden)), []
            for index, tile in enumerate(head.tiles):
                chunks = head.chunks(work, hidden, index, buffer)
                summaries = [summarise(work, chunk.logits, first_token(tile)) for chunk in chunks]
                parts.append([np.vstack(arrays) for arrays in zip(*summaries, strict=True)])
            parts = [part for theirs in mesh.tensor.gather_objects(parts) for part in theirs]
            joined = [np.hstack(arrays) for arrays in zip(*parts, strict=True)]
        self.executor.release(work)
        return mesh.pipeline.broadcast_object(joined, root=mesh.pipeline.size - 1)

    def _rows(self, tokens: np.ndarray) -> PackedBatch:
        arena, (count, added) = self.inputs, tokens.shape
        arena.clear()

        def side(tokens: np.ndarray, own: Segments) -> Sequences:
            return Sequences(arena.put(tokens), own.positions, own, slice(0, len(tokens)))

        unread = np.empty(0, int) if self.unread is None else self.unread
        starts, lengths = (x[: 0 if self.unread is None else None] for x in (self.source_starts, self.source_lengths))
        encoder = side(
            unread,
            segments(arena, table(starts, lengths, starts, lengths), ranges(0 * starts, lengths), None),
        )

        self.history = np.hstack([self.history, self.cached + np.arange(tokens.size).reshape(count, added)])
        self.unread, self.cached = None, self.cached + tokens.size
        length, sequences = self.history.shape[1], np.arange(count)
        positions = np.tile(np.arange(length - added, length), count)
        own = table(sequences * added, added, sequences * length, length)
        decoder = side(tokens.ravel(), segments(arena, own, positions, self.history.ravel()))

        owners, firsts, beams = np.unique(self.owners, return_index=True, return_counts=True)
        cross = table(firsts * added, beams * added, self.source_starts[owners], self.source_lengths[owners])
        return PackedBatch(encoder, decoder, segments(arena, cross, np.zeros_like(positions), None))
