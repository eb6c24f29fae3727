"""Reads a corpus of preferences. An example is two sequences: the chosen answer's, and then the rejected one's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpitrain.batch import Batch, offsets_of, ranges
from mpitrain.data import examples
from mpitrain.data.examples import CHOSEN_ROWS, SOURCE_ROWS, START, TARGET_ROWS, TRAINED, StoredSplit


def of_each_answer(spans: np.ndarray) -> np.ndarray:
    """[2 * examples]: the target rows of each sequence."""
    return np.stack([spans[:, CHOSEN_ROWS], spans[:, TARGET_ROWS] - spans[:, CHOSEN_ROWS]], axis=1).ravel()


class AnswerPairs(examples.Conversations):
    """For a language model. Each answer is stored with the prompt, as a conversation is."""

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        starts, middles, ends = examples.bounds(self.file, f"{self.split}/offsets", indices, stride=2)
        before, _, after = examples.bounds(self.file, f"{self.split}/trained_offsets", indices, stride=2)
        spans = examples.new_spans(starts, source_rows=0, target_rows=ends - starts - 2)
        spans[:, TRAINED] = after - before
        spans[:, CHOSEN_ROWS] = middles - starts - 1
        return spans

    def examples(self, spans: np.ndarray) -> Batch:
        starts = np.stack([spans[:, START], spans[:, START] + spans[:, CHOSEN_ROWS] + 1], axis=1).ravel()
        return dataclasses.replace(super().examples(examples.new_spans(starts, 0, of_each_answer(spans))), group=2)


class TranslationPairs(examples.Pairs):
    """For a translator. The source is stored once, and each answer has its own copy in a batch."""

    def spans(self, indices: np.ndarray | None = None, shift: int = 0) -> np.ndarray:
        starts, chosen, rejected, ends = examples.bounds(self.file, f"{self.split}/offsets", indices, stride=3)
        spans = examples.new_spans(starts, source_rows=2 * (chosen - starts), target_rows=ends - chosen)
        spans[:, CHOSEN_ROWS] = rejected - chosen
        return spans

    def examples(self, spans: np.ndarray) -> Batch:
        sources, targets = spans[:, SOURCE_ROWS] // 2, spans[:, TARGET_ROWS]
        tokens = self.file.gather(f"{self.split}/tokens", spans[:, START], sources + targets).astype(np.int32)
        starts = offsets_of(sources + targets)[:-1]
        source = tokens[ranges(starts.repeat(2), sources.repeat(2))]
        labels = tokens[ranges(starts + sources, targets)]
        offsets = offsets_of(of_each_answer(spans))
        inputs = examples.shifted(labels, offsets, self.start_id)
        return Batch(source, offsets_of(sources.repeat(2)), inputs, labels, offsets, group=2)


def shown_answers(split: StoredSplit) -> Iterator[dict[str, Any]]:
    conversations = examples.shown_conversations(split)
    return ({"chosen": chosen, "rejected": next(conversations)} for chosen in conversations)


def shown_translations(split: StoredSplit) -> Iterator[dict[str, Any]]:
    for sides in examples.shown_sides(split):
        yield sides | {side: {"text": sides[side], "trained": [sides[side]]} for side in ("chosen", "rejected")}
