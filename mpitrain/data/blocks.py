"""An index of a plain UTF-8 file by blocks, with which any rank can read any range of its lines.

The blocks have a fixed size, so no result depends on how many ranks share them.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.data.files import LINE_LIMIT, decode, decode_lines, too_long
from mpitrain.data.team import Team
from mpitrain.errors import InputError

BLOCK = 1 << 18
# Where running text is cut, from best to worst: before a lone space, before a line end, between characters.
CUTS = (rb"(?<=\S) (?=\S)", rb"(?<=\S)\r?\n", rb"(?<=[^\r])[^\x80-\xbf]")
CUT_REACH = 4096


@dataclass(frozen=True)
class PlainFile:
    name: str
    """What the user calls it; `path` may be an unpacked copy."""
    path: Path
    size: int
    limited: bool
    """Whether its lines are held to the limit."""

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)

    def changed(self) -> InputError:
        return InputError(f"{self.name} changed while it was read: run the command again when it is complete")

    def read(self, start: int, stop: int) -> bytes:
        start, stop = max(start, 0), min(stop, self.size)
        with self.path.open("rb") as file:
            file.seek(start)
            data = file.read(max(stop - start, 0))
        if len(data) < stop - start:
            raise self.changed()
        return data

    def scan(self, block: int) -> tuple[int, int]:
        """A block's number of line ends, and its hash."""
        start = block * BLOCK
        data = self.read(start, start + BLOCK)
        ends = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        if self.limited and not ends:  # every line above the limit covers a whole block
            before = self.read(start - LINE_LIMIT, start).rpartition(b"\n")[2]
            after = self.read(start, start + LINE_LIMIT + 1).partition(b"\n")[0]
            if len(before) + len(after) > LINE_LIMIT:
                earlier = (self.read(at, at + BLOCK).count(b"\n") for at in range(0, start, BLOCK))
                raise too_long(self.name, 1 + sum(earlier))
        return int(ends), int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


class IndexedFile:
    def __init__(self, file: PlainFile, scans: np.ndarray) -> None:
        self.file, self.name = file, file.name
        self.digest = hashlib.sha256(scans.tobytes()).hexdigest()
        self._ends_before = offsets_of(scans[:, 0])
        self.count = int(self._ends_before[-1]) + (file.read(file.size - 1, file.size) not in (b"", b"\n"))

    def spans(self) -> list[range]:
        """The lines that end in each block, for the blocks that have any."""
        edges = np.unique(np.append(self._ends_before, self.count)).tolist()
        return list(map(range, edges, edges[1:]))

    def _offset(self, line: int) -> int:
        if line <= 0 or line >= self.count:
            return 0 if line <= 0 else self.file.size
        block = int(np.searchsorted(self._ends_before, line)) - 1
        data = np.frombuffer(self.file.read(block * BLOCK, (block + 1) * BLOCK), np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        if len(ends) != self._ends_before[block + 1] - self._ends_before[block]:
            raise self.file.changed()
        return block * BLOCK + int(ends[line - self._ends_before[block] - 1]) + 1

    def lines(self, first: int, stop: int) -> list[str]:
        """Those of the lines from `first` (counted from 0) to before `stop` that the file has."""
        first, stop = max(first, 0), min(stop, self.count)
        if first >= stop:
            return []
        lines = decode_lines(self.file.read(self._offset(first), self._offset(stop)), self.name, first + 1)
        if len(lines) != stop - first:
            raise self.file.changed()
        return lines

    def _cut(self, block: int) -> int:
        """The first place in a block where a tokenizer would make a cut anyway."""
        start = block * BLOCK
        if not 0 < start < self.file.size:
            return min(start, self.file.size)
        window = self.file.read(start - 1, start + min(CUT_REACH, BLOCK))
        found = next(filter(None, (re.search(pattern, window) for pattern in CUTS)), None)
        return start - 1 + (found.start() if found else len(window))

    def text(self, block: int) -> str:
        """About one block of running text."""
        start = self._cut(block)
        line = 1 + int(self._ends_before[block]) + self.file.read(block * BLOCK, start).count(b"\n")
        return decode(self.file.read(start, self._cut(block + 1)), self.name, line)


def index(team: Team, files: Sequence[PlainFile]) -> list[IndexedFile]:
    blocks = [(file, block) for file in files for block in range(file.blocks)]
    scans = team.table("reading", len(blocks), 2, lambda at: blocks[at][0].scan(blocks[at][1]))
    edges = offsets_of([file.blocks for file in files])
    return [IndexedFile(file, scans[edges[at] : edges[at + 1]]) for at, file in enumerate(files)]
