"""Tokenised examples, packed end to end: what the data pipeline hands to the model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np

SLACK = 1.1
"""How much larger than a typical step one may be before it takes more micro-batches."""


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each run starts when runs of these lengths are packed, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` of every pair, joined."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


class BatchSize(NamedTuple):
    """The size of a batch."""

    source: float
    target: float
    labelled: float
    """The target rows that carry loss."""


class Lengths(NamedTuple):
    """What a run's examples are like. Memory, time and a pipeline's cuts are planned from this."""

    source: float
    target: float
    """The rows of a typical example, as the model gets it."""
    loss_share: float = 1.0
    """The part of the target rows that carries loss. A chat's prompts do not."""
    growth: float = 1.0
    """The rows that subword dropout makes of a stored token. A step's budget counts the stored ones."""
    spread: float = 1.0
    """The sequence that a typical row lies in, over a typical example. Attention's work follows it."""
    longest: int = 0
    """A bound on an example's source and target rows together; 0 where all examples are alike."""
    group: int = 1
    """The sequences of an example."""

    def examples(self, token_budget: int) -> int:
        """In a typical step."""
        return max(1, int(token_budget * self.growth / self.loss_share / self.target + 1e-6))

    def rows(self, examples: int) -> BatchSize:
        return BatchSize(examples * self.source, examples * self.target, examples * self.target * self.loss_share)

    def most_stored_rows(self, token_budget: int) -> float:
        """A step with more source and target rows than this takes more micro-batches than the layout names."""
        if not self.longest:
            return math.inf
        return SLACK * self.examples(token_budget) * (self.source + self.target) / max(self.growth, 1)

    def fullest(self, examples: int) -> int:
        """How many typical examples the fullest micro-batch amounts to, where the usual one has this many."""
        if not self.longest:
            return examples
        return math.ceil(SLACK * examples + self.longest / (self.source + self.target))


@dataclass(frozen=True)
class Batch:
    """Tokens are int32 and offsets int64. A language model's sources are all empty."""

    source: Annotated[np.ndarray, "source_rows"]
    """What the encoder reads, end tokens included."""
    source_offsets: Annotated[np.ndarray, "sequences+1"]
    inputs: Annotated[np.ndarray, "target_rows"]
    """What the decoder reads."""
    labels: Annotated[np.ndarray, "target_rows"]
    """What the decoder must predict at each row of `inputs`. A negative label carries no loss."""
    target_offsets: Annotated[np.ndarray, "sequences+1"]
    first_source_index: int = 0
    first_target_index: int = 0
    """The global token index of each side's first row: its place in the step's whole batch, which decides dropout."""
    group: int = 1
    """So many sequences in a row are one example, as a pair's two answers are. Nothing cuts an example."""
    columns: dict[str, Annotated[np.ndarray, "target_rows"]] = field(default_factory=dict)
    """By name, what a loss needs to know of each row, such as the reference's log-probability."""

    def __len__(self) -> int:
        return (len(self.target_offsets) - 1) // self.group

    @property
    def rows_before(self) -> Annotated[np.ndarray, "examples+1"]:
        """The source and target rows before each example, and after the last."""
        return (self.source_offsets + self.target_offsets)[:: self.group]

    @property
    def tokens(self) -> int:
        """The rows that carry loss."""
        return int(np.count_nonzero(self.labels >= 0))

    def source_indices(self) -> Annotated[np.ndarray, "source_rows"]:
        return self.token_indices(self.first_source_index, len(self.source))

    def target_indices(self) -> Annotated[np.ndarray, "target_rows"]:
        return self.token_indices(self.first_target_index, len(self.labels))

    def token_indices(self, first: int, rows: int) -> np.ndarray:
        return first + np.arange(rows)

    def cut(self, start: int, stop: int) -> Batch:
        source = self.source_offsets[start * self.group : stop * self.group + 1]
        target = self.target_offsets[start * self.group : stop * self.group + 1]
        return Batch(
            source=self.source[source[0] : source[-1]],
            source_offsets=source - source[0],
            inputs=self.inputs[target[0] : target[-1]],
            labels=self.labels[target[0] : target[-1]],
            target_offsets=target - target[0],
            first_source_index=self.first_source_index + int(source[0]),
            first_target_index=self.first_target_index + int(target[0]),
            group=self.group,
            columns={name: values[target[0] : target[-1]] for name, values in self.columns.items()},
        )


def piece_count(target_rows: float, examples: int, piece_tokens: int) -> int:
    """The micro-batches of a whole batch under `--bitwise`, which no layout changes. Without pieces it is 0."""
    return piece_tokens and max(min(math.ceil(target_rows / piece_tokens), examples), 1)


def micro_batch_bounds(total_rows: int, replica: int, replicas: int, micro_batches: int, pieces: int = 0) -> np.ndarray:
    """The row near which each of a replica's micro-batches starts, and the last one ends.

    With `pieces`, the replicas take equally many of those instead, and the last make up their number with empty ones.
    """
    parts = pieces or replicas * micro_batches
    each = -(-parts // replicas)
    return total_rows * np.minimum(replica * each + np.arange(each + 1), parts) / parts


def micro_batch_edges(
    rows: np.ndarray, total_rows: int, replica: int, replicas: int, micro_batches: int, pieces: int = 0
) -> np.ndarray:
    """The example at which each of a replica's micro-batches starts, and where the last one ends.

    `rows` counts the batch's rows before each example and after the last. It may cover only the examples around the
    replica's own. Micro-batches get near-equal numbers of rows, and may be empty.
    """
    middles = (rows[:-1] + rows[1:]) / 2
    return np.searchsorted(middles, micro_batch_bounds(total_rows, replica, replicas, micro_batches, pieces))
