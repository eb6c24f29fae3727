"""Keeps track of the sequences that a decoder extends, and describes each step to the model as a packed batch."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence

import numpy as np

from mpitrain.batch import offsets_of, ranges
from mpitrain.kernels.arena import Arena
from mpitrain.model import PackedBatch, Sequences
from mpitrain.parallel.collator import power_of_two, segments

Tokens = Sequence[Sequence[int]] | np.ndarray
"""Some tokens for each sequence: lists of any lengths, or an array [sequences, tokens]."""
GAP = -1
FEWEST_KEYS, FEWEST_KEY_ROWS = 64, 1024
"""For one sequence and for all: bounds in a step that is replayed, since each new one takes two slow steps."""


def packed(tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """All tokens end to end, and how many each sequence has."""
    if isinstance(tokens, np.ndarray):
        return tokens.ravel(), np.full(len(tokens), tokens.shape[1])
    return np.fromiter(itertools.chain.from_iterable(tokens), int), np.fromiter(map(len, tokens), int)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return offsets_of(lengths)[:-1]


def lengthened(x: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([x, np.zeros((length - len(x), *x.shape[1:]), x.dtype)])


def with_filler(table: np.ndarray, real: int, rows: int) -> np.ndarray:
    """`rows` segments, of which those that were added give each filler row one without keys."""
    filled = lengthened(table, rows)
    filler = filled[len(table) :][: rows - real]
    filler[:, 0], filler[:, 1] = np.arange(real, rows), 1
    return filled


class OpenSequences:
    """At first there is one for each source. A language model's sources are empty."""

    def __init__(self, sources: Tokens, has_encoder: bool) -> None:
        self.has_encoder = has_encoder
        self.source_tokens, self.source_lengths = packed(sources)
        self.source_starts = starts_of(self.source_lengths)
        self.encoded = False
        """Whether the encoder has read the sources."""
        self.source_of = np.arange(len(sources))
        """[sequences]"""
        self.lengths = np.zeros(len(sources), int)
        """[sequences]"""
        self.cache_rows = np.empty((len(sources), 0), np.int32)
        """[sequences, columns]: where the cache has each token, in order, with a `GAP` where others had more."""
        self.cached = 0

    def select(self, parents: np.ndarray) -> None:
        """Goes on with these sequences, each any number of times; those of one source must stay together."""
        self.source_of = self.source_of[parents]
        self.lengths = self.lengths[parents]
        self.cache_rows = self.cache_rows[parents]

    def share_prefixes(self, tokens: Tokens, last: np.ndarray) -> Tokens:
        """Before the first step, points each sequence at the rows in which another will compute the same start.

        Returns the tokens that are left to each, its `last` among them. A layer has all keys before any query attends.
        """
        texts = [list(each) for each in tokens]
        order = sorted(range(len(texts)), key=texts.__getitem__)
        for earlier, later in itertools.pairwise(order):
            common = sum(itertools.takewhile(bool, map(operator.eq, texts[earlier], texts[later])))
            self.lengths[later] = min(common, max(len(texts[later]) - last[later], 0))
        left = [text[shared:] for text, shared in zip(texts, self.lengths, strict=True)]
        starts = starts_of(np.fromiter(map(len, left), int))
        self.cache_rows = np.full((len(texts), self.lengths.max(initial=0)), GAP, np.int32)
        rows = np.empty(0, int)
        for each in order:
            shared = self.lengths[each]
            self.cache_rows[each, :shared] = rows[:shared]
            rows = np.concatenate([rows[:shared], starts[each] + np.arange(len(left[each]))])
        return left

    def extend(self, tokens: np.ndarray, counts: np.ndarray, arena: Arena, rows: int = 0) -> PackedBatch:
        """Appends `counts` of the packed `tokens` to each sequence, and returns the batch that computes them.

        With `rows`, filler brings the batch to so many, and its other shapes are rounded up too.
        """
        starts = starts_of(counts)
        columns = np.arange(counts.max(initial=0))
        new_rows = np.where(columns < counts[:, None], self.cached + starts[:, None] + columns, GAP)
        self.cache_rows = np.hstack([self.cache_rows, new_rows], dtype=np.int32)
        self.cached += len(tokens)
        positions = ranges(self.lengths, counts)
        self.lengths = self.lengths + counts

        own = np.stack([starts, counts, starts_of(self.lengths), self.lengths], axis=1)
        key_rows = self.cache_rows[self.cache_rows != GAP]
        real = len(tokens)
        if rows:
            key_rows = lengthened(key_rows, power_of_two(max(len(key_rows), FEWEST_KEY_ROWS)))
        if rows > real:
            own, tokens, positions = with_filler(own, real, rows), lengthened(tokens, rows), lengthened(positions, rows)
        attention = segments(arena, own, positions, key_rows)
        if rows:
            attention = dataclasses.replace(attention, most_keys=max(attention.most_keys, FEWEST_KEYS))
        decoder = Sequences(arena.put(tokens), attention.positions, attention, slice(0, len(tokens)))
        was_encoded, self.encoded = self.encoded, True
        if not self.has_encoder:
            nothing = decoder.tokens[:0]
            return PackedBatch(Sequences(nothing, nothing, attention, slice(0, 0)), decoder, attention)

        # All beams of a source form one segment, so its keys are read once.
        sources, first_beams = np.unique(self.source_of, return_index=True)
        queries = np.diff(starts[first_beams], append=real)
        cross = np.stack([starts[first_beams], queries, self.source_starts[sources], self.source_lengths[sources]], 1)
        if rows:
            cross = with_filler(cross, real, rows)
        encoder = self._encoder_input(arena, slice(0 if was_encoded else None))
        return PackedBatch(encoder, decoder, segments(arena, cross, np.zeros_like(positions), None))

    def _encoder_input(self, arena: Arena, unread: slice) -> Sequences:
        """The sources in the first step, and no rows after it."""
        tokens = self.source_tokens[unread]
        starts = self.source_starts[unread]
        lengths = self.source_lengths[unread]
        table = np.stack([starts, lengths, starts, lengths], axis=1)
        attention = segments(arena, table, ranges(np.zeros_like(starts), lengths), None)
        return Sequences(arena.put(tokens), attention.positions, attention, slice(0, len(tokens)))
