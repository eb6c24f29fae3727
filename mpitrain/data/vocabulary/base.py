"""What every kind of vocabulary offers, and how one is stored."""

from __future__ import annotations

import array
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

Ids = Sequence[int] | np.ndarray
NOTHING: Mapping[str, Any] = MappingProxyType({})
PARSED_GROWTH = 15
"""A parsed tokenizer.json of 49,152 tokens was measured at 14.3 times its size."""
_KINDS: dict[str, Any] = {}
"""Each subclass, by its `kind`."""


class Vocabulary(ABC):
    kind: str
    model: bytes
    """A SentencePiece model, a tokenizer.json, or a JSON object: see docs/formats.md."""
    size: int
    start_id: int
    """What the decoder reads first."""
    end_id: int
    banned_ids: tuple[int, ...]
    """Never to be generated."""
    settings: Mapping[str, Any] = NOTHING
    """From an imported tokenizer's configuration: its special tokens' names, its chat template and the like."""
    extras: Mapping[str, Any] = NOTHING
    """More of that, kept out of the digest, so that a corpus that was made without it keeps its identity."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    @abstractmethod
    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        """Adds no special tokens."""

    @abstractmethod
    def decode(self, sequences: Iterable[Ids], keep_special: bool = False) -> list[str]:
        """Special tokens are left out, unless they are to be kept."""

    @property
    @abstractmethod
    def tokens(self) -> list[str]:
        """The token of each id, as the tokenizer spells it; empty for an id that has none."""

    @property
    @abstractmethod
    def special_ids(self) -> frozenset[int]:
        """The ids that stand for no text: start, end, padding, unknown and the like."""

    @property
    @abstractmethod
    def symbol_ids(self) -> frozenset[int]:
        """The ids of text that is always one token."""

    @abstractmethod
    def with_symbols(self, symbols: Sequence[str]) -> Vocabulary:
        """A vocabulary in which each symbol is one token. New ones get the next ids, and no other id changes."""

    def encode_targets(self, lines: Sequence[str]) -> list[list[int]]:
        """As `encode`, for a translator's target side, which Marian cuts in its own way."""
        return self.encode(lines)

    def encode_pairs(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        """Sources and targets in turn, with no special tokens."""
        return self.encode(lines, threads)

    def encode_packed(
        self, lines: Sequence[str], threads: int = 1, pairs: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all lines joined, as int32 [tokens], and how many each line has, as int64 [lines]."""
        encoded = self.encode_pairs(lines, threads) if pairs else self.encode(lines, threads)
        joined = array.array("i")
        for ids in encoded:
            joined.fromlist(ids)
        return np.frombuffer(joined, np.int32), np.fromiter(map(len, encoded), np.int64, len(encoded))

    @property
    def source_start(self) -> tuple[int, ...]:
        """The ids before each source, such as BART's <s>."""
        return tuple(self.settings.get("source_start", ()))

    @property
    def source_end(self) -> tuple[int, ...]:
        """The ids after each source's end token, such as mBART's language."""
        return tuple(self.settings.get("source_end", ()))

    @property
    def target_start(self) -> tuple[int, ...]:
        """The ids that begin each target's labels."""
        return tuple(self.settings.get("target_start", ()))

    @property
    def language_ids(self) -> tuple[int, ...]:
        """The language codes of NLLB and mBART. The default one stands in `source_start` or `source_end`."""
        return tuple(self.settings.get("language_ids", ()))

    @property
    def stop_ids(self) -> frozenset[int]:
        """Any of these ends generation."""
        return frozenset([self.end_id, *self.extras.get("stop_ids", ())])

    @property
    def memory_bytes(self) -> int:
        """About what it takes once it is parsed."""
        return PARSED_GROWTH * len(self.model)

    def fits(self, other: Vocabulary) -> bool:
        """Whether every id that both have means the same in both. One may have more, appended."""
        if self is other or self.to_bytes() == other.to_bytes():
            return True
        if (self.kind, self.start_id, self.end_id) != (other.kind, other.start_id, other.end_id):
            return False
        shared = min(self.size, other.size)
        return self.tokens[:shared] == other.tokens[:shared]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(without_extras(self.to_bytes())).hexdigest()

    def to_bytes(self) -> bytes:
        """A line of JSON that says what follows, then the model."""
        return _joined(self._header(), self.model)

    def _header(self) -> dict[str, Any]:
        header = {"vocabulary": self.kind, "start": self.start_id, "end": self.end_id, "banned": self.banned_ids}
        optional = {"settings": dict(self.settings), "extras": dict(self.extras)}
        return header | {key: value for key, value in optional.items() if value}

    @classmethod
    def _load(cls, model: bytes, header: Mapping[str, Any]) -> Vocabulary:
        return _KINDS[cls.kind](model)

    @staticmethod
    def from_bytes(data: bytes) -> Vocabulary:
        line, _, model = data.partition(b"\n")
        header = json.loads(line)
        vocabulary = _KINDS[header["vocabulary"]]._load(model, header)
        vocabulary.extras = header.get("extras", NOTHING)
        return vocabulary

    @staticmethod
    def from_sentencepiece(model: bytes) -> Vocabulary:
        return _KINDS["sentencepiece"](model)

    @staticmethod
    def from_characters(characters: Iterable[str]) -> Vocabulary:
        """Id 0 is the only special token, for both start and end; the characters follow in code point order."""
        return _KINDS["characters"](json.dumps({"characters": "".join(sorted(set(characters)))}).encode())

    @staticmethod
    def from_tokenizer_json(
        data: bytes | str,
        start_id: int,
        end_id: int,
        banned_ids: Iterable[int],
        settings: Mapping[str, Any] = NOTHING,
        extras: Mapping[str, Any] = NOTHING,
    ) -> Vocabulary:
        model = data.encode() if isinstance(data, str) else data
        return _KINDS["tokenizers"](model, start_id, end_id, banned_ids, settings, extras)

    def __reduce__(self) -> tuple:
        return Vocabulary.from_bytes, (self.to_bytes(),)


class ImportedVocabulary(Vocabulary):
    """A published model's. Its special tokens are named by the model's configuration, not by the tokenizer."""

    def __init__(
        self,
        model: bytes,
        start_id: int,
        end_id: int,
        banned_ids: Iterable[int],
        settings: Mapping[str, Any] = NOTHING,
        extras: Mapping[str, Any] = NOTHING,
    ) -> None:
        self.model = model
        self.start_id = int(start_id)
        self.end_id = int(end_id)
        self.banned_ids = tuple(sorted(set(map(int, banned_ids)) - {self.end_id}))
        self.settings = dict(settings)
        self.extras = dict(extras)
        self._open()

    @abstractmethod
    def _open(self) -> None:
        """Reads `model`, and sets `size`."""

    @classmethod
    def _load(cls, model: bytes, header: Mapping[str, Any]) -> Vocabulary:
        settings, extras = header.get("settings", NOTHING), header.get("extras", NOTHING)
        return cls(model, header["start"], header["end"], header["banned"], settings, extras)


def by_id(ids: Mapping[str, int]) -> list[str]:
    """The inverse of a table from token to id."""
    tokens = [""] * (max(ids.values()) + 1)
    for token, number in ids.items():
        tokens[number] = token
    return tokens


def without_extras(data: bytes) -> bytes:
    """The part of a stored vocabulary that digests cover."""
    line, _, model = data.partition(b"\n")
    return _joined({key: value for key, value in json.loads(line).items() if key != "extras"}, model)


def _joined(header: Mapping[str, Any], model: bytes) -> bytes:
    return json.dumps(header).encode() + b"\n" + model
