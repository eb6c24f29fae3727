"""An index of a plain UTF-8 file by blocks of bytes, with which any rank can read any range of its lines.

The blocks have a fixed size, so no result depends on how many ranks share them.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.formats.files import decode, decode_lines
from mpitrain.data.formats.limits import too_long
from mpitrain.data.prepare.pool import WorkerPool
from mpitrain.errors import InputError
from mpitrain.storage import wait_for_path

BLOCK = 1 << 18
CUTS = (rb"(?<=\S) (?=\S)", rb"(?<=\S)\r?\n", rb"(?<=[^\r])[^\x80-\xbf]")
"""Where running text is cut, from best to worst: before a lone space, before a line end, between characters."""
CUT_REACH = 4096


class Scan(NamedTuple):
    """Of one block. Its first and last line ends are positions in the file, or -1."""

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


class LineIndex:
    def __init__(self, file: PlainFile, scans: Sequence[Scan]) -> None:
        self.file = file
        self.name = file.name
        counts_and_hashes = np.array([(scan.line_ends, scan.hash) for scan in scans], np.int64)
        self.digest = hashlib.sha256(counts_and_hashes.tobytes()).hexdigest()
        self._ends_before = offsets_of([scan.line_ends for scan in scans])
        self.count = 0
        line_start = 0
        for scan in scans:
            if scan.line_ends:
                self._check_length(scan.first_end - line_start)
                self.count += scan.line_ends
                line_start = scan.last_end + 1
        if line_start < file.size:
            self._check_length(file.size - line_start)
            self.count += 1

    def _check_length(self, length: int) -> None:
        """Of the next line. Only one that crosses blocks can pass a limit."""
        if self.file.line_limit is not None and length > self.file.line_limit:
            raise too_long(f"{self.name}, line {self.count + 1}", self.file.line_limit)

    def spans(self) -> list[range]:
        """The lines that end in each block, for the blocks that have any."""
        edges = np.unique(np.append(self._ends_before, self.count)).tolist()
        return list(map(range, edges, edges[1:]))

    def lines(self, first: int, stop: int) -> list[LineRange]:
        """Those of the lines from `first` to before `stop` that the file has, as one range or none."""
        lines = range(max(first, 0), min(stop, self.count))
        if not lines:
            return []
        after_first, after_last = np.searchsorted(self._ends_before, [lines.start, lines.stop]).tolist()
        blocks = range(max(after_first - 1, 0), min(after_last, self.file.blocks))
        ends = range(self._ends_before[blocks.start], self._ends_before[blocks.stop])
        return [LineRange(self.file, lines, blocks, ends)]

    def texts(self) -> list[TextRange]:
        blocks = range(max(1, self.file.blocks))
        return [TextRange(self.file, block, int(self._ends_before[block])) for block in blocks]


def index_files(pool: WorkerPool, files: Sequence[PlainFile]) -> list[LineIndex]:
    """Collective. The root gives the files, and gets their indexes."""
    blocks = pool.scatter([(file, block) for file in files for block in range(file.blocks)])
    scans = pool.gather(pool.map("reading", blocks, lambda item: item[0].scan(item[1])))
    edges = offsets_of([file.blocks for file in files])
    return pool.on_root(
        "indexing", lambda: [LineIndex(file, scans[edges[at] : edges[at + 1]]) for at, file in enumerate(files)]
    )
