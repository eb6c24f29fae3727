"""An index of a plain UTF-8 file by blocks of bytes, with which any rank can read any range of its lines.

The blocks have a fixed size, so no result depends on how many ranks share them.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.formats.files import decode, decode_lines
from mpitrain.data.formats.limits import too_long
from mpitrain.data.prepare.pool import Series, WorkerPool
from mpitrain.errors import InputError
from mpitrain.storage import wait_for_path

BLOCK = 1 << 18
CUTS = (rb"(?<=\S) (?=\S)", rb"(?<=\S)\r?\n", rb"(?<=[^\r])[^\x80-\xbf]")
"""Where running text is cut, from best to worst: before a lone space, before a line end, between characters."""
CUT_REACH = 4096
SCANS_A_ROUND = 256


class Scan(NamedTuple):
    """What one block holds. Its first and last line ends are positions in the file, or -1."""

    line_ends: int
    hash: int
    first_end: int
    last_end: int


def _line_ends(data: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


@dataclass(frozen=True)
class PlainFile:
    name: str
    """What the user calls it; `path` may be a working copy."""
    path: Path
    size: int
    line_limit: int | None

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)

    def changed(self) -> InputError:
        return InputError(f"{self.name} changed while it was read: run the command again when it is complete")

    def read(self, start: int, stop: int) -> bytes:
        count = max(min(stop, self.size) - start, 0)
        wait_for_path(self.path)
        with self.path.open("rb") as file:
            file.seek(start)
            data = file.read(count)
        if len(data) < count:
            raise self.changed()
        return data

    def scan(self, block: int) -> Scan:
        data = self.read(block * BLOCK, (block + 1) * BLOCK)
        ends = (block * BLOCK + _line_ends(data)).tolist()
        digest = int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)
        return Scan(len(ends), digest, ends[0], ends[-1]) if ends else Scan(0, digest, -1, -1)


@dataclass(frozen=True)
class LineRange:
    """Some lines of a file, and all that a rank must know to find them."""

    file: PlainFile
    lines: range
    """Counted from 0."""
    blocks: range
    ends: range
    """The numbers of the line ends that lie in those blocks."""

    def read(self) -> list[str]:
        data = self.file.read(self.blocks.start * BLOCK, self.blocks.stop * BLOCK)
        ends = _line_ends(data)
        if len(ends) != len(self.ends):
            raise self.file.changed()
        starts = np.concatenate([[0], ends + 1, [len(data)]])
        start = starts[self.lines.start - self.ends.start]
        stop = starts[self.lines.stop - self.ends.start]
        return decode_lines(data[start:stop], self.file.name, self.lines.start + 1)


@dataclass(frozen=True)
class TextRange:
    """About one block of running text."""

    file: PlainFile
    block: int
    ends_before: int

    def _cut(self, block: int) -> int:
        """The first place in a block where a tokenizer would make a cut anyway."""
        start = block * BLOCK
        if not 0 < start < self.file.size:
            return min(start, self.file.size)
        window = self.file.read(start - 1, start + min(CUT_REACH, BLOCK))
        found = next(filter(None, (re.search(pattern, window) for pattern in CUTS)), None)
        return start - 1 + (found.start() if found else len(window))

    def read(self) -> str:
        start = self._cut(self.block)
        line = 1 + self.ends_before + self.file.read(self.block * BLOCK, start).count(b"\n")
        return decode(self.file.read(start, self._cut(self.block + 1)), self.file.name, line)


class Scannable(Protocol):
    @property
    def blocks(self) -> int: ...

    def scan(self, block: int) -> Scan: ...


def digest_of(scans: np.ndarray) -> str:
    return hashlib.sha256(scans[:, :2].tobytes()).hexdigest()


class LineIndex:
    def __init__(self, file: PlainFile, scans: np.ndarray) -> None:
        """`scans` has a `Scan` in each row."""
        self.file = file
        self.name = file.name
        self._ends_before = offsets_of(scans[:, 0])
        self.count = 0
        line_start = 0
        for line_ends, _, first_end, last_end in map(np.ndarray.tolist, scans):
            if line_ends:
                self._check_length(first_end - line_start)
                self.count += line_ends
                line_start = last_end + 1
        if line_start < file.size:
            self._check_length(file.size - line_start)
            self.count += 1

    def _check_length(self, length: int) -> None:
        """Checks the next line. Only one that crosses blocks can pass a limit."""
        if self.file.line_limit is not None and length > self.file.line_limit:
            raise too_long(f"{self.name}, line {self.count + 1}", self.file.line_limit)

    def spans(self) -> Iterator[range]:
        """The lines that end in each block, for the blocks that have any."""
        edges = itertools.chain(map(int, self._ends_before), [self.count])
        return filter(None, itertools.starmap(range, itertools.pairwise(edges)))

    def lines(self, first: int, stop: int) -> list[LineRange]:
        """Those of the lines from `first` to before `stop` that the file has, as one range or none."""
        lines = range(max(first, 0), min(stop, self.count))
        if not lines:
            return []
        after_first, after_last = np.searchsorted(self._ends_before, [lines.start, lines.stop]).tolist()
        blocks = range(max(after_first - 1, 0), min(after_last, self.file.blocks))
        ends = range(self._ends_before[blocks.start], self._ends_before[blocks.stop])
        return [LineRange(self.file, lines, blocks, ends)]

    def texts(self) -> Iterator[TextRange]:
        blocks = range(max(1, self.file.blocks))
        return (TextRange(self.file, block, int(self._ends_before[block])) for block in blocks)


def scan_files(pool: WorkerPool, files: Sequence[Scannable]) -> list[np.ndarray]:
    """Collective. The root gives the files, and gets int64 [blocks, 4] for each: 32 bytes for a block."""
    count = pool.comm.broadcast_object(sum(file.blocks for file in files))
    blocks = Series(count, lambda: ((file, block) for file in files for block in range(file.blocks)))
    scans = np.fromiter(pool.map("reading", blocks, lambda item: item[0].scan(item[1]), SCANS_A_ROUND), (np.int64, 4))
    return np.split(scans, offsets_of([file.blocks for file in files])[1:])[:-1]
