"""Users' files as lines of text, whatever their compression, encoding and line ends."""

import codecs
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from xopen import xopen

from mpitrain.data.formats.limits import LINE_LIMIT, too_long
from mpitrain.errors import InputError
from mpitrain.system import files, text

READ_BYTES = LINE_LIMIT
"""No more than the shortest limit, so that a line that passes it always crosses from one block into the next."""
COLUMNAR = rb"PAR1\x15|ARROW1\0\0|\xff\xff\xff\xff"
"""How Parquet, an Arrow file and an Arrow stream begin."""
TOKEN_IDS = "binary, not text. If it holds token ids, `prepare --tokens` reads it"
NOT_TEXT = (
    (rb"\x93NUMPY|MMIDIDX\0", TOKEN_IDS),
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", "a zip archive or a spreadsheet: unpack it, or save it as CSV UTF-8"),
    (rb"(?s).{257}ustar(\0|  \0)", "a tar archive: unpack it"),
    (rb"\x89HDF", "an HDF5 file, not text"),
    (rb"%PDF-\d", "a PDF file: extract its text"),
    (rb"version \S+git-lfs\S+\r?\noid ", "only a Git LFS pointer: fetch its content with `git lfs pull`"),
)


def is_stream(name: str) -> bool:
    return name == "-" or files.is_stream(name)


def suffix_of(name: str) -> str:
    """In lower case, and below any suffix of compression."""
    return Path(re.sub(r"\.(gz|xz|bz2|zst|zstd)$", "", name.lower())).suffix


def decode(data: bytes, name: str, first_line: int) -> str:
    """Part of a UTF-8 file. Byte-order marks go, wherever `cat` has left them, and CRLF becomes LF."""
    decoded = text.decode(codecs.BOM_UTF8 + data, name, first_line)
    for found, meant in (("\ufeff", ""), ("\r\n", "\n")):
        if found[0] in decoded:  # This is far quicker than a `replace` that finds nothing.
            decoded = decoded.replace(found, meant)
    return decoded


def decode_lines(data: bytes, name: str, first_line: int) -> list[str]:
    """Only LF ends a line: not a lone CR, U+0085 or U+2028, as they do for `str.splitlines`."""
    if data and not data.endswith(b"\n"):
        data += b"\n"
    return decode(data, name, first_line).split("\n")[:-1]


def _ends_lines_in_cr(head: str, suffix: str) -> bool:
    """As a spreadsheet on a Mac may, which still breaks a line within a cell by LF."""
    body = head.rstrip("\r\n")
    if "\n" not in body:
        return body.count("\r") > head.endswith("\n")
    is_table = suffix in (".csv", ".tsv")
    return is_table and "\r" in body.partition("\n")[0] and "\r\n" not in head and not head.endswith("\n")


class InputFile:
    """An open input, to be read once. `head` shows its beginning beforehand."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == "-" else path
        self.suffix = suffix_of(path)
        self.in_place = not is_stream(path)
        """Whether the file on disk holds the very bytes of `blocks`, so that any rank can read any part."""
        self._rest = self._unpacked()
        self._first = next(self._rest, b"")
        self.is_columnar = bool(re.match(COLUMNAR, self._first))
        for signature, what in NOT_TEXT:
            if re.match(signature, self._first):
                raise InputError(f"{self.name} is {what}")
        if not self.is_columnar and self.suffix in (".bin", ".npy") and b"\0" in self._first:
            raise InputError(f"{self.name} is {TOKEN_IDS}")
        head = "" if self.is_columnar else next(text.decode_blocks([self._first], self.name), "")
        self._line_end = "\r" if _ends_lines_in_cr(head, self.suffix) else "\n"
        head = head.replace(self._line_end, "\n")
        self.in_place &= self._first.removeprefix(codecs.BOM_UTF8).startswith(head.encode())
        self.head = head.replace("\ufeff", "")

    def _unpacked(self) -> Iterator[bytes]:
        try:
            with contextlib.ExitStack() as stack:
                if self.path == "-":
                    raw = sys.stdin.buffer
                else:  # Opened by descriptor, it has no name, so xopen goes by its content.
                    raw = stack.enter_context(open(os.open(self.path, os.O_RDONLY), "rb"))
                # A zstd file may begin with a skippable frame, which only its name tells from other data.
                stream = xopen(raw, "rb", threads=0, format="zst" if self.path.endswith((".zst", ".zstd")) else None)
                self.in_place &= stream is raw
                yield from iter(lambda: stream.read(READ_BYTES), b"")
        except FileNotFoundError:
            raise InputError(f"{self.name} does not exist") from None
        except Exception as error:  # Each decompressor has exceptions of its own.
            reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error}); fetch it again"
            raise InputError(f"cannot read {self.name}: {reason}") from None

    def blocks(self, limit: int | None = None) -> Iterator[bytes]:
        """The file as UTF-8. A line of more than `limit` bytes is refused as soon as it is met."""
        blocks = self._recoded()
        if limit is None:
            yield from blocks
            return
        line = 1
        open_bytes = 0
        for block in blocks:
            end = block.find(b"\n")
            open_bytes += len(block) if end < 0 else end
            if open_bytes > limit:
                raise too_long(f"{self.name}, line {line}", limit)
            if end >= 0:
                open_bytes = len(block) - block.rfind(b"\n") - 1
                line += block.count(b"\n")
            yield block

    def _recoded(self) -> Iterator[bytes]:
        for data in map(str.encode, self.texts()):
            yield from (data[start : start + READ_BYTES] for start in range(0, len(data), READ_BYTES))

    def texts(self) -> Iterator[str]:
        """The file as text, in blocks that may end anywhere."""
        texts = text.decode_blocks(itertools.chain([self._first], self._rest), self.name)
        return (one.replace(self._line_end, "\n") for one in texts)

    def lines(self, limit: int) -> Iterator[str]:
        line = 1
        pending: list[bytes] = []
        for block in self.blocks(limit):
            whole, end, rest = block.rpartition(b"\n")
            if end:
                lines = decode_lines(b"".join([*pending, whole, end]), self.name, line)
                line += len(lines)
                pending = []
                yield from lines
            pending.append(rest)
        yield from decode_lines(b"".join(pending).removesuffix(codecs.BOM_UTF8), self.name, line)

    def first_lines(self, count: int) -> list[str]:
        """Whole lines of the head, for telling the format."""
        lines = self.head.replace("\r\n", "\n").split("\n", count)
        return lines[:-1] if len(lines) > count or len(self._first) == READ_BYTES else lines
