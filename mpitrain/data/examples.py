"""Reads chosen examples of a corpus as a batch: first their spans, which need no token, then their tokens."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mpitrain.batch import Batch, offsets_of, ranges
from mpitrain.data.subwords import SubwordSampler
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.kernels import NO_LABEL
from mpitrain.storage.reader import StoredFile
from mpitrain.system.hashing import splitmix64, stable_hash

# A row of spans describes an example without its tokens. These are its columns.
SOURCE_ROWS, TARGET_ROWS, TRAINED, START, CHOSEN_ROWS, CORPUS = range(6)
SIZES = slice(SOURCE_ROWS, TRAINED + 1)
ORIGINS = "origins"


@dataclasses.dataclass(frozen=True)
class StoredSplit:
    file: StoredFile
    name: str
    vocabulary: Vocabulary
    frames: Mapping[str, Sequence[Sequence[int]]]
    """For each side, the ids that are stored before and after its text."""
    start_id: int
    """What a decoder reads first."""
    count: int
    tokens: int
    target_tokens: int


class Examples(Protocol):
    count: int
    typical: float
    """The tokens that carry loss in an average example."""

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        """With no indices, those of all examples. `shift` moves the cuts in a stream from epoch to epoch."""

    def examples(self, spans: np.ndarray) -> Batch: ...


def sequences(file: StoredFile, group: str, values: str) -> Iterator[np.ndarray]:
    for first in range(0, file.datasets[f"{group}/offsets"][0][0] - 1, 256):
        offsets = file.read(f"{group}/offsets", np.s_[first : first + 257,])
        joined = file.read(f"{group}/{values}", np.s_[offsets[0] : offsets[-1],])
        yield from (joined[start:stop] for start, stop in itertools.pairwise(offsets - offsets[0]))


def containing(file: StoredFile, name: str, places: np.ndarray) -> np.ndarray:
    """For each place, the run of a stored dataset of offsets in which it lies, by bisection."""
    low = np.zeros(len(places), np.int64)
    high = np.full(len(places), file.datasets[name][0][0] - 1)
    while (high - low > 1).any():
        middle = (low + high) // 2
        is_after = file.gather(name, middle, np.ones_like(middle)) <= places
        low = np.where(is_after, middle, low)
        high = np.where(is_after, high, middle)
    return low


def shown_sides(split: StoredSplit) -> Iterator[dict[str, Any]]:
    stored = sequences(split.file, split.name, "tokens")
    for _ in range(split.count):
        bare = [next(stored)[len(before) : -len(after)] for before, after in split.frames.values()]
        yield dict(zip(split.frames, split.vocabulary.decode(bare, keep_special=True), strict=True))


def shown_conversations(split: StoredSplit) -> Iterator[dict[str, Any]]:
    stored = (sequences(split.file, split.name, values) for values in ("tokens", "trained"))
    for ids, trained in zip(*stored, strict=True):
        edges = np.flatnonzero(np.diff(trained, prepend=0, append=0)).reshape(-1, 2)
        text, *parts = split.vocabulary.decode([ids, *(ids[start:stop] for start, stop in edges)], keep_special=True)
        yield {"text": text, "trained": parts}


def new_spans(starts: np.ndarray, source_rows: np.ndarray | int, target_rows: np.ndarray | int) -> np.ndarray:
    spans = np.zeros((len(starts), CORPUS + 1), np.int64)
    spans[:, SOURCE_ROWS] = source_rows
    spans[:, TARGET_ROWS] = target_rows
    spans[:, TRAINED] = target_rows
    spans[:, START] = starts
    return spans


def shifted(labels: np.ndarray, offsets: np.ndarray, first: np.ndarray | int) -> np.ndarray:
    """What the decoder reads: in each sequence `first`, and then the labels but the last."""
    inputs = np.roll(labels, 1)
    inputs[offsets[:-1]] = first
    return inputs


def bounds(file: StoredFile, name: str, indices: np.ndarray | None, stride: int) -> np.ndarray:
    """[stride + 1, examples]: the offsets that bound these examples. With None, those of all, in one read."""
    if indices is None:
        offsets = file.read(name)
        return np.stack([offsets[first : len(offsets) - stride + first : stride] for first in range(stride + 1)])
    return file.gather(name, stride * indices, np.full(len(indices), stride + 1)).reshape(-1, stride + 1).T


class Pairs:
    def __init__(self, split: StoredSplit, window: int) -> None:
        self.file = split.file
        self.split = split.name
        self.start_id = split.start_id
        self.count = split.count
        self.typical = split.target_tokens / max(self.count, 1)

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        source_starts, target_starts, ends = bounds(self.file, f"{self.split}/offsets", indices, stride=2)
        return new_spans(source_starts, source_rows=target_starts - source_starts, target_rows=ends - target_starts)

    def examples(self, spans: np.ndarray) -> Batch:
        lengths = spans[:, [SOURCE_ROWS, TARGET_ROWS]]
        tokens = self.file.gather(f"{self.split}/tokens", spans[:, START], lengths.sum(axis=1)).astype(np.int32)
        in_source = np.repeat(np.arange(lengths.size) % 2 == 0, lengths.ravel())
        labels = tokens[~in_source]
        offsets = offsets_of(spans[:, TARGET_ROWS])
        inputs = shifted(labels, offsets, self.start_id)
        return Batch(tokens[in_source], offsets_of(spans[:, SOURCE_ROWS]), inputs, labels, offsets)


class Text:
    """The text is a ring, so that every sequence is whole and an end token comes before the first document."""

    def __init__(self, split: StoredSplit, window: int) -> None:
        self.file = split.file
        self.tokens = split.tokens
        self.length = min(window, self.tokens)
        self.typical = float(self.length)
        self.count = -(-self.tokens // self.length)

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        indices = np.arange(self.count) if indices is None else indices
        starts = (indices * self.length + shift % self.length) % self.tokens
        return new_spans(starts, source_rows=0, target_rows=self.length)

    def examples(self, spans: np.ndarray) -> Batch:
        starts = np.stack([spans[:, START], np.zeros(len(spans), np.int64)], axis=1)
        before_end = np.minimum(self.length + 1, self.tokens - spans[:, START])
        lengths = np.stack([before_end, self.length + 1 - before_end], axis=1)
        rows = self.file.gather("train/tokens", starts[lengths > 0], lengths[lengths > 0])
        rows = rows.reshape(len(spans), self.length + 1)
        return text_batch(rows[:, :-1].ravel(), rows[:, 1:].ravel(), self.length)


class ValidationText:
    """Sequences that predict each token once, in order, after a start token."""

    def __init__(self, split: StoredSplit, window: int) -> None:
        self.split = split
        self.window = window
        self.first = len(split.frames["text"][0])
        """The first token to predict. A stored start token is only read."""
        self.typical = float(window)
        self.count = len(range(self.first, split.tokens, window))

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        starts = self.first + self.window * (np.arange(self.count) if indices is None else indices)
        return new_spans(starts, source_rows=0, target_rows=np.minimum(self.window, self.split.tokens - starts))

    def examples(self, spans: np.ndarray) -> Batch:
        """The spans must follow each other."""
        start = int(spans[0, START]) if len(spans) else 0
        stop = start + int(spans[:, TARGET_ROWS].sum())
        tokens = self.split.file.read("valid/tokens", np.s_[max(start - 1, 0) : stop,])
        if start == 0:
            tokens = np.concatenate([[self.split.start_id], tokens])
        return text_batch(tokens[:-1], tokens[1:], self.window)


class Conversations:
    """A conversation is one example, and only the tokens that the corpus marks as trained carry loss."""

    def __init__(self, split: StoredSplit, window: int) -> None:
        self.file = split.file
        self.split = split.name
        self.count = split.count
        self.typical = split.target_tokens / max(self.count, 1)

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        starts, ends = bounds(self.file, f"{self.split}/offsets", indices, stride=1)
        before, after = bounds(self.file, f"{self.split}/trained_offsets", indices, stride=1)
        spans = new_spans(starts, source_rows=0, target_rows=ends - starts - 1)
        spans[:, TRAINED] = after - before
        return spans

    def examples(self, spans: np.ndarray) -> Batch:
        rows = spans[:, TARGET_ROWS]
        tokens = self.file.gather(f"{self.split}/tokens", spans[:, START], rows + 1).astype(np.int32)
        trained = self.file.gather(f"{self.split}/trained", spans[:, START] + 1, rows)
        reading = ranges(offsets_of(rows + 1)[:-1], rows)
        labels = tokens[reading + 1]
        labels[trained == 0] = NO_LABEL
        return _decoder_only(tokens[reading], labels, offsets_of(rows))


class UnreadBatch:
    """A batch of which only the lengths are known. `cut` reads the tokens, so a rank reads only its own part."""

    def __init__(self, spans: np.ndarray, read: Callable[[np.ndarray], Batch]) -> None:
        self.spans = spans
        self.read = read
        self.source_offsets = offsets_of(spans[:, SOURCE_ROWS])
        self.target_offsets = offsets_of(spans[:, TARGET_ROWS])
        self.rows_before = self.source_offsets + self.target_offsets
        self.tokens = int(spans[:, TRAINED].sum())

    def __len__(self) -> int:
        return len(self.spans)

    def cut(self, start: int, stop: int) -> Batch:
        return self.read(self.spans[start:stop])


def _decoder_only(inputs: np.ndarray, labels: np.ndarray, offsets: np.ndarray) -> Batch:
    nothing = np.empty(0, np.int32)
    return Batch(nothing, np.zeros_like(offsets), inputs.astype(np.int32), labels.astype(np.int32), offsets)


def isolated(batch: Batch, boundary_id: int) -> Batch:
    """Makes a sequence of each document's part of a sequence. A document reads `boundary_id` first."""
    offsets = np.union1d(batch.target_offsets, np.flatnonzero(batch.inputs == boundary_id))
    return dataclasses.replace(batch, source_offsets=np.zeros_like(offsets), target_offsets=offsets)


def text_batch(inputs: np.ndarray, labels: np.ndarray, context: int) -> Batch:
    return _decoder_only(inputs, labels, np.append(np.arange(0, len(labels), context), len(labels)))


def interleaved(parts: Sequence[Batch], order: np.ndarray) -> Batch:
    """The examples of all parts, joined and then taken in this order."""
    group = parts[0].group
    order = ranges(group * order, np.full(len(order), group))
    source_lengths = np.concatenate([np.diff(part.source_offsets) for part in parts])
    target_lengths = np.concatenate([np.diff(part.target_offsets) for part in parts])
    source_rows = ranges(offsets_of(source_lengths)[order], source_lengths[order])
    target_rows = ranges(offsets_of(target_lengths)[order], target_lengths[order])
    return Batch(
        source=np.concatenate([part.source for part in parts])[source_rows],
        source_offsets=offsets_of(source_lengths[order]),
        inputs=np.concatenate([part.inputs for part in parts])[target_rows],
        labels=np.concatenate([part.labels for part in parts])[target_rows],
        target_offsets=offsets_of(target_lengths[order]),
        group=group,
    )


class SubwordDropout:
    """Splits a batch's tokens at random. What becomes of an example depends on the seed and its number in the run."""

    def __init__(self, vocabulary: Vocabulary, rate: float, seed: int, longest: int) -> None:
        self.sampler = SubwordSampler(vocabulary, rate)
        self.key = stable_hash(seed, "subwords")
        self.longest = longest

    def resampled(self, batch: Batch, first_example: int) -> Batch:
        numbers = first_example + np.arange(len(batch))
        source_seeds = splitmix64(self.key, 2 * numbers)
        target_seeds = splitmix64(self.key, 2 * numbers + 1)
        firsts = batch.inputs[batch.target_offsets[:-1]]
        if len(batch.source):
            source, source_offsets = self.sampler.sample(batch.source, batch.source_offsets, source_seeds, self.longest)
            labels, offsets = self.sampler.sample(batch.labels, batch.target_offsets, target_seeds, self.longest)
            return Batch(source, source_offsets, shifted(labels, offsets, firsts), labels, offsets)
        # A sequence of running text keeps its length, and so loses its end.
        offsets = batch.target_offsets
        labels, longer = self.sampler.sample(batch.labels, offsets, target_seeds, longest=np.iinfo(np.int64).max)
        labels = labels[ranges(longer[:-1], np.diff(offsets))]
        return _decoder_only(shifted(labels, offsets, firsts), labels, offsets)
