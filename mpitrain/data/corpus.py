"""A prepared corpus. docs/formats.md specifies the file."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain import storage
from mpitrain.data.direction import Direction, Framing
from mpitrain.data.examples import ORIGINS, Examples, StoredSplit, containing, sequences
from mpitrain.data.kinds import KINDS
from mpitrain.data.vocabulary import Vocabulary, without_extras
from mpitrain.errors import InputError
from mpitrain.storage import StoredFile

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

VERSION = 3
SPLITS = ("train", "valid")
VALID_TEXT = "valid_text"
CONTENT = ("train/", "valid")
"""How the names of the datasets begin that make up a corpus's identity."""


class _SharedVocabulary:
    """Corpora with equal vocabularies hold one copy between them, which is parsed when it is first needed."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @cached_property
    def parsed(self) -> Vocabulary:
        return Vocabulary.from_bytes(self.data)


_vocabularies: weakref.WeakValueDictionary[bytes, _SharedVocabulary] = weakref.WeakValueDictionary()


def _migrated(file: StoredFile, vocabulary: bytes) -> dict[str, Any]:
    """The attributes, as the newest version has them. Versions 1 and 2 left the framing to the vocabulary."""
    if file.version == VERSION:
        return file.attributes
    header = json.loads(vocabulary.partition(b"\n")[0])
    settings = header.get("settings", {})
    frames = {
        "pairs": [
            [settings.get("source_start", []), [header["end"], *settings.get("source_end", [])]],
            [settings.get("target_start", []), [header["end"]]],
        ],
        "text": [[[], [header["end"]]]],
        "chat": [[[], []]],
    }
    return {"frames": frames[file.attributes["kind"]], "start_id": header["start"], "notes": [], **file.attributes}


class Corpus:
    """A split is a series of sequences: documents, conversations, or source and target in turn."""

    def __init__(self, path: str | Path, comm: Communicator | None = None) -> None:
        """Reads only the header and the vocabulary. With `comm` it is collective, and only the root reads them."""
        self.file = storage.open(path, comm, kind="corpus", newest_version=VERSION)
        self.path = self.file.path
        vocabulary = self.file.take_blob("vocabulary")
        self._vocabulary = _vocabularies.setdefault(hashlib.sha256(vocabulary).digest(), _SharedVocabulary(vocabulary))
        self.attributes = _migrated(self.file, vocabulary)
        self.kind: str = self.attributes["kind"]
        self.traits = KINDS[self.kind]
        self.longest: int = self.attributes["longest"]
        """The most rows that a side of a pair or a conversation needs; 0 for text, which can be cut."""
        identity = self.kind.encode() + self.file.digest(CONTENT).encode() + without_extras(vocabulary)
        self.digest = hashlib.sha256(identity).hexdigest()

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary.parsed

    @property
    def direction(self) -> Direction:
        """The prefixes and languages that its pairs were given."""
        given = Direction.of(self.attributes["options"])
        direction = given.checked(self.vocabulary)
        if direction.target_lang and Framing(self.vocabulary, direction).start_id != self.attributes["start_id"]:
            # Its decoder did not start from the code, which before version 3 was a prefix like any other.
            return dataclasses.replace(direction, target_lang="", target_prefix=given.target_prefix)
        return direction

    @property
    def size(self) -> int:
        """The training split's tokens if it is a stream, and otherwise its examples."""
        return self.token_count("train") if self.traits.is_stream else self.count("train")

    @property
    def boundary_id(self) -> int:
        """What a document reads first: its start token, or else the end token of the one before."""
        before, after = self.attributes["frames"][0]
        return [*before, *after][0]

    def close(self) -> None:
        self.file.close()

    def count(self, split: str) -> int:
        """Pairs, documents or conversations."""
        return (self.file.datasets[f"{split}/offsets"][0][0] - 1) // len(self.traits.sides)

    def token_count(self, split: str) -> int:
        """On all sides, special tokens included."""
        return self.file.datasets[f"{split}/tokens"][0][0]

    def _split(self, name: str) -> StoredSplit:
        return StoredSplit(
            file=self.file,
            name=name,
            vocabulary=self.vocabulary,
            frames=dict(zip(self.traits.sides, self.attributes["frames"], strict=True)),
            start_id=self.attributes["start_id"],
            count=self.count(name),
            tokens=self.token_count(name),
            target_tokens=self.attributes["target_tokens"][name],
        )

    def training_examples(self, window: int) -> Examples:
        return self.traits.training(self._split("train"), window)

    def validation_examples(self, window: int) -> Examples:
        return self.traits.validation(self._split("valid"), window)

    def decoded(self, split: str) -> Iterator[dict[str, Any]]:
        """Each example, in input order. Unknown and special tokens within its text are shown."""
        return self.traits.show(self._split(split))

    def valid_texts(self) -> tuple[list[str], list[str]]:
        """The validation sources, with their prefix, and the references, as they stood in their files."""
        if not self.traits.translates:
            return [], []
        lines = [line.tobytes().decode() for line in sequences(self.file, VALID_TEXT, "bytes")]
        return lines[::2], lines[1::2]

    @cached_property
    def valid_bytes(self) -> int:
        """The size in UTF-8 of the text that validation predicts, as the vocabulary gives it back."""
        sides = len(self.traits.sides)
        predicted: Iterator[np.ndarray] = itertools.islice(
            sequences(self.file, "valid", "tokens"), sides - 1, None, sides
        )
        if self.traits.has_masks:
            predicted = map(np.compress, sequences(self.file, "valid", "trained"), predicted)
        return sum(len(self.vocabulary.decode([ids])[0].encode()) for ids in predicted)

    def documents_at(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """The training examples, from 0, in which these places in `train/tokens` lie."""
        return containing(self.file, "train/offsets", np.asarray(tokens, np.int64)) // len(self.traits.sides)

    def origins(self, examples: Sequence[int] | np.ndarray) -> list[tuple[str, int]]:
        """The file of each of these training examples, and its record there, from 1."""
        if f"{ORIGINS}/offsets" not in self.file.datasets:
            raise InputError(f"{self.path} does not record where its examples came from: prepare it again")
        numbers = np.asarray(examples, np.int64)
        runs = containing(self.file, f"{ORIGINS}/offsets", numbers)
        starts, files, firsts = (
            self.file.gather(f"{ORIGINS}/{name}", runs, np.ones_like(runs)).astype(np.int64)
            for name in ("offsets", "files", "records")
        )
        names = [self.attributes["inputs"][number]["name"] for number in files.tolist()]
        return list(zip(names, (firsts + numbers - starts).tolist(), strict=True))

    @property
    def _mark(self) -> Path:
        path = self.path.resolve()
        return path.with_name(f".{path.name}.used")

    def mark_as_used(self) -> None:
        """Tells `prepare` that a run needs this very corpus. A read-only folder takes no mark, and no new corpus."""
        if not self.may_be_used:
            with contextlib.suppress(OSError):
                self._mark.write_text(self.digest)

    @property
    def may_be_used(self) -> bool:
        """Whether a run may have trained on it. Earlier releases left no mark."""
        with contextlib.suppress(OSError):
            return self.file.version < VERSION or self._mark.read_text() == self.digest
        return False

    def describe(self) -> dict[str, Any]:
        shown = ("dropped", "valid_dropped", "vocabulary", "lengths", "target_tokens", "inputs", "options", "notes")
        return {
            "format": self.file.version,
            "type": "corpus",
            "kind": self.kind,
            "digest": self.digest,
            "examples": {split: self.count(split) for split in SPLITS},
            "tokens": {split: self.token_count(split) for split in SPLITS},
            **{key: self.attributes[key] for key in shown},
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


def corpus_among(paths: Sequence[str], digest: str) -> Corpus | None:
    """The first of these files that is the corpus with this digest."""
    for path in paths:
        with contextlib.suppress(InputError):
            corpus = Corpus(path)
            if corpus.digest == digest:
                return corpus
            corpus.close()
    return None
