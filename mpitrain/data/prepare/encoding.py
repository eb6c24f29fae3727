"""Tokenises one block of records, and drops the examples whose lengths are unfit."""

import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from mpitrain.data.characters import Characters
from mpitrain.data.chat import ChatExample, ChatTemplate
from mpitrain.data.corpus import VALID_TEXT
from mpitrain.data.direction import Direction, Framing
from mpitrain.data.formats import ids
from mpitrain.data.formats.conversations import Conversation, answers_of, text_of
from mpitrain.data.prepare import line_index
from mpitrain.data.prepare.blocks import Records
from mpitrain.data.prepare.line_index import CUT_REACH
from mpitrain.data.prepare.options import Options
from mpitrain.data.prepare.pool import WorkerPool
from mpitrain.data.prepare.quality import QualityChecks
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.placement import default_threads

VALID_MAX_LENGTH = 1024
"""Validation pairs are spared the cleaning, so that scores compare; only absurd lengths go."""
LONG_TEXT = 1 << 19
CUTS = [re.compile(cut.decode()) for cut in line_index.CUTS[:2]]
Frames = list[tuple[tuple[int, ...], tuple[int, ...]]]
"""The ids before and after each side's text."""


@dataclass
class Encoded:
    """A block's part of each dataset."""

    lengths: np.ndarray
    """Int64 [records, sides]: the tokens of the text alone."""
    longest: int
    target_tokens: int
    values: dict[str, np.ndarray] = field(default_factory=dict)
    counts: dict[str, tuple[np.ndarray, int]] = field(default_factory=dict)
    """For a dataset of offsets: the running count at the end of each sequence that ends here, and the total."""

    def arrays(self) -> dict[str, np.ndarray]:
        return self.values | {name: ends for name, (ends, _) in self.counts.items()}


def running(counts: np.ndarray) -> tuple[np.ndarray, int]:
    return np.cumsum(counts, dtype=np.int64), int(counts.sum())


class Encoder(ABC):
    reasons: tuple[str, ...] = ("empty", "too_long", "ratio", "duplicate", "in_validation")
    frames: Frames

    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        """Collective. `context` is that of the model that the corpus is for, if it is known."""
        self.vocabulary = vocabulary
        self.options = options
        self.context = context
        self.threads = default_threads(pool.comm)
        self.token_type = np.uint16 if vocabulary.size <= 1 << 16 else np.uint32
        self.start_id = vocabulary.start_id
        self.checks = QualityChecks(vocabulary, options.symbols or ())

    def datasets(self, split: str) -> dict[str, type]:
        """Those that hold int64 are offsets."""
        return {f"{split}/tokens": self.token_type, f"{split}/offsets": np.int64}

    @abstractmethod
    def encode(self, records: Records, split: str) -> Encoded: ...


class TextEncoder(Encoder):
    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        super().__init__(pool, vocabulary, options, context)
        # A document begins as a prompt will.
        self.start = () if vocabulary.start_id == vocabulary.end_id else (vocabulary.start_id,)
        self.frames = [(self.start, (vocabulary.end_id,))]

    def encode(self, records: Records, split: str) -> Encoded:
        block = records.block
        tokens, lengths = self._given_ids(records) if block.holds_ids else self._tokenised(records)
        if block.whole:
            records.drop("empty", lengths == 0)
            lengths = lengths[lengths > 0]
        frame = (self.start if block.opens else (), (self.vocabulary.end_id,) if block.closes else ())
        tokens, rows = _framed(tokens.astype(self.token_type, copy=False), lengths[:, None], [frame])
        ends, total = running(rows)
        return Encoded(
            lengths=lengths[:, None],
            longest=0,
            target_tokens=total,
            values={f"{split}/tokens": tokens},
            counts={f"{split}/offsets": (ends if block.closes else ends[:0], total)},
        )

    def _given_ids(self, records: Records) -> tuple[np.ndarray, np.ndarray]:
        separators = ids.as_text(np.array([self.vocabulary.start_id, self.vocabulary.end_id]))
        texts = [text.strip(separators) for text in records.texts] if records.block.whole else records.texts
        tokens = ids.as_ids("".join(texts))
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        if tokens.max(initial=0) >= self.vocabulary.size:
            at = int(np.argmax(tokens >= self.vocabulary.size))
            place = records.place(int(np.searchsorted(np.cumsum(lengths), at, side="right")))
            raise InputError(f"{place}: the id {tokens[at]} is outside the vocabulary of {self.vocabulary.size:,}")
        return tokens, lengths

    def _tokenised(self, records: Records) -> tuple[np.ndarray, np.ndarray]:
        """Tokenising takes many times a text's memory, so a long one is taken a stretch at a time."""
        if records.block.opens and max(map(len, records.texts), default=0) <= LONG_TEXT:
            self.checks.check(records, records.texts)
            return self.vocabulary.encode_packed(records.texts, self.threads)
        parts = []
        lengths = np.zeros(len(records.texts), np.int64)
        for index, text in enumerate(records.texts):
            for start, stretch in enumerate(_stretches(text)):
                self.checks.check(records.stretch(index, stretch), [stretch])
                begins = records.block.opens and not start
                part = self.vocabulary.encode_packed([stretch])[0] if begins else self._continuation(stretch)
                parts.append(part.astype(self.token_type))
                lengths[index] += len(part)
        return np.concatenate([np.empty(0, self.token_type), *parts]), lengths

    def _continuation(self, text: str) -> np.ndarray:
        """Many tokenizers treat the start of a text specially, so the rest of one is encoded after a word."""
        if self.vocabulary.kind != "characters":
            word, both = self.vocabulary.encode(["a", "a" + text])
            if both[: len(word)] == word:
                return np.array(both[len(word) :], np.int32)
        return self.vocabulary.encode_packed([text])[0]


class PairEncoder(Encoder):
    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        super().__init__(pool, vocabulary, options, context)
        self.direction = Direction.of(asdict(options)).checked(vocabulary)
        self.framing = framing = Framing(vocabulary, self.direction)
        self.start_id = framing.start_id
        self.frames = [(framing.source_start, framing.source_end), (framing.target_start, (framing.end_id,))]

    def datasets(self, split: str) -> dict[str, type]:
        as_text = {f"{VALID_TEXT}/bytes": np.uint8, f"{VALID_TEXT}/offsets": np.int64} if split == "valid" else {}
        return super().datasets(split) | as_text

    def encode(self, records: Records, split: str) -> Encoded:
        texts = list(map(str.strip, records.texts))
        with_prefixes = prefixed(texts, self.direction.prefix, self.direction.target_prefix)
        tokens, lengths = self.vocabulary.encode_packed(with_prefixes, self.threads, pairs=True)
        lengths = lengths.reshape(-1, 2)
        kept = self._drop_unfit(records, lengths, split)
        if not kept.all():
            texts = list(map(str.strip, records.texts))
            tokens = tokens[kept.repeat(lengths.sum(axis=1))]
            lengths = lengths[kept]
        self.checks.check(records, texts)
        if self.framing.language_ids:
            tokens, rows = self._framed_by_language(tokens, lengths, records)
        else:
            tokens, rows = _framed(tokens.astype(self.token_type), lengths, self.frames)
        encoded = Encoded(
            lengths=lengths,
            longest=int(rows.max(initial=0)),
            target_tokens=int(rows[:, 1].sum()),
            values={f"{split}/tokens": tokens},
            counts={f"{split}/offsets": running(rows)},
        )
        if split == "valid":
            self.add_texts(encoded, records.texts)
        return encoded

    def add_texts(self, encoded: Encoded, texts: list[str]) -> None:
        """The sources and references for BLEU, in turn."""
        lines = [text.encode() for text in prefixed(texts, self.direction.prefix, None)]
        encoded.values[f"{VALID_TEXT}/bytes"] = np.frombuffer(b"".join(lines), np.uint8)
        encoded.counts[f"{VALID_TEXT}/offsets"] = running(np.fromiter(map(len, lines), np.int64))

    def check_languages(self, pair: Sequence[Sequence[int]], places: Sequence[str]) -> None:
        for side, flag in self.framing.lacking:
            if self.framing.language_ids.isdisjoint(pair[side][:1]):
                raise InputError(f"{places[side]}: this model needs to be told the language: give {flag}")

    def limits(self, split: str) -> np.ndarray:
        """The most tokens of text on each side."""
        asked = self.options.max_length
        assert asked is not None
        limits = np.full(len(self.frames), asked if split == "train" else max(asked, VALID_MAX_LENGTH))
        if self.context and asked <= self.context:  # The special tokens need room too.
            limits = np.minimum(limits, [self.context - len(before) - len(after) for before, after in self.frames])
        return limits

    def _drop_unfit(self, records: Records, lengths: np.ndarray, split: str) -> np.ndarray:
        """Gives which pairs are kept."""
        shorter = lengths.min(axis=1)
        kept = shorter > 0
        records.drop("empty", ~kept)
        too_long = (lengths > self.limits(split)).max(axis=1)
        records.drop_long(too_long[kept])
        kept &= ~too_long
        if self.options.max_ratio and split == "train":
            uneven = lengths.max(axis=1) > self.options.max_ratio * shorter
            records.drop("ratio", uneven[kept])
            kept &= ~uneven
        return kept

    def _framed_by_language(
        self, tokens: np.ndarray, lengths: np.ndarray, records: Records
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `_framed`, one side at a time, since each text may begin with a language code of its own."""
        sequences = [part.tolist() for part in np.split(tokens, np.cumsum(lengths))[:-1]]
        for index in range(0, len(sequences), 2) if self.framing.lacking else ():
            self.check_languages(sequences[index : index + 2], [records.place(index), records.place(index + 1)])
        sequences[::2] = map(self.framing.source, sequences[::2])
        sequences[1::2] = map(self.framing.labels, sequences[1::2])
        rows = np.array([len(one) for one in sequences], np.int64).reshape(-1, 2)
        return np.array([token for one in sequences for token in one], self.token_type), rows


def _stretches(text: str) -> Iterator[str]:
    """Each ends, if it can, where a tokenizer would make a cut anyway."""
    start = 0
    while len(text) - start > LONG_TEXT:
        least = start + LONG_TEXT // 2
        found = next(filter(None, (cut.search(text, least, least + CUT_REACH) for cut in CUTS)), None)
        stop = found.start() if found else least
        yield text[start:stop]
        start = stop
    yield text[start:]


def _framed(tokens: np.ndarray, lengths: np.ndarray, frames: Frames) -> tuple[np.ndarray, np.ndarray]:
    """The tokens with the special ones around each side, and the lengths with those, as [records, sides]."""
    ends = np.cumsum(lengths).reshape(lengths.shape)
    places: list[np.ndarray] = []
    for side, (before, after) in enumerate(frames):
        places += [ends[:, side] - lengths[:, side]] * len(before) + [ends[:, side]] * len(after)
    special = [token for before, after in frames for token in (*before, *after)]
    if special:
        tokens = np.insert(tokens, np.column_stack(places).ravel(), np.tile(special, len(ends)))
    return tokens, lengths + np.array([len(before) + len(after) for before, after in frames])


def prefixed(texts: list[str], source_prefix: str | None, target_prefix: str | None) -> list[str]:
    texts = texts.copy()
    for side, prefix in enumerate([source_prefix, target_prefix]):
        if prefix:
            texts[side::2] = [prefix + text.strip() for text in texts[side::2]]
    return texts


class ChatEncoder(Encoder):
    reasons: tuple[str, ...] = ("empty", "too_long", "no_answer", "duplicate", "in_validation")

    def __init__(self, pool: WorkerPool, vocabulary: Vocabulary, options: Options, context: int | None) -> None:
        super().__init__(pool, vocabulary, options, context)
        self.frames = [((), ())]
        self.template = ChatTemplate(vocabulary, now=pool.began)
        if self.template.end_of_turn_id is None:
            pool.console.say("warning: this chat template ends an answer with no special token, so none is trained")

    def datasets(self, split: str) -> dict[str, type]:
        return super().datasets(split) | {f"{split}/trained": np.uint8, f"{split}/trained_offsets": np.int64}

    def encode(self, records: Records, split: str) -> Encoded:
        conversations = list(map(json.loads, records.texts))
        is_answered = [bool(answers_of(conversation)) for conversation in conversations]
        records.drop("no_answer", ~np.array(is_answered, bool))
        conversations = list(itertools.compress(conversations, is_answered))
        found = [self._examples(records, index, conversation) for index, conversation in enumerate(conversations)]
        self._check_text(records, conversations)
        records.drop_long(np.array([examples is None for examples in found], bool))
        records.numbers = records.numbers.repeat([len(examples) for examples in found if examples])
        return self.packed([example for examples in found for example in examples or ()], split)

    def packed(self, examples: Sequence[ChatExample], split: str) -> Encoded:
        lengths = np.array([len(example.ids) for example in examples], np.int64)
        tokens = itertools.chain.from_iterable(example.ids for example in examples)
        trained_counts = np.array([np.count_nonzero(example.trained) for example in examples], np.int64)
        return Encoded(
            lengths=lengths.reshape(-1, len(self.frames)),
            longest=int(lengths.max(initial=1)) - 1,
            target_tokens=int(trained_counts.sum()),
            values={
                f"{split}/tokens": np.fromiter(tokens, self.token_type, lengths.sum()),
                f"{split}/trained": np.concatenate([np.empty(0, np.uint8), *(one.trained for one in examples)]),
            },
            counts={f"{split}/offsets": running(lengths), f"{split}/trained_offsets": running(trained_counts)},
        )

    def _examples(self, records: Records, index: int, conversation: Conversation) -> list[ChatExample] | None:
        assert self.options.max_length is not None
        try:
            return self.template.examples_of(conversation, self.options.max_length, records.noter(index))
        except InputError as error:
            raise InputError(f"{records.place(index)}: {error}") from None

    def _check_text(self, records: Records, conversations: list[Conversation]) -> None:
        """The vocabulary's changes to what the messages say. A special token among that stays text."""
        said = (" ".join(text_of(message).strip() for message in one["messages"]) for one in conversations)
        self.checks.note_losses(records, Characters([self.template.literal.spelling.sub("_", text) for text in said]))
