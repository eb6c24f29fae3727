"""Tokenises chunks into a rank's own temporary file, and hands them out once their places are known."""

import itertools
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.chunks import Chunk
from mpitrain.data.corpus import VALID_TEXT
from mpitrain.data.team import Team
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.storage import Piece, writing

REASONS = ("empty", "too_long", "ratio", "duplicate")
BINS = 48
"""Bin k of a histogram counts the lengths above 2^(k-1) and up to 2^k."""


@dataclass(frozen=True)
class Encoder:
    vocabulary: Vocabulary
    threads: int
    max_length: int | None
    max_ratio: float | None

    @property
    def dtype(self) -> type:
        return np.uint16 if self.vocabulary.size <= 1 << 16 else np.uint32

    def encode(self, chunk: Chunk) -> tuple[list[str], np.ndarray, np.ndarray, Counter[str]]:
        """The texts that are kept, their tokens, their lengths by record and side, and what was dropped."""
        texts, dropped = chunk.cleaned()
        if not chunk.opens:
            tokens = self._continuation(texts[0])
            return texts, tokens, np.array([[len(tokens)]]), dropped
        stripped = list(map(str.strip, texts)) if len(chunk.sides) == 2 else texts
        tokens, lengths = self.vocabulary.encode_packed(stripped, self.threads, pairs=len(chunk.sides) == 2)
        lengths = lengths.reshape(-1, len(chunk.sides))
        shorter, longer = lengths.min(axis=1), lengths.max(axis=1)
        faults = {"empty": (shorter == 0) & chunk.whole, "too_long": longer > (self.max_length or np.inf)}
        if self.max_ratio:
            faults["ratio"] = longer > self.max_ratio * shorter
        kept = np.ones(len(lengths), bool)
        for reason, faulty in faults.items():
            dropped[reason] += int((faulty & kept).sum())
            kept &= ~faulty
        if not kept.all():
            texts = list(itertools.compress(texts, kept.repeat(len(chunk.sides))))
            tokens, lengths = tokens[kept.repeat(lengths.sum(axis=1))], lengths[kept]
        return texts, tokens, lengths, dropped

    def _continuation(self, text: str) -> np.ndarray:
        """Many tokenizers treat the start of a text specially, so the rest of one is encoded after a word."""
        if self.vocabulary.kind != "characters":
            word, both = self.vocabulary.encode(["a", "a" + text])
            if both[: len(word)] == word:
                return np.array(both[len(word) :], np.int32)
        return self.vocabulary.encode_packed([text])[0]


class Spill:
    """A nameless file of objects, so that even a kill leaves nothing. Failures are reported against `out`."""

    def __init__(self, folder: Path, out: Path) -> None:
        with writing(out):
            self.file, self._out = tempfile.TemporaryFile(dir=folder, buffering=0), out  # noqa: SIM115

    def add(self, item: object) -> None:
        data = memoryview(pickle.dumps(item))
        with writing(self._out):
            while data:
                data = data[self.file.write(data) :]

    def items(self, start: int) -> Iterator[Any]:
        self.file.seek(start)
        while True:
            yield pickle.load(self.file)


def _histogram(lengths: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(1 << np.arange(BINS), lengths), minlength=BINS)


class EncodedSplit:
    """Constructing it is collective. Its counts are those of the whole split, on every rank."""

    def __init__(
        self,
        team: Team,
        split: str,
        chunks: Sequence[Chunk],
        sides: Sequence[str],
        encoder: Encoder,
        spill: Spill,
    ) -> None:
        self._team, self._spill, self._start = team, spill, spill.file.tell()
        self._groups = [(split, "tokens", encoder.dtype)]
        if split == "valid" and len(sides) == 2:
            self._groups.append((VALID_TEXT, "bytes", np.uint8))
        self._histograms = np.zeros((len(sides), BINS), np.int64)
        width = 2 + len(REASONS) + 2 * len(self._groups)
        table = team.table(f"encoding {split}", len(chunks), width, lambda at: self._encode(chunks[at], encoder))
        team.comm.all_reduce(self._histograms)
        longest, targets, dropped, sizes = np.split(table, [1, 2, 2 + len(REASONS)], axis=1)
        self.longest, self.target_tokens = int(longest.max(initial=0)), int(targets.sum())
        self.dropped = dict(zip(REASONS, dropped.sum(axis=0).tolist(), strict=True))
        # By chunk and group: the values and the sequences before it.
        self._before = np.stack([offsets_of(column) for column in sizes.T], axis=1).reshape(len(chunks) + 1, -1, 2)
        self.count = int(self._before[-1, 0, 1]) // len(sides)
        opened = [at for at, chunk in enumerate(chunks) if chunk.opens and not chunk.closes]
        closed = [at + 1 for at, chunk in enumerate(chunks) if chunk.closes and not chunk.opens]
        self._histograms += _histogram(self._before[closed, 0, 0] - self._before[opened, 0, 0] - 1)
        self.lengths = {
            side: {str(1 << k): count for k, count in enumerate(counts) if count}
            for side, counts in zip(sides, self._histograms.tolist(), strict=True)
        }

    def _encode(self, chunk: Chunk, encoder: Encoder) -> list[int]:
        texts, tokens, lengths, dropped = encoder.encode(chunk)
        if chunk.whole:
            self._histograms += [_histogram(side) for side in lengths.T]
        ends = np.cumsum(lengths) if chunk.closes else np.empty(0, np.int64)
        tokens = np.insert(tokens.astype(encoder.dtype), ends, encoder.vocabulary.end_id)
        parts = [(tokens, ends + np.arange(1, len(ends) + 1))]
        if self._groups[1:]:
            lines = [text.encode() for text in texts]
            parts.append((np.frombuffer(b"".join(lines), np.uint8), offsets_of(list(map(len, lines)))[1:]))
        self._spill.add(parts)
        rows = lengths + chunk.closes
        sizes = [len(array) for part in parts for array in part]
        return [rows.max(initial=0), rows[:, -1].sum(), *(dropped[reason] for reason in REASONS), *sizes]

    def datasets(self) -> dict[str, tuple[tuple[int], type]]:
        found: dict[str, tuple[tuple[int], type]] = {}
        for (group, name, dtype), (values, sequences) in zip(self._groups, self._before[-1], strict=True):
            found |= {f"{group}/{name}": ((values,), dtype), f"{group}/offsets": ((sequences + 1,), np.int64)}
        return found

    def pieces(self) -> Iterator[Piece]:
        if self._team.comm.rank == 0:
            yield from ((f"{group}/offsets", (), 0, np.zeros(1, np.int64)) for group, _, _ in self._groups)
        spilled = self._spill.items(self._start)
        for at in self._team.mine(len(self._before) - 1):
            parts = zip(self._groups, next(spilled), self._before[at].tolist(), strict=True)
            for (group, name, _), (values, ends), (values_before, sequences_before) in parts:
                yield f"{group}/{name}", (), values_before, values
                yield f"{group}/offsets", (), sequences_before + 1, ends + values_before
