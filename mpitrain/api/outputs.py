"""Where a stream's lines of output go. Rank 0 alone writes."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from xopen import xopen

from mpitrain.comm import Communicator
from mpitrain.decode.remarks import RemarkCounts
from mpitrain.errors import unwritable_output
from mpitrain.system.files import discard, is_stream, replacing, write_whole
from mpitrain.system.hashing import stable_hash

COMPRESSIONS = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}
Write = Callable[[str], object]


def are_files(comm: Communicator, paths: Iterable[str]) -> bool:
    """Collective. If not, there is a pipe or a terminal, which cannot be read again and may keep rank 0 waiting."""
    return comm.ask_root(lambda: not any(path == "-" or is_stream(path) for path in paths))


def write_standard_output(text: str) -> None:
    """Past Python's buffer, which would try what failed again at exit."""
    try:
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            output.write(text.encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise unwritable_output(error) from error


@contextlib.contextmanager
def open_output(output: str) -> Iterator[Write]:
    """A file is compressed as its name says, and gets that name only when it is whole."""
    if output == "-":
        yield write_standard_output
        return
    compression = COMPRESSIONS.get(Path(output).suffix.lower())
    with replacing(output) as file, contextlib.ExitStack() as stack:
        if compression:
            file = stack.enter_context(xopen(file, "wb", format=compression, threads=0))
        yield lambda text: file.write(text.encode())


class Blocks:
    """The finished blocks of an output, in a hidden folder beside it, from which a stopped job continues.

    The folder's name holds a digest of the input, model and settings, so a job that differs neither uses nor harms
    it. Each block is a file that is whole or absent, named after its first line, so no kill or second job spoils one.
    """

    def __init__(self, output: str, digest: str) -> None:
        self.output = Path(os.path.realpath(output))
        self.stem = f".{self.output.name[:48]}.{stable_hash(self.output.name):016x}"
        self.folder = self.output.with_name(f"{self.stem}.{digest[:16]}.unfinished")

    def others(self) -> list[Path]:
        """What jobs with another digest left for this output."""
        return [
            path for path in self.output.parent.glob(glob.escape(self.stem) + ".*.unfinished") if path != self.folder
        ]

    def read(self) -> Iterator[tuple[str, RemarkCounts]]:
        """Each block's text, and the tally up to its end."""
        first = 0
        while (path := self.folder / f"{first}.json").exists():
            block = json.loads(path.read_bytes())
            tally = RemarkCounts(**block["tally"])
            yield block["text"], tally
            first = tally.lines

    def add(self, first: int, text: str, tally: RemarkCounts) -> None:
        block = {"text": text, "tally": dataclasses.asdict(tally)}
        write_whole(self.folder / f"{first}.json", json.dumps(block).encode())

    def discard(self) -> None:
        for folder in (self.folder, *self.others()):
            discard(folder)
