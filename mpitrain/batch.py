"""Tokenised examples, packed end to end: what the data pipeline hands to the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

SECOND_PASS = 1 << 30
"""Added to the global token index of a repeated row, which gives it dropout masks of its own."""


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each run starts when runs of these lengths are packed, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` of every pair, joined."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


@dataclass(frozen=True)
class Batch:
    """Tokens are int32 and offsets int64. A language model's sources are all empty."""

    source: Annotated[np.ndarray, "source_rows"]
    """What the encoder reads, end tokens included."""
    source_offsets: Annotated[np.ndarray, "examples+1"]
    inputs: Annotated[np.ndarray, "target_rows"]
    """What the decoder reads."""
    labels: Annotated[np.ndarray, "target_rows"]
    """What the decoder must predict at each row of `inputs`. A negative label carries no loss."""
    target_offsets: Annotated[np.ndarray, "examples+1"]
    first_source_index: int = 0
    first_target_index: int = 0
    """The global token index of each side's first row: its place in the step's whole batch, which decides dropout."""
    is_doubled: bool = False
    """The second half of the examples repeats the first, for R-Drop's two passes."""

    def __len__(self) -> int:
        return len(self.target_offsets) - 1

    @property
    def tokens(self) -> int:
        """The rows that carry loss."""
        return int(np.count_nonzero(self.labels >= 0))

    def doubled(self) -> Batch:
        return replace(
            self,
            source=np.tile(self.source, 2),
            source_offsets=offsets_of(np.tile(np.diff(self.source_offsets), 2)),
            inputs=np.tile(self.inputs, 2),
            labels=np.tile(self.labels, 2),
            target_offsets=offsets_of(np.tile(np.diff(self.target_offsets), 2)),
            is_doubled=True,
        )

    def source_indices(self) -> Annotated[np.ndarray, "source_rows"]:
        return self._token_indices(self.first_source_index, len(self.source))

    def target_indices(self) -> Annotated[np.ndarray, "target_rows"]:
        return self._token_indices(self.first_target_index, len(self.labels))

    def _token_indices(self, first: int, rows: int) -> np.ndarray:
        if not self.is_doubled:
            return first + np.arange(rows)
        once = first + np.arange(rows // 2)
        return np.concatenate([once, once + SECOND_PASS])

    def cut(self, start: int, stop: int) -> Batch:
        source = self.source_offsets[start : stop + 1]
        target = self.target_offsets[start : stop + 1]
        return Batch(
            source=self.source[source[0] : source[-1]],
            source_offsets=source - source[0],
            inputs=self.inputs[target[0] : target[-1]],
            labels=self.labels[target[0] : target[-1]],
            target_offsets=target - target[0],
            first_source_index=self.first_source_index + int(source[0]),
            first_target_index=self.first_target_index + int(target[0]),
        )


def micro_batch_edges(rows: np.ndarray, total_rows: int, replica: int, replicas: int, micro_batches: int) -> np.ndarray:
    """The example at which each of a replica's micro-batches starts, and where the last one ends.

    `rows` counts the batch's rows before each example and after the last. It may cover only the examples around the
    replica's own. Micro-batches get near-equal numbers of rows, and may be empty.
    """
    numbers = replica * micro_batches + np.arange(micro_batches + 1)
    middles = (rows[:-1] + rows[1:]) / 2
    return np.searchsorted(middles, total_rows * numbers / (replicas * micro_batches))
