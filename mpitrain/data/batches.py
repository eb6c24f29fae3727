"""Batches as a pure function of the corpora, the seed, a position and a token budget.

A batch ends where its examples' lengths add up to the budget. Each replica looks up the lengths of one block of the
coming examples, and the blocks' totals are all-gathered. From those it finds the batch's end and its own examples, so
what it reads does not grow with the number of replicas.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpitrain.batch import Batch, BatchSize, Lengths, micro_batch_bounds, micro_batch_edges, piece_count
from mpitrain.comm import Communicator
from mpitrain.config import Config
from mpitrain.data.corpus import Corpus
from mpitrain.data.examples import (
    CORPUS,
    SIZES,
    SOURCE_ROWS,
    TARGET_ROWS,
    TRAINED,
    SubwordDropout,
    UnreadBatch,
    interleaved,
    isolated,
    text_batch,
)
from mpitrain.data.shuffle import shuffled
from mpitrain.errors import InputError
from mpitrain.system.hashing import GOLDEN, stable_keys

Position = list[list[int]]
"""The epoch and the cursor within it, for each corpus."""
SAMPLE_TOKENS = 1 << 15


def _running(first: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The totals before each row and after the last, starting from `first`."""
    return np.cumsum(np.vstack([first, rows]), axis=0)


def _all_gather(replicas: Communicator | None, own: np.ndarray) -> np.ndarray:
    """[replicas, len(own)]"""
    if replicas is None or replicas.size == 1:
        return own[None]
    everyone = np.empty((replicas.size, len(own)), np.int64)
    replicas.all_gather(everyone, own.astype(np.int64))
    return everyone


class Place(NamedTuple):
    """Where a run is in one corpus."""

    order: int
    """With the seed and the epoch, it decides the order of the examples."""
    window: int = 0
    position: Sequence[int] = (0, 0)
    began: Sequence[int] = (0, 0)
    """The position from which the run's epochs count."""


class BatchShard(NamedTuple):
    """One replica's part of a batch."""

    micro_batches: list[Batch]
    rows: BatchSize
    """The size of the whole batch. The loss is divided by its labelled rows."""
    position: Position
    """Where the next batch starts."""
    metrics: Mapping[str, Any] = {}
    """What the source adds to the step's record."""


class BatchSource(Protocol):
    """All that training and planning ask of the data. A batch must not depend on the replicas or micro-batches."""

    first: Position
    needs_weights: bool
    """Whether a batch depends on the last update, and so cannot be read ahead."""

    def take_shard(
        self,
        position: Position,
        token_budget: int,
        micro_batches: int,
        replicas: Communicator | None,
        most_rows: float,
        piece_tokens: int,
    ) -> BatchShard:
        """Collective over `replicas`. A batch of more than `most_rows` comes in more micro-batches, in proportion.

        With `piece_tokens`, the micro-batches are the batch's pieces instead.
        """

    def lengths(self) -> Lengths: ...

    def epochs(self, position: Position) -> float: ...


class Batches:
    """Each corpus supplies a share of the examples in proportion to its weight, and has its own epochs."""

    needs_weights = False

    def __init__(
        self,
        corpora: Sequence[Corpus],
        weights: Sequence[float],
        seed: int,
        context: int,
        isolate_documents: bool = False,
        subwords: SubwordDropout | None = None,
        places: Sequence[Place] = (),
    ) -> None:
        if len(weights) != len(corpora) or not 0 < sum(weights) < math.inf:
            raise InputError(f"give a weight for each of {len(corpora)} corpora, one positive, not {list(weights)}")
        first = corpora[0]
        for other in corpora[1:]:
            if (other.traits.translates) != (first.traits.translates):
                raise InputError(f"cannot mix {first.path} ({first.kind}) with {other.path} ({other.kind})")
            if other.vocabulary.size != first.vocabulary.size or not other.vocabulary.fits(first.vocabulary):
                raise InputError(
                    f"{first.path} and {other.path} have different vocabularies: "
                    f"prepare the second with --vocab {first.path}"
                )
        chat = next((corpus for corpus in corpora if corpus.traits.has_masks), None)
        has_text = any(corpus.traits.is_stream for corpus in corpora)
        if subwords and chat:
            raise InputError(f"data.subword_dropout needs pairs or text, and {chat.path} holds conversations")
        if subwords and first.traits.group > 1:
            raise InputError(f"data.subword_dropout needs pairs or text, and {first.path} holds {first.kind}")
        if isolate_documents and has_text and chat:
            raise InputError(f"data.isolate_documents would cut the conversations of {chat.path} at their end tokens")
        self.places = places or [Place(order=number) for number in range(len(corpora))]
        self.seed = seed
        self.subwords = subwords
        self.isolates = isolate_documents and has_text  # other examples are never joined
        boundaries = {corpus.boundary_id for corpus in corpora if self.isolates}
        self.boundary_id = boundaries.pop() if len(boundaries) == 1 else first.vocabulary.end_id
        self.shares = np.array(weights, float) / sum(weights)
        self.sources = [corpus.training_examples(context) for corpus in corpora]
        self.typical = float(self.shares @ [source.typical for source in self.sources])
        """The tokens that carry loss in an average example."""
        self.group = first.traits.group
        self.longest = self.group * max(corpus.longest for corpus in corpora)
        self.first: Position = [[0, 0] for _ in corpora]

    def drawn(self, position: Position) -> np.ndarray:
        """The examples taken so far from each corpus."""
        counts = [source.count for source in self.sources]
        return np.array([epoch * count + cursor for count, (epoch, cursor) in zip(counts, position, strict=True)])

    def epochs(self, position: Position) -> float:
        """The examples that this run has taken, over the examples that its corpora hold."""
        taken = self.drawn(position) - self.drawn([list(place.began) for place in self.places])
        counts = np.array([source.count for source in self.sources])
        return int(taken[self.shares > 0].sum()) / int(counts[self.shares > 0].sum())

    def take(self, position: Position, token_budget: int) -> tuple[Batch, Position]:
        """Whole examples of at most `token_budget` tokens that carry loss, at least one; and the next position."""
        shard = self.take_shard(position, token_budget)
        return shard.micro_batches[0], shard.position

    def sample(self, token_budget: int) -> Batch:
        """`unread_sample`, with its tokens."""
        unread = self.unread_sample(token_budget)
        return unread.cut(0, len(unread))

    def unread_sample(self, token_budget: int) -> UnreadBatch:
        """The first batch as it is stored, or enough of it to tell what examples are like."""
        return UnreadBatch(self.spans_at(self.first, min(token_budget, SAMPLE_TOKENS)), self.read)

    def spans_at(self, position: Position, token_budget: int) -> np.ndarray:
        return _BatchIndex(self, position, token_budget, replicas=None).own_examples(micro_batches=1).spans

    def lengths(self) -> Lengths:
        """From the run's first examples, whose tokens are read only where those change the rows."""
        stored = self.unread_sample(SAMPLE_TOKENS)
        given = self.take(self.first, SAMPLE_TOKENS)[0] if self.subwords or self.isolates else stored
        source_rows = int(given.source_offsets[-1])
        sequences = np.diff(given.target_offsets).astype(float)
        target = float(sequences.sum()) / len(stored)
        growth = given.tokens / stored.tokens
        return Lengths(
            source=source_rows / len(stored),
            target=target,
            loss_share=given.tokens / float(sequences.sum()),
            growth=growth,
            spread=float(np.average(sequences, weights=sequences)) / target,
            longest=math.ceil(self.longest * growth * (2 if source_rows else 1)),
            group=self.group,
        )

    def advance(self, position: Position, token_budget: int) -> tuple[Position, int]:
        """The position after a batch, and its tokens that carry loss. None of them is read."""
        index = _BatchIndex(self, position, token_budget, replicas=None)
        return index.next_position, int(index.sizes[TRAINED])

    def count(self, position: Position, token_budget: int, replicas: Communicator | None) -> tuple[int, Position]:
        """Collective over `replicas`. A batch's examples, and the position after it."""
        index = _BatchIndex(self, position, token_budget, replicas)
        return index.examples, index.next_position

    def spans_among(self, position: Position, places: range) -> tuple[int, np.ndarray]:
        """Of the examples at these places in the next batch: the first one's number in the run, and their spans."""
        drawn = self.drawn(position)
        drawn += np.bincount(self.corpora_of(int(drawn.sum()), places.start), minlength=len(drawn))
        return int(drawn.sum()), self.spans_after(drawn, len(places))

    def take_shard(
        self,
        position: Position,
        token_budget: int,
        micro_batches: int = 1,
        replicas: Communicator | None = None,
        most_rows: float = math.inf,
        piece_tokens: int = 0,
    ) -> BatchShard:
        """Collective over `replicas`. This one's part of the batch that `take` gives."""
        index = _BatchIndex(self, position, token_budget, replicas)
        needed = min(micro_batches * index.rows / most_rows, index.examples / index.replica_count)
        pieces = piece_count(index.sizes[TARGET_ROWS], index.examples, piece_tokens)
        spans, first_example, before, edges = index.own_examples(max(micro_batches, math.ceil(needed)), pieces)
        own = self.read(spans)
        sizes = index.sizes
        if self.subwords:
            own = self.subwords.resampled(own, first_example)
            own_sizes = np.array([len(own.source), len(own.labels), own.tokens])
            running = _running(np.zeros_like(own_sizes), _all_gather(replicas, own_sizes))
            before = running[index.replica]
            sizes = running[-1]
        own = dataclasses.replace(
            own, first_source_index=int(before[SOURCE_ROWS]), first_target_index=int(before[TARGET_ROWS])
        )
        parts = [own.cut(start, stop) for start, stop in itertools.pairwise(edges)]
        if self.isolates:
            parts = [isolated(part, self.boundary_id) for part in parts]
        return BatchShard(parts, BatchSize(*sizes.tolist()), index.next_position)

    def read(self, spans: np.ndarray) -> Batch:
        if len(self.sources) == 1:
            return self.sources[0].examples(spans)
        corpora = spans[:, CORPUS]
        parts = [source.examples(spans[corpora == number]) for number, source in enumerate(self.sources)]
        return interleaved(parts, np.argsort(np.argsort(corpora, kind="stable")))

    def corpora_of(self, first: int, count: int) -> np.ndarray:
        """The corpus that supplies each of these examples of the run."""
        # Steps of the golden ratio round a circle meet each corpus's arc evenly, even within one batch.
        turns = np.arange(first, first + count, dtype=np.uint64) * GOLDEN + stable_keys(self.seed)[0]
        return np.searchsorted(np.cumsum(self.shares)[:-1], turns / 2.0**64)

    def spans_after(self, drawn: np.ndarray, count: int) -> np.ndarray:
        """The spans of the next examples, once so many have been taken from each corpus."""
        corpora = self.corpora_of(int(drawn.sum()), count)
        spans = np.empty((count, CORPUS + 1), np.int64)
        for number, source in enumerate(self.sources):
            slots = np.flatnonzero(corpora == number)
            done = int(drawn[number])
            while len(slots):
                epoch, cursor = divmod(done, source.count)
                places = np.arange(cursor, min(cursor + len(slots), source.count))
                keys = stable_keys(self.seed, self.places[number].order, epoch)
                spans[slots[: len(places)]] = source.spans(shuffled(places, source.count, keys), int(keys[-1]))
                slots = slots[len(places) :]
                done += len(places)
        spans[:, CORPUS] = corpora
        return spans


class _OwnExamples(NamedTuple):
    spans: np.ndarray
    first_example: int
    """The number of the first, counted from the start of the run."""
    sizes_before: np.ndarray
    """The batch's source rows, target rows and trained tokens before the first."""
    edges: np.ndarray
    """Where each micro-batch starts among them, and where the last one ends."""


class _BatchIndex:
    """One batch as blocks of examples. All replicas know every block's totals, and look into few blocks."""

    def __init__(self, batches: Batches, position: Position, token_budget: int, replicas: Communicator | None) -> None:
        self.batches = batches
        self.replicas = replicas
        self.replica, self.replica_count = (0, 1) if replicas is None else (replicas.rank, replicas.size)
        self.drawn_before = batches.drawn(position)[None]
        """[blocks + 1, corpora]: the examples taken from each corpus before each block."""
        self.sizes_before = np.zeros((1, SIZES.stop), np.int64)
        """[blocks + 1, 3]: the batch's source rows, target rows and trained tokens before each block."""
        self.known: dict[int, np.ndarray] = {}

        # A lone corpus's batch ends with its epoch.
        left = batches.sources[0].count - position[0][1] if len(position) == 1 else token_budget + 1
        while left and (room := token_budget - self.sizes_before[-1, TRAINED]) >= 0:
            count = min(left, int(1.05 * room / batches.typical) + 8)
            self._add_blocks(count)
            left -= count

        # The batch ends in the last block that starts within the budget.
        self.last = int(np.searchsorted(self.sizes_before[:-1, TRAINED], token_budget, side="right")) - 1
        before = self.sizes_before[self.last]
        spans = self._block(self.last)
        fitting = int(np.searchsorted(before[TRAINED] + np.cumsum(spans[:, TRAINED]), token_budget, side="right"))
        spans = self.known[self.last] = spans[: fitting if before.any() else max(fitting, 1)]
        self.sizes = before + spans[:, SIZES].sum(axis=0)
        drawn = self.drawn_before[self.last] + np.bincount(spans[:, CORPUS], minlength=len(position))
        self.rows = int(self.sizes[SOURCE_ROWS] + self.sizes[TARGET_ROWS])
        self.examples = int(drawn.sum() - self.drawn_before[0].sum())
        self.next_position = [
            list(divmod(done, source.count)) for done, source in zip(drawn.tolist(), batches.sources, strict=True)
        ]

    def own_examples(self, micro_batches: int, pieces: int = 0) -> _OwnExamples:
        share = self.rows, self.replica, self.replica_count, micro_batches, pieces
        bounds = micro_batch_bounds(*share)
        rows_before = self.sizes_before[: self.last + 1, SOURCE_ROWS] + self.sizes_before[: self.last + 1, TARGET_ROWS]
        first = int(np.searchsorted(rows_before, bounds[0], side="right")) - 1
        stop = max(int(np.searchsorted(rows_before, bounds[-1])), first + 1)
        spans = np.concatenate([self._block(block) for block in range(first, stop)])
        sizes = _running(self.sizes_before[first], spans[:, SIZES])
        rows = sizes[:, SOURCE_ROWS] + sizes[:, TARGET_ROWS]
        edges = micro_batch_edges(rows, *share)
        return _OwnExamples(
            spans=spans[edges[0] : edges[-1]],
            first_example=int(self.drawn_before[first].sum() + edges[0]),
            sizes_before=sizes[edges[0]],
            edges=edges - edges[0],
        )

    def _add_blocks(self, examples: int) -> None:
        """Deals the next examples out as one block for each replica."""
        own_block = len(self.sizes_before) - 1 + self.replica
        edges = examples * np.arange(self.replica_count + 1) // self.replica_count
        counts = np.diff(edges)[:, None]
        if (corpora := self.drawn_before.shape[1]) > 1:
            first = int(self.drawn_before[-1].sum() + edges[self.replica])
            own = np.bincount(self.batches.corpora_of(first, int(counts[self.replica, 0])), minlength=corpora)
            counts = _all_gather(self.replicas, own)
        self.drawn_before = np.vstack([self.drawn_before[:-1], _running(self.drawn_before[-1], counts)])
        sizes = _all_gather(self.replicas, self._block(own_block)[:, SIZES].sum(axis=0))
        self.sizes_before = np.vstack([self.sizes_before[:-1], _running(self.sizes_before[-1], sizes)])

    def _block(self, block: int) -> np.ndarray:
        if block not in self.known:
            drawn, after = self.drawn_before[block : block + 2]
            self.known[block] = self.batches.spans_after(drawn, int(after.sum() - drawn.sum()))
        return self.known[block]


def training_batches(corpora: Sequence[Corpus], config: Config, places: Sequence[Place] = ()) -> Batches:
    """The batches that a run's settings ask for."""
    data = config.data
    sizes = [corpus.size for corpus in corpora]
    if len({corpus.kind for corpus in corpora}) > 1:  # A text's size is in tokens, which only texts can compare.
        sizes = [corpus.training_examples(data.window).count for corpus in corpora]
    weights = [weight ** (1 / data.temperature) for weight in data.weights or sizes]
    subwords = None
    if data.subword_dropout:
        longest = config.model.context if config.model.positions == "learned" else sys.maxsize
        subwords = SubwordDropout(corpora[0].vocabulary, data.subword_dropout, config.train.seed, longest)
    window = config.train.group_tokens if config.train.samples else data.window
    return Batches(corpora, weights, config.train.seed, window, data.isolate_documents, subwords, places)


def validation(
    corpus: Corpus, context: int, token_budget: int, isolate_documents: bool = False
) -> Iterator[UnreadBatch]:
    """Predicts each validation token once, in order."""
    source = corpus.validation_examples(context)

    def read(spans: np.ndarray) -> Batch:
        batch = source.examples(spans)
        return isolated(batch, corpus.boundary_id) if isolate_documents and corpus.traits.is_stream else batch

    return in_order(source.spans(), read, token_budget)


def in_order(spans: np.ndarray, read: Callable[[np.ndarray], Batch], token_budget: int) -> Iterator[UnreadBatch]:
    while len(spans):
        count = max(1, int(np.searchsorted(np.cumsum(spans[:token_budget, TRAINED]), token_budget, side="right")))
        yield UnreadBatch(spans[:count], read)
        spans = spans[count:]


def windows(tokens: Sequence[int] | np.ndarray, context: int, token_budget: int) -> Iterator[Batch]:
    """Predicts each token but the first once, in order: put the start token first."""
    tokens, step = np.asarray(tokens), max(1, token_budget // context) * context
    for start in range(0, len(tokens) - 1, step):
        stretch = tokens[start : start + step + 1]
        yield text_batch(stretch[:-1], stretch[1:], context)
