"""Encodes a split into a file for each rank, and hands the blocks out once their places in the corpus are known.

The root folds each block's report into a summary, and notes the block's place in a journal on disk. Both are
committed every few seconds, and a later start goes on from there, on any number of ranks.
"""

import contextlib
import os
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mpitrain.data.examples import ORIGINS
from mpitrain.data.prepare.blocks import TOKENS, UNKNOWN_TOKENS, RecordBlock, Records
from mpitrain.data.prepare.duplicates import ValidationKeys
from mpitrain.data.prepare.encoding import Encoded, Encoder
from mpitrain.data.prepare.pool import Series, WorkerPool
from mpitrain.data.prepare.workspace import WorkFolder
from mpitrain.data.tally import Tally
from mpitrain.stopping.monitor import Stop
from mpitrain.storage import Piece, wait_for_path
from mpitrain.system.files import writing

BINS = 48
"""Bin k of a histogram counts the lengths above 2^(k-1) and up to 2^k."""
ORIGIN_TYPES = {f"{ORIGINS}/offsets": np.int64, f"{ORIGINS}/files": np.uint32, f"{ORIGINS}/records": np.uint64}


class _Report(NamedTuple):
    """What the root learns of a block."""

    spilled: tuple[int, int]
    """The rank that wrote it, and the byte at which it did."""
    sizes: list[int]
    """Its elements of each dataset."""
    totals: list[int]
    """What it adds to each dataset of offsets; 0 for the others."""
    longest: int
    target_tokens: int
    lengths: np.ndarray
    """A histogram for each side. For a stretch of a long document, its tokens alone."""
    whole: bool
    closes: bool
    dropped: Tally
    notes: Tally
    amounts: Counter[tuple[str, int]]


def _histogram(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    return np.bincount(np.searchsorted(1 << np.arange(BINS), lengths), minlength=BINS)


@dataclass
class SplitSummary:
    """All that the root keeps of the blocks so far."""

    sizes: dict[str, int]
    totals: list[int]
    lengths: np.ndarray
    starts: int = 0
    """How often the work has been started."""
    blocks: int = 0
    longest: int = 0
    target_tokens: int = 0
    open_tokens: int = 0
    """Those of a long document that has not ended yet."""
    dropped: Tally = field(default_factory=Tally)
    notes: Tally = field(default_factory=Tally)
    amounts: Counter[tuple[str, int]] = field(default_factory=Counter)

    def add(self, report: _Report) -> None:
        self.blocks += 1
        self.sizes = {name: size + more for (name, size), more in zip(self.sizes.items(), report.sizes, strict=True)}
        self.totals = [total + more for total, more in zip(self.totals, report.totals, strict=True)]
        self.longest = max(self.longest, report.longest)
        self.target_tokens += report.target_tokens
        self.dropped = Tally.merged([self.dropped, report.dropped])
        self.notes = Tally.merged([self.notes, report.notes])
        self.amounts.update(report.amounts)
        if report.whole:
            self.lengths += report.lengths
            return
        self.open_tokens += int(report.lengths.sum())
        if report.closes:
            self.lengths += _histogram([self.open_tokens])
            self.open_tokens = 0

    @property
    def count(self) -> int:
        return int(self.lengths[0].sum())

    @property
    def histograms(self) -> list[dict[str, int]]:
        """For each side: from a power of two to the number of lengths up to it and above half of it."""
        return [{str(1 << k): count for k, count in enumerate(side) if count} for side in self.lengths.tolist()]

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


def _origins(records: Records) -> tuple[np.ndarray, np.ndarray]:
    """Runs of examples from records that follow each other: how many examples end each run, and its first record."""
    block = records.block
    numbers = records.numbers - block.first if block.whole else np.zeros(1 if block.closes else 0, np.int64)
    firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return np.append(firsts, len(numbers))[1:], block.record + numbers[firsts]


class EncodedSplit:
    def __init__(
        self,
        pool: WorkerPool,
        workspace: WorkFolder,
        split: str,
        blocks: Series[RecordBlock],
        encoder: Encoder,
        held_out: ValidationKeys | None = None,
    ) -> None:
        """Collective."""
        self._pool = pool
        self._workspace = workspace
        self._split = split
        self._name = f"{split}-checked" if held_out else split
        self._encoder = encoder
        self._held_out = held_out
        self._types = encoder.datasets(split) | (ORIGIN_TYPES if split == "train" else {})
        self._journal = workspace.path / f"{self._name}.journal"
        self._row_bytes = 8 * (3 + 2 * len(self._types))
        """A block's row: the start, rank and byte of its spill, then the sizes and totals of all blocks before it."""
        self.summary = pool.comm.ask_root(self._resume)
        if self.summary.blocks < blocks.count:
            self._encode_all(blocks)
            self.summary = pool.comm.broadcast_object(self.summary)

    def _resume(self) -> SplitSummary:
        lengths = np.zeros((len(self._encoder.frames), BINS), np.int64)
        empty = SplitSummary(dict.fromkeys(self._types, 0), [0] * len(self._types), lengths)
        summary = self._workspace.recall(self._name) or empty
        summary.starts += 1
        if summary.blocks:
            self._pool.console.say(f"{self._split}: going on after {summary.blocks:,} finished blocks")
        with writing(self._workspace.out), self._journal.open("ab") as journal:
            journal.truncate(summary.blocks * self._row_bytes)
        return summary

    def _spill(self, start: int, rank: int) -> Path:
        return self._workspace.path / f"{self._name}-{start}-{rank}.spill"

    def _encode_all(self, blocks: Series[RecordBlock]) -> None:
        pool, summary = self._pool, self.summary
        with contextlib.ExitStack() as stack:
            with pool.comm.together(), writing(self._workspace.out):
                # Unbuffered, so that closing them after a failure writes nothing more.
                files = [stack.enter_context(self._spill(summary.starts, pool.comm.rank).open("wb", buffering=0))]
                if pool.comm.rank == 0:
                    files.append(stack.enter_context(self._journal.open("ab", buffering=0)))
            first = summary.blocks
            title = f"encoding {self._split}"
            try:
                for reports in pool.rounds(title, blocks, lambda block: self._encode(block, files[0]), first):
                    with pool.comm.together():
                        self._note(reports, files[-1])
                    if pool.monitor and pool.monitor.save_is_due:
                        with pool.monitor.saving():
                            self._commit(files)
            except Stop:
                if pool.comm.broadcast_object(summary.blocks > first):
                    self._commit(files)
                raise
            self._commit(files)

    def _append(self, file: BinaryIO, data: bytes) -> None:
        rest = memoryview(data)
        with writing(self._workspace.out):
            while rest:
                rest = rest[file.write(rest) :]

    def _note(self, reports: Sequence[_Report], journal: BinaryIO) -> None:
        rows = []
        for report in reports:
            rows.append([self.summary.starts, *report.spilled, *self.summary.sizes.values(), *self.summary.totals])
            self.summary.add(report)
        self._append(journal, np.array(rows, np.int64).tobytes())

    def _commit(self, files: Sequence[BinaryIO]) -> None:
        comm = self._pool.comm
        with comm.together(), comm.working("saving the finished blocks"), writing(self._workspace.out):
            for file in files:
                os.fsync(file.fileno())
        comm.ask_root(lambda: self._workspace.keep(self._name, self.summary))

    def _encoded(self, block: RecordBlock) -> tuple[Records, Encoded]:
        records = Records(block)
        if self._held_out:
            self._held_out.drop_from(records)
        encoded = self._encoder.encode(records, self._split)
        if self._split == "train":
            ends, firsts = _origins(records)
            encoded.counts[f"{ORIGINS}/offsets"] = ends, int(ends.max(initial=0))
            encoded.values[f"{ORIGINS}/files"] = np.full(len(ends), block.file, np.uint32)
            encoded.values[f"{ORIGINS}/records"] = firsts.astype(np.uint64)
        return records, encoded

    def _encode(self, block: RecordBlock, spill: BinaryIO) -> _Report:
        records, encoded = self._encoded(block)
        records.measure(TOKENS, encoded.lengths)
        arrays = encoded.arrays()
        offset = spill.tell()
        self._append(spill, pickle.dumps(block if block.holds_ids else arrays))  # Ids are as quickly read again.
        return _Report(
            spilled=(self._pool.comm.rank, offset),
            sizes=[len(arrays[name]) for name in self._types],
            totals=[encoded.counts[name][1] if name in encoded.counts else 0 for name in self._types],
            longest=encoded.longest,
            target_tokens=encoded.target_tokens,
            lengths=np.stack([_histogram(side) for side in encoded.lengths.T]) if block.whole else encoded.lengths,
            whole=block.whole,
            closes=block.closes,
            dropped=records.dropped,
            notes=records.notes,
            amounts=records.amounts,
        )

    def datasets(self) -> dict[str, tuple[tuple[int], type]]:
        """A dataset of offsets begins with a 0 that no block brings."""
        sizes = self.summary.sizes
        return {
            name: ((sizes[name] + 1 if kind is np.int64 else sizes[name],), kind) for name, kind in self._types.items()
        }

    def pieces(self) -> Iterator[Piece]:
        """This rank's. With as many ranks as wrote them, those are the blocks of its own file."""
        comm = self._pool.comm
        offsets = [name for name, kind in self._types.items() if kind is np.int64]
        if comm.rank == 0:
            yield from ((name, (), 0, np.zeros(1, np.int64)) for name in offsets)
        for arrays, starts, bases in self._own_blocks():
            for name, start, base in zip(self._types, starts, bases, strict=True):
                if name in offsets:
                    yield name, (), start + 1, arrays[name] + base
                else:
                    yield name, (), start, arrays[name]

    def _own_blocks(self) -> Iterator[tuple[dict[str, Any], list[int], list[int]]]:
        comm = self._pool.comm
        own = range(comm.rank, self.summary.blocks, comm.size)
        if not own:
            return
        wait_for_path(self._journal)
        with self._journal.open("rb", buffering=0) as journal, contextlib.ExitStack() as open_spill:
            last = None
            for block in own:
                row = os.pread(journal.fileno(), self._row_bytes, block * self._row_bytes)
                start, rank, offset, *befores = np.frombuffer(row, np.int64).tolist()
                if last != (start, rank):
                    last = (start, rank)
                    open_spill.close()
                    wait_for_path(self._spill(start, rank))
                    spill = open_spill.enter_context(self._spill(start, rank).open("rb"))
                spill.seek(offset)
                spilled = pickle.load(spill)
                arrays = self._encoded(spilled)[1].arrays() if isinstance(spilled, RecordBlock) else spilled
                yield arrays, befores[: len(self._types)], befores[len(self._types) :]
