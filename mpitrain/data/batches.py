"""Batches as a pure function of the corpora, the seed, a position and a token budget."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mpitrain.batch import Batch, offsets_of, ranges
from mpitrain.data.corpus import Corpus
from mpitrain.data.shuffle import seeded, shuffled
from mpitrain.errors import InputError

Position = list[list[int]]
"""The epoch and the cursor within it, for each corpus."""
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class _Pairs:
    """A span is where an example starts in the tokens, where its target starts, and where it ends."""

    def __init__(self, corpus: Corpus, split: str) -> None:
        self.file, self.split, self.start_id = corpus.file, split, corpus.vocabulary.start_id
        self.count = corpus.count(split)
        self.typical = corpus.file.attributes["target_tokens"][split] / max(self.count, 1)

    def spans(self, indices: np.ndarray, shift: int = 0) -> np.ndarray:
        return self.file.gather(f"{self.split}/offsets", 2 * indices, np.full(len(indices), 3)).reshape(-1, 3)

    def examples(self, spans: np.ndarray) -> Batch:
        tokens = self.file.gather(f"{self.split}/tokens", spans[:, 0], spans[:, 2] - spans[:, 0])
        lengths = np.diff(spans)
        in_source = np.repeat(np.arange(lengths.size) % 2 == 0, lengths.ravel())
        source, labels = tokens[in_source].astype(np.int32), tokens[~in_source].astype(np.int32)
        inputs, offsets = np.concatenate([labels[-1:], labels[:-1]]), offsets_of(lengths[:, 1])
        inputs[offsets[:-1]] = self.start_id
        return Batch(source, offsets_of(lengths[:, 0]), inputs, labels, offsets)


class _Windows:
    """The text is a ring, so that every window is whole and an end mark comes before the first document."""

    def __init__(self, corpus: Corpus, context: int) -> None:
        self.file, self.tokens = corpus.file, corpus.token_count("train")
        self.typical = min(context, self.tokens)
        self.count = -(-self.tokens // self.typical)

    def spans(self, indices: np.ndarray, shift: int) -> np.ndarray:
        starts = (indices * self.typical + shift % self.typical) % self.tokens
        return starts[:, None] + np.array([0, 0, self.typical])

    def examples(self, spans: np.ndarray) -> Batch:
        starts = np.stack([spans[:, 0], np.zeros_like(spans[:, 0])], axis=1)
        before_end = np.minimum(self.typical + 1, self.tokens - spans[:, 0])
        lengths = np.stack([before_end, self.typical + 1 - before_end], axis=1)
        rows = self.file.gather("train/tokens", starts[lengths > 0], lengths[lengths > 0])
        rows = rows.reshape(len(spans), -1)
        return _text(rows[:, :-1].ravel(), rows[:, 1:].ravel(), self.typical)


def _text(inputs: np.ndarray, labels: np.ndarray, context: int) -> Batch:
    offsets = np.append(np.arange(0, len(labels), context), len(labels))
    nothing = np.empty(0, np.int32)
    return Batch(nothing, np.zeros_like(offsets), inputs.astype(np.int32), labels.astype(np.int32), offsets)


def _fitting(spans: np.ndarray, token_budget: int) -> int:
    """How many of these examples make a batch."""
    return max(1, int(np.searchsorted(np.cumsum(spans[:, 2] - spans[:, 1]), token_budget, side="right")))


def _interleaved(parts: Sequence[Batch], order: np.ndarray) -> Batch:
    """The examples of all parts, joined and then taken in this order."""

    def taken(values: str, offsets: str) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.concatenate([np.diff(getattr(part, offsets)) for part in parts])
        rows = ranges(offsets_of(lengths)[order], lengths[order])
        return np.concatenate([getattr(part, values) for part in parts])[rows], offsets_of(lengths[order])

    inputs = taken("inputs", "target_offsets")[0]
    return Batch(*taken("source", "source_offsets"), inputs, *taken("labels", "target_offsets"))


class Batches:
    """Each corpus supplies a share of the examples in proportion to its weight, and has its own epochs."""

    def __init__(self, corpora: Sequence[Corpus], weights: Sequence[float], seed: int, context: int) -> None:
        if len(weights) != len(corpora) or not all(0 < weight < math.inf for weight in weights):
            raise InputError(f"give one positive weight for each of {len(corpora)} corpora, not {list(weights)}")
        first = corpora[0]
        for other in corpora[1:]:
            if other.kind != first.kind:
                raise InputError(f"cannot mix {first.path} ({first.kind}) with {other.path} ({other.kind})")
            if other.vocabulary.digest != first.vocabulary.digest:
                raise InputError(
                    f"{first.path} and {other.path} have different vocabularies: "
                    f"prepare the second with --vocab {first.path}"
                )
        for corpus in corpora:
            corpus.file.read_ahead()
        self._seed = seed
        self._shares = np.array(weights, float) / sum(weights)
        self._sources = [
            _Pairs(corpus, "train") if corpus.kind == "pairs" else _Windows(corpus, context) for corpus in corpora
        ]
        self._typical = float(self._shares @ [source.typical for source in self._sources])
        self.first: Position = [[0, 0] for _ in corpora]

    def _drawn(self, position: Position) -> list[int]:
        return [epoch * own.count + cursor for own, (epoch, cursor) in zip(self._sources, position, strict=True)]

    def epochs(self, position: Position) -> float:
        """The examples taken so far, over the examples that all corpora hold."""
        return sum(self._drawn(position)) / sum(source.count for source in self._sources)

    def take(self, position: Position, token_budget: int) -> tuple[Batch, Position]:
        """Whole examples of at most `token_budget` target tokens, at least one; and the next position."""
        drawn, alone = self._drawn(position), len(self._sources) == 1
        most = self._sources[0].count - position[0][1] if alone else token_budget + 1
        owners, spans = np.empty(0, np.int64), np.empty((0, 3), np.int64)
        while len(spans) < most and (room := token_budget - (spans[:, 2] - spans[:, 1]).sum()) >= 0:
            wanted = min(most - len(spans), int(1.05 * room / self._typical) + 8)
            ahead = np.bincount(owners, minlength=len(drawn)) + drawn
            new_owners, new_spans = self._next(ahead.tolist(), wanted)
            owners, spans = np.append(owners, new_owners), np.concatenate([spans, new_spans])
        count = _fitting(spans, token_budget)
        owners, spans = owners[:count], spans[:count]
        parts = [own.examples(spans[owners == i]) for i, own in enumerate(self._sources) if i in owners]
        batch = parts[0] if alone else _interleaved(parts, np.argsort(np.argsort(owners, kind="stable")))
        drawn = (np.bincount(owners, minlength=len(drawn)) + drawn).tolist()
        return batch, [list(divmod(done, own.count)) for done, own in zip(drawn, self._sources, strict=True)]

    def _next(self, drawn: list[int], count: int) -> tuple[np.ndarray, np.ndarray]:
        """The corpus and the span of each of the next examples."""
        # Steps of the golden ratio round a circle meet each corpus's arc evenly, even within one batch.
        turns = np.arange(sum(drawn), sum(drawn) + count, dtype=np.uint64) * GOLDEN + seeded(self._seed)[0]
        owners = np.searchsorted(np.cumsum(self._shares)[:-1], turns / 2.0**64)
        spans = np.empty((count, 3), np.int64)
        for index, source in enumerate(self._sources):
            slots, done = np.flatnonzero(owners == index), drawn[index]
            while len(slots):
                epoch, cursor = divmod(done, source.count)
                places = np.arange(cursor, min(cursor + len(slots), source.count))
                keys = seeded(self._seed, index, epoch)
                spans[slots[: len(places)]] = source.spans(shuffled(places, source.count, keys), int(keys[-1]))
                slots, done = slots[len(places) :], done + len(places)
        return owners, spans


def validation(corpus: Corpus, context: int, token_budget: int) -> Iterator[Batch]:
    """Predicts each validation token once, in order."""
    if corpus.kind == "text":
        step, before = max(1, token_budget // context) * context, np.array([corpus.vocabulary.start_id])
        for start in range(0, corpus.token_count("valid"), step):
            tokens = corpus.file.read("valid/tokens", np.s_[start : start + step,])
            yield from windows(np.concatenate([before, tokens]), context, token_budget)
            before = tokens[-1:]
        return
    pairs = _Pairs(corpus, "valid")
    spans = pairs.spans(np.arange(pairs.count))
    while len(spans):
        count = _fitting(spans[:token_budget], token_budget)
        yield pairs.examples(spans[:count])
        spans = spans[count:]


def windows(tokens: Sequence[int] | np.ndarray, context: int, token_budget: int) -> Iterator[Batch]:
    """Predicts each token but the first once, in order: put the start mark first."""
    tokens, step = np.asarray(tokens), max(1, token_budget // context) * context
    for start in range(0, len(tokens) - 1, step):
        stretch = tokens[start : start + step + 1]
        yield _text(stretch[:-1], stretch[1:], context)
