"""Encodes a split into each rank's own temporary file, and hands it out once its place in the corpus is known."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpitrain.data.prepare.blocks import TOKENS, UNKNOWN_TOKENS, RecordBlock, Records
from mpitrain.data.prepare.duplicates import ValidationKeys
from mpitrain.data.prepare.encoding import Encoder
from mpitrain.data.prepare.pool import Sharded, WorkerPool
from mpitrain.data.tally import Tally
from mpitrain.storage import Piece
from mpitrain.system.files import writing

BINS = 48
"""Bin k of a histogram counts the lengths above 2^(k-1) and up to 2^k."""


class Spill:
    """A nameless file of objects, so that even a kill leaves nothing. Failures are reported against `out`."""

    def __init__(self, folder: Path, out: Path) -> None:
        self._out = out
        with writing(out):
            self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def add(self, item: object) -> None:
        data = memoryview(pickle.dumps(item))
        with writing(self._out):
            while data:
                data = data[self.file.write(data) :]

    def items(self, start: int) -> Iterator[Any]:
        self.file.seek(start)
        while True:
            yield pickle.load(self.file)


class _Report(NamedTuple):
    """What the root learns of a block."""

    sizes: list[int]
    """Its elements of each dataset."""
    totals: list[int]
    """What it adds to each dataset of offsets; 0 for the others."""
    longest: int
    target_tokens: int
    opens: bool
    closes: bool
    dropped: Tally
    notes: Tally


@dataclass(frozen=True)
class SplitSummary:
    sizes: dict[str, int]
    count: int
    longest: int
    target_tokens: int
    dropped: Tally
    histograms: list[dict[str, int]]
    """For each side: from a power of two to the number of lengths up to it and above half of it."""
    notes: Tally
    amounts: Counter[tuple[str, int]]

    @property
    def is_all_in_validation(self) -> bool:
        return "in_validation" in self.dropped.counts and not self.amounts[TOKENS, 0]

    def report(self) -> list[str]:
        lines = [
            f"dropped, {reason.replace('_', ' ')}: {count:,}, such as {self.dropped.examples[reason]}"
            for reason, count in self.dropped.counts.items()
        ]
        lines += self.notes.report()
        unknown, tokens = (self.amounts[what, 0] + self.amounts[what, 1] for what in (UNKNOWN_TOKENS, TOKENS))
        if unknown:
            lines.append(f"unknown tokens, whose text is lost: {unknown:,} of {tokens:,} ({unknown / tokens:.2%})")
        return lines


def _histogram(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    return np.bincount(np.searchsorted(1 << np.arange(BINS), lengths), minlength=BINS)


class EncodedSplit:
    def __init__(
        self,
        pool: WorkerPool,
        split: str,
        blocks: Sharded[RecordBlock],
        encoder: Encoder,
        spill: Spill,
        held_out: ValidationKeys | None = None,
    ) -> None:
        """Collective."""
        self._split = split
        self._encoder = encoder
        self._spill = spill
        self._spill_start = spill.file.tell()
        self._held_out = held_out
        self._amounts = Counter[tuple[str, int]]()
        self._is_root = pool.comm.rank == 0
        self._types = encoder.datasets(split)
        self._histograms = np.zeros((len(encoder.frames), BINS), np.int64)
        reports = pool.gather(pool.map(f"encoding {split}", blocks, self._encode))
        pool.comm.reduce(self._histograms)
        self._amounts = sum(pool.comm.gather_to_root(self._amounts) or (), Counter())
        # Int64 [blocks, 2, datasets]: each block's sizes and totals, and then those of all blocks before it.
        counts = np.array([(one.sizes, one.totals) for one in reports], np.int64).reshape(-1, 2, len(self._types))
        self._befores = pool.scatter((np.cumsum(counts, axis=0) - counts).tolist()).own
        self.summary = pool.comm.ask_root(lambda: self._summarise(reports, counts[:, 0].sum(axis=0)))

    def _encode(self, block: RecordBlock) -> _Report:
        records = Records(block)
        if self._held_out:
            self._held_out.drop_from(records)
        encoded = self._encoder.encode(records, self._split)
        records.measure(TOKENS, encoded.lengths)
        self._amounts += records.amounts
        if block.whole:
            self._histograms += [_histogram(side) for side in encoded.lengths.T]
        arrays = encoded.values | {name: ends for name, (ends, _) in encoded.counts.items()}
        self._spill.add(arrays)
        return _Report(
            sizes=[len(arrays[name]) for name in self._types],
            totals=[encoded.counts[name][1] if name in encoded.counts else 0 for name in self._types],
            longest=encoded.longest,
            target_tokens=encoded.target_tokens,
            opens=block.opens,
            closes=block.closes,
            dropped=records.dropped,
            notes=records.notes,
        )

    def _summarise(self, reports: Sequence[_Report], elements: np.ndarray) -> SplitSummary:
        sizes = dict(zip(self._types, elements.tolist(), strict=True))
        special = sum(map(len, self._encoder.frames[0]))
        histograms = self._histograms + _histogram([length - special for length in _long_documents(reports)])
        return SplitSummary(
            sizes=sizes,
            count=sizes[f"{self._split}/offsets"] // len(histograms),
            longest=max((one.longest for one in reports), default=0),
            target_tokens=sum(one.target_tokens for one in reports),
            dropped=Tally.merged(one.dropped for one in reports),
            histograms=[{str(1 << k): count for k, count in enumerate(side) if count} for side in histograms.tolist()],
            notes=Tally.merged(one.notes for one in reports),
            amounts=self._amounts,
        )

    def datasets(self) -> dict[str, tuple[tuple[int], type]]:
        """A dataset of offsets begins with a 0 that no block brings."""
        sizes = self.summary.sizes
        return {
            name: ((sizes[name] + 1 if kind is np.int64 else sizes[name],), kind) for name, kind in self._types.items()
        }

    def pieces(self) -> Iterator[Piece]:
        offsets = [name for name, kind in self._types.items() if kind is np.int64]
        if self._is_root:
            yield from ((name, (), 0, np.zeros(1, np.int64)) for name in offsets)
        for (starts, bases), arrays in zip(self._befores, self._spill.items(self._spill_start), strict=False):
            for name, start, base in zip(self._types, starts, bases, strict=True):
                if name in offsets:
                    yield name, (), start + 1, arrays[name] + base
                else:
                    yield name, (), start, arrays[name]


def _long_documents(reports: Sequence[_Report]) -> Iterator[int]:
    """The lengths of those that span blocks, with their special tokens."""
    length = 0
    for report in reports:
        length = report.target_tokens if report.opens else length + report.target_tokens
        if report.closes and not report.opens:
            yield length
