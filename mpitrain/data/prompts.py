"""Reads a corpus of prompts: for each, the tokens that the model reads first, and the record that rewards get."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mpitrain.batch import Batch, offsets_of
from mpitrain.data.examples import START, TRAINED, StoredSplit, bounds, containing, new_spans
from mpitrain.data.formats.prompts import PromptRecord
from mpitrain.kernels import NO_LABEL

SHOWN_AT_ONCE = 256


class Prompt(NamedTuple):
    tokens: list[int]
    """A translator's source, or what a language model reads before it answers."""
    record: PromptRecord
    number: int
    """In its split, from 0."""


class Prompts:
    """In place of a window it takes what a prompt counts for in a step's budget: all that its samples may grow to."""

    def __init__(self, split: StoredSplit, window: int) -> None:
        self.split = split
        self.translates = "source" in split.frames
        self.count = split.count
        self.typical = float(window)

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        starts, ends = bounds(self.split.file, f"{self.split.name}/offsets", indices, stride=1)
        spans = new_spans(starts, ends - starts, 0) if self.translates else new_spans(starts, 0, ends - starts)
        spans[:, TRAINED] = self.typical
        return spans

    def numbers(self, spans: np.ndarray) -> np.ndarray:
        return containing(self.split.file, f"{self.split.name}/offsets", spans[:, START])

    def _values(self, name: str, offsets: str, numbers: np.ndarray) -> list[np.ndarray]:
        file = self.split.file
        starts, ends = bounds(file, f"{self.split.name}/{offsets}", numbers, stride=1)
        return np.split(file.gather(f"{self.split.name}/{name}", starts, ends - starts), np.cumsum(ends - starts))[:-1]

    def prompts(self, numbers: np.ndarray) -> list[Prompt]:
        stored = self._values("tokens", "offsets", numbers), self._values("records", "record_offsets", numbers)
        return [
            Prompt(tokens.tolist(), PromptRecord.unpacked(record.tobytes().decode()), number)
            for tokens, record, number in zip(*stored, numbers.tolist(), strict=True)
        ]

    def examples(self, spans: np.ndarray) -> Batch:
        """The prompts alone, so nothing carries loss."""
        stored = self._values("tokens", "offsets", self.numbers(spans))
        read = stored if self.translates else [tokens[:-1] for tokens in stored]
        tokens = np.concatenate([np.empty(0, np.int32), *read]).astype(np.int32)
        offsets = offsets_of(list(map(len, read)))
        if self.translates:
            return Batch(tokens, offsets, tokens[:0], tokens[:0], np.zeros_like(offsets))
        return Batch(tokens[:0], np.zeros_like(offsets), tokens, np.full_like(tokens, NO_LABEL), offsets)


def shown_prompts(split: StoredSplit) -> Iterator[dict[str, Any]]:
    prompts = Prompts(split, 0)
    for first in range(0, split.count, SHOWN_AT_ONCE):
        for tokens, record, _ in prompts.prompts(np.arange(first, min(first + SHOWN_AT_ONCE, split.count))):
            (text,) = split.vocabulary.decode([tokens], keep_special=not prompts.translates)
            yield {"text": text, "answer": record.answer, "columns": record.columns}
