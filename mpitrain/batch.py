"""Tokenised examples, packed end to end: what the data pipeline hands to the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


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

    source: np.ndarray
    """What the encoder reads, end marks included."""
    source_offsets: np.ndarray
    inputs: np.ndarray
    """What the decoder reads."""
    labels: np.ndarray
    """What the decoder must predict at each row of `inputs`."""
    target_offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.target_offsets) - 1

    def cut(self, start: int, stop: int) -> Batch:
        source, target = self.source_offsets[start : stop + 1], self.target_offsets[start : stop + 1]
        rows = slice(target[0], target[-1])
        sources = self.source[source[0] : source[-1]]
        return Batch(sources, source - source[0], self.inputs[rows], self.labels[rows], target - target[0])
