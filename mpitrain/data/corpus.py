"""A prepared corpus. docs/formats.md specifies the file."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain.data.vocabulary import Vocabulary, without_extras
from mpitrain.errors import InputError
from mpitrain.storage import open_file

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

VERSIONS = {"pairs": 1, "text": 1, "chat": 2}
"""Each kind is written in the oldest version of the format that has it."""
VERSION = max(VERSIONS.values())
SPLITS = ("train", "valid")
VALID_TEXT = "valid_text"


class Corpus:
    """A split is a series of sequences: documents, conversations, or source and target in turn."""

    def __init__(self, path: str | Path, comm: Communicator | None = None) -> None:
        """Reads only the header and the vocabulary. With `comm` it is collective, and only the root reads them."""
        self.file = open_file(path, "corpus", VERSION, comm=comm)
        self.path = self.file.path
        self.kind: str = self.file.attributes["kind"]
        self.longest: int = self.file.attributes["longest"]
        """The most rows that a side of a pair or a conversation needs; 0 for text, which can be cut."""
        self.sides = ("source", "target") if self.kind == "pairs" else ("text",)
        vocabulary = without_extras(self.file.blob("vocabulary"))
        self.digest = hashlib.sha256(self.kind.encode() + self.file.digest().encode() + vocabulary).hexdigest()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_bytes(self.file.blob("vocabulary"))

    def close(self) -> None:
        self.file.close()

    def count(self, split: str) -> int:
        """Pairs, documents or conversations."""
        return (self.file.datasets[f"{split}/offsets"][0][0] - 1) // len(self.sides)

    def token_count(self, split: str) -> int:
        """On all sides, special tokens included."""
        return self.file.datasets[f"{split}/tokens"][0][0]

    def _sequences(self, group: str, values: str) -> Iterator[np.ndarray]:
        for first in range(0, self.file.datasets[f"{group}/offsets"][0][0] - 1, 256):
            offsets = self.file.read(f"{group}/offsets", np.s_[first : first + 257,])
            joined = self.file.read(f"{group}/{values}", np.s_[offsets[0] : offsets[-1],])
            yield from (joined[start:stop] for start, stop in itertools.pairwise(offsets - offsets[0]))

    def valid_texts(self) -> tuple[list[str], list[str]]:
        """The validation sources and references, as they stood in their files."""
        if self.kind != "pairs":
            return [], []
        lines = [line.tobytes().decode() for line in self._sequences(VALID_TEXT, "bytes")]
        return lines[::2], lines[1::2]

    def decoded(self, split: str) -> Iterator[dict[str, Any]]:
        """Each example, in input order. Unknown and special tokens within its text are shown."""
        sequences = self._sequences(split, "tokens")
        if self.kind == "chat":
            yield from map(self._conversation, sequences, self._sequences(split, "trained"))
            return
        frames = self.vocabulary.frames(pairs=self.kind == "pairs")
        for _ in range(self.count(split)):
            bare = [next(sequences)[len(before) : -len(after)] for before, after in frames]
            yield dict(zip(self.sides, self.vocabulary.decode(bare, keep_special=True), strict=True))

    def _conversation(self, ids: np.ndarray, trained: np.ndarray) -> dict[str, Any]:
        edges = np.flatnonzero(np.diff(trained, prepend=0, append=0)).reshape(-1, 2)
        text, *parts = self.vocabulary.decode([ids, *(ids[start:stop] for start, stop in edges)], keep_special=True)
        return {"text": text, "trained": parts}

    def describe(self) -> dict[str, Any]:
        attributes = self.file.attributes
        return {
            "format": self.file.version,
            "type": "corpus",
            "kind": self.kind,
            "digest": self.digest,
            "examples": {split: self.count(split) for split in SPLITS},
            "tokens": {split: self.token_count(split) for split in SPLITS},
            **{key: attributes[key] for key in ("dropped", "valid_dropped", "vocabulary", "lengths")},
            **{key: attributes[key] for key in ("target_tokens", "inputs", "options")},
            "notes": attributes.get("notes", []),
        }


def read_vocabulary(path: str | Path) -> Vocabulary:
    """From a corpus, a SentencePiece model or a file that `inspect --save-vocab` wrote."""
    try:
        with open(path, "rb") as file:
            data = file.read(4)
            if data == b"\x89HDF":
                return Corpus(path).vocabulary
            data += file.read(1 << 28)
    except OSError as error:
        raise InputError(f"cannot read the vocabulary {path}: {error.strerror}") from error
    try:
        if data.startswith(b'{"vocabulary"'):
            return Vocabulary.from_bytes(data)
        if data.startswith(b"{"):
            return Vocabulary.from_characters(json.loads(data)["characters"])
        return Vocabulary.from_sentencepiece(data)
    except (ValueError, KeyError, TypeError, RuntimeError, OSError):
        if data.startswith(b"{") and b'"added_tokens"' in data:
            fix = "A tokenizer.json does not say which token ends a text: name its model's folder, or a corpus."
        else:
            fix = "Give a SentencePiece .model file, a corpus, a run or a model."
        raise InputError(f"{path} is not a vocabulary. {fix}") from None
