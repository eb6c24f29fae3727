"""Tokenises one block of records, and drops the examples whose lengths are unfit."""

import json
from dataclasses import dataclass, field

import numpy as np

from mpitrain.data.characters import Characters
from mpitrain.data.chat import ChatTemplate
from mpitrain.data.corpus import VALID_TEXT
from mpitrain.data.prepare.blocks import Records
from mpitrain.data.prepare.options import Options
from mpitrain.data.prepare.quality import QualityChecks
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError

VALID_MAX_LENGTH = 1024
"""Validation pairs are spared the cleaning, so that scores compare; only absurd lengths go."""


@dataclass
class Encoded:
    """A block's part of each dataset."""

    lengths: np.ndarray
    """Int64 [records, sides]: the tokens of the text alone."""
    longest: int
    target_tokens: int
    unknown_tokens: int
    values: dict[str, np.ndarray] = field(default_factory=dict)
    counts: dict[str, tuple[np.ndarray, int]] = field(default_factory=dict)
    """For a dataset of offsets: the running count at the end of each sequence that ends here, and the total."""


def _running(counts: np.ndarray) -> tuple[np.ndarray, int]:
    return np.cumsum(counts, dtype=np.int64), int(counts.sum())


class Encoder:
    """For documents. Its subclasses serve the other kinds of corpus."""

    reasons: tuple[str, ...] = ("empty", "too_long", "ratio", "duplicate")

    def __init__(self, vocabulary: Vocabulary, options: Options, threads: int) -> None:
        self.vocabulary = vocabulary
        self.options = options
        self.threads = threads
        self.token_type = np.uint16 if vocabulary.size <= 1 << 16 else np.uint32
        self.checks = QualityChecks(vocabulary, options.symbols or ())

    def datasets(self, split: str) -> dict[str, type]:
        """Those that hold int64 are offsets."""
        return {f"{split}/tokens": self.token_type, f"{split}/offsets": np.int64}

    def encode(self, records: Records, split: str) -> Encoded:
        block = records.block
        if block.opens:
            tokens, lengths = self.vocabulary.encode_packed(records.texts, self.threads)
        else:
            tokens = self._continuation(records.texts[0])
            lengths = np.array([len(tokens)])
        if block.whole:
            records.drop("empty", lengths == 0)
            lengths = lengths[lengths > 0]
        ends = np.cumsum(lengths) if block.closes else np.empty(0, np.int64)
        tokens = np.insert(tokens.astype(self.token_type), ends, self.vocabulary.end_id)
        return Encoded(
            lengths=lengths[:, None],
            longest=0,
            target_tokens=len(tokens),
            unknown_tokens=self.checks.check(records, records.texts),
            values={f"{split}/tokens": tokens},
            counts={f"{split}/offsets": (ends + np.arange(1, len(ends) + 1), len(tokens))},
        )

    def _continuation(self, text: str) -> np.ndarray:
        """Many tokenizers treat the start of a text specially, so the rest of one is encoded after a word."""
        if self.vocabulary.kind != "characters":
            word, both = self.vocabulary.encode(["a", "a" + text])
            if both[: len(word)] == word:
                return np.array(both[len(word) :], np.int32)
        return self.vocabulary.encode_packed([text])[0]


class PairEncoder(Encoder):
    def datasets(self, split: str) -> dict[str, type]:
        as_text = {f"{VALID_TEXT}/bytes": np.uint8, f"{VALID_TEXT}/offsets": np.int64} if split == "valid" else {}
        return super().datasets(split) | as_text

    def encode(self, records: Records, split: str) -> Encoded:
        texts = list(map(str.strip, records.texts))
        prefixed = _prefixed(texts, self.options.prefix, self.options.target_prefix)
        tokens, lengths = self.vocabulary.encode_packed(prefixed, self.threads, pairs=True)
        lengths = lengths.reshape(-1, 2)
        kept = self._drop_unfit(records, lengths, split)
        if not kept.all():
            texts = list(map(str.strip, records.texts))
            tokens = tokens[kept.repeat(lengths.sum(axis=1))]
            lengths = lengths[kept]
        if self.vocabulary.language_ids:
            tokens, rows = self._framed_by_language(tokens, lengths, records)
        else:
            tokens, rows = self._framed(tokens, lengths)
        encoded = Encoded(
            lengths=lengths,
            longest=int(rows.max(initial=0)),
            target_tokens=int(rows[:, 1].sum()),
            unknown_tokens=self.checks.check(records, texts),
            values={f"{split}/tokens": tokens},
            counts={f"{split}/offsets": _running(rows)},
        )
        if split == "valid":
            lines = [text.encode() for text in _prefixed(records.texts, self.options.prefix, None)]
            encoded.values[f"{VALID_TEXT}/bytes"] = np.frombuffer(b"".join(lines), np.uint8)
            encoded.counts[f"{VALID_TEXT}/offsets"] = _running(np.fromiter(map(len, lines), np.int64))
        return encoded

    def _drop_unfit(self, records: Records, lengths: np.ndarray, split: str) -> np.ndarray:
        """Gives which pairs are kept."""
        assert self.options.max_length is not None
        shorter, longer = lengths.min(axis=1), lengths.max(axis=1)
        limit = self.options.max_length if split == "train" else max(self.options.max_length, VALID_MAX_LENGTH)
        faults = {"empty": shorter == 0, "too_long": longer > limit}
        if self.options.max_ratio and split == "train":
            faults["ratio"] = longer > self.options.max_ratio * shorter
        kept = np.ones(len(lengths), bool)
        for reason, faulty in faults.items():
            records.drop(reason, faulty[kept])
            kept &= ~faulty
        return kept

    def _framed(self, tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens with the special ones around each side, and the lengths with those."""
        frames = self.vocabulary.frames(pairs=True)
        ends = np.cumsum(lengths).reshape(-1, 2)
        places: list[np.ndarray] = []
        for side, (before, after) in enumerate(frames):
            places += [ends[:, side] - lengths[:, side]] * len(before) + [ends[:, side]] * len(after)
        special = [token for before, after in frames for token in (*before, *after)]
        framed = np.insert(tokens.astype(self.token_type), np.column_stack(places).ravel(), np.tile(special, len(ends)))
        return framed, lengths + np.array([len(before) + len(after) for before, after in frames])

    def _framed_by_language(
        self, tokens: np.ndarray, lengths: np.ndarray, records: Records
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `_framed`, one side at a time, for a model whose sources and targets name their languages."""
        vocabulary = self.vocabulary
        before, after = vocabulary.frames(pairs=True)[1]
        sequences = [ids.tolist() for ids in np.split(tokens, np.cumsum(lengths))[:-1]]
        sequences[::2] = map(vocabulary.framed_source, sequences[::2])
        sequences[1::2] = ([*before, *ids, *after] for ids in sequences[1::2])
        languages = set(vocabulary.language_ids)
        if unnamed := [index for index, ids in enumerate(sequences[1::2]) if ids[0] not in languages]:
            what = "targets that do not begin with a language code, as this model's should (give --target-prefix CODE)"
            records.notes.add(what, records.example(unnamed[0]), len(unnamed))
        rows = np.array([len(ids) for ids in sequences], np.int64).reshape(-1, 2)
        return np.array([token for ids in sequences for token in ids], self.token_type), rows


def _prefixed(texts: list[str], source_prefix: str | None, target_prefix: str | None) -> list[str]:
    prefixed = texts.copy()
    for side, prefix in enumerate([source_prefix, target_prefix]):
        if prefix:
            prefixed[side::2] = [prefix + text.strip() for text in texts[side::2]]
    return prefixed


class ChatEncoder(Encoder):
    reasons = ("empty", "too_long", "no_answer", "duplicate")

    def __init__(self, template: ChatTemplate, options: Options) -> None:
        super().__init__(template.vocabulary, options, threads=1)
        self.template = template

    def datasets(self, split: str) -> dict[str, type]:
        return super().datasets(split) | {f"{split}/trained": np.uint8, f"{split}/trained_offsets": np.int64}

    def encode(self, records: Records, split: str) -> Encoded:
        assert self.options.max_length is not None
        records.drop("no_answer", np.array([not _has_answer(text) for text in records.texts], bool))
        sequences = []
        masks = []
        contents = []
        too_long = []
        for index, conversation in enumerate(map(json.loads, records.texts)):
            messages = conversation["messages"]
            try:
                found = self.template.encode(messages, conversation["tools"], self.options.max_length)
                if found and not found.trained.any():
                    raise InputError("the chat template leaves out all of the assistant's turns")
            except InputError as error:
                raise InputError(f"{records.place(index)}: {error}") from None
            too_long.append(found is None)
            if found:
                sequences.append(np.array(found.ids, self.token_type))
                masks.append(found.trained)
                contents.append(" ".join(message["content"].strip() for message in messages))
        records.drop("too_long", np.array(too_long, bool))
        lengths = np.array([len(ids) for ids in sequences], np.int64)
        trained_counts = np.array([trained.sum() for trained in masks], np.int64)
        return Encoded(
            lengths=lengths[:, None],
            longest=int(lengths.max(initial=1)) - 1,
            target_tokens=int(trained_counts.sum()),
            unknown_tokens=self.checks.note_losses(Characters(contents), records.notes, records.place, pairs=False),
            values={
                f"{split}/tokens": np.concatenate([np.empty(0, self.token_type), *sequences]),
                f"{split}/trained": np.concatenate([np.empty(0, np.uint8), *masks]),
            },
            counts={f"{split}/offsets": _running(lengths), f"{split}/trained_offsets": _running(trained_counts)},
        )


def _has_answer(conversation: str) -> bool:
    answers = [one for one in json.loads(conversation)["messages"] if one["role"] == "assistant"]
    return any(one.get("weight") != 0 and (one["content"].strip() or one.get("tool_calls")) for one in answers)
