"""Files of token ids: Megatron's, llm.c's, NumPy's and bare ones. docs/corpora.md gives their layouts."""

import bisect
import functools
import hashlib
import itertools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpitrain.data.formats.ids import as_text
from mpitrain.data.prepare import line_index
from mpitrain.data.prepare.blocks import RecordBlock
from mpitrain.data.prepare.line_index import PlainFile, Scan
from mpitrain.data.tally import Tally
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError

TOKEN_TYPES = {"uint16": "<u2", "uint32": "<u4"}
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".txt", ".gz", ".xz", ".bz2", ".zst")
MEGATRON = struct.Struct("<9sQBQQ")
"""The mark, the version, the type, and the numbers of sequences and of documents' edges."""
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
LLM_C_HEADER = 1024
CHECKED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class MegatronIndex:
    path: Path
    sequences: int
    edges: int

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sequence's length and byte offset, and the sequences at which documents start and end."""
        data = np.memmap(self.path, np.uint8, "r", MEGATRON.size).view(np.ndarray)
        lengths, pointers, edges = np.split(data, [4 * self.sequences, 12 * self.sequences])
        return lengths.view("<i4"), pointers.view("<i8"), edges.view("<i8")

    def check(self, itemsize: int, data: Path) -> None:
        lengths, pointers, edges = self.arrays()
        expected = 0
        for first in range(0, self.sequences, CHECKED_AT_ONCE):
            sizes = lengths[first : first + CHECKED_AT_ONCE].astype(np.int64) * itemsize
            starts = expected + np.cumsum(sizes) - sizes
            if len(wrong := np.flatnonzero((sizes < 0) | (starts != pointers[first : first + CHECKED_AT_ONCE]))):
                raise InputError(
                    f"{self.path}, sequence {first + wrong[0] + 1}: the index's lengths and offsets disagree"
                )
            expected += int(sizes.sum())
        if expected != (size := data.stat().st_size):
            raise InputError(
                f"{data} has {size:,} bytes, but its index {self.path} describes {expected:,}: one is cut short"
            )
        parts = (edges[first : first + CHECKED_AT_ONCE + 1] for first in range(0, self.edges, CHECKED_AT_ONCE))
        if (
            not self.edges
            or (edges[0], edges[-1]) != (0, self.sequences)
            or any((np.diff(part) < 0).any() for part in parts)
        ):
            raise InputError(f"{self.path}: the index's documents do not cover its sequences in order")

    def ends(self, start: int, stop: int) -> np.ndarray:
        """The bytes after `start` and up to `stop` at which a document ends, but for the last."""
        _, pointers, edges = self.arrays()
        # np.searchsorted would copy these whole, since they are not aligned.
        first, last = (bisect.bisect_left(edges, bisect.bisect_right(pointers, at)) for at in (start, stop))
        return pointers[edges[first:last]]


@dataclass(frozen=True)
class TokenFile:
    """Places in it count ids. Without an index, a document is what lies between start and end tokens."""

    data: PlainFile
    header_bytes: int
    dtype: np.dtype
    size: int
    separators: tuple[int, int]
    vocabulary_size: int
    index: MegatronIndex | None
    description: str
    line_limit = None

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def block(self) -> int:
        """Ids take little work, so a block has many."""
        return 4 * line_index.BLOCK

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block)

    def _ids(self, start: int, stop: int) -> np.ndarray:
        first, last = (self.header_bytes + min(at, self.size) * self.dtype.itemsize for at in (start, stop))
        return np.frombuffer(self.data.read(first, last), self.dtype)

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """These ids, and the places among and right after them at which a document ends."""
        ids = self._ids(start, stop + 1)
        if self.index:
            ends = self.index.ends(start * self.dtype.itemsize, stop * self.dtype.itemsize) // self.dtype.itemsize
            return ids[: stop - start], np.append(ends[ends < self.size], [stop] * (stop == self.size)).astype(np.int64)
        separates = (ids == self.separators[0]) | (ids == self.separators[1])
        if stop == self.size:
            separates = np.append(separates, True)
        return ids[: stop - start], start + 1 + np.flatnonzero(separates[1:] & ~separates[:-1])

    def scan(self, block: int) -> Scan:
        start = block * self.block
        ids, ends = self._read(start, min(start + self.block, self.size))
        if ids.min() < 0 or ids.max() >= self.vocabulary_size:
            at = int(np.flatnonzero((ids < 0) | (ids >= self.vocabulary_size))[0])
            raise InputError(
                f"{self.name}, token {start + at + 1:,}: the id {ids[at]} is outside the vocabulary of "
                f"{self.vocabulary_size:,}. Check --vocab, and for bare ids --token-type."
            )
        digest = hashlib.sha256(ids.data)
        digest.update(ends.tobytes())
        number = int.from_bytes(digest.digest()[:8], "little", signed=True)
        return Scan(len(ends), number, int(ends[0]), int(ends[-1])) if len(ends) else Scan(0, number, -1, -1)

    def documents(self, start: int, stop: int, tally: Tally) -> list[str]:
        ids, ends = self._read(start, stop)
        text = as_text(ids)
        separators = as_text(np.array(self.separators))
        return [text[first:last].strip(separators) for first, last in itertools.pairwise([0, *(ends - start).tolist()])]

    def stretch(self, start: int, stop: int, opens: bool, closes: bool, tally: Tally) -> list[str]:
        text = as_text(self._ids(start, stop))
        separators = as_text(np.array(self.separators))
        text = text.lstrip(separators) if opens else text
        return [text.rstrip(separators) if closes else text]

    def record_blocks(self, scans: np.ndarray, corpus: int) -> Iterator[RecordBlock]:
        """The documents that end in each block. One of over two blocks is cut into stretches."""
        block = functools.partial(RecordBlock, names=[f"{self.name}, document"], corpus=corpus, holds_ids=True)
        start = 0
        number = 1
        for count, _, first_end, last_end in map(np.ndarray.tolist, scans):
            if count and first_end - start > 2 * self.block:
                for at in range(start, first_end, self.block):
                    stop = min(at + self.block, first_end)
                    edges = {"opens": at == start, "closes": stop == first_end}
                    read = functools.partial(self.stretch, at, stop, *edges.values())
                    yield block(read=read, first=number, record=number, opens=edges["opens"], closes=edges["closes"])
                start, number, count = first_end, number + 1, count - 1
            if count:
                yield block(read=functools.partial(self.documents, start, last_end), first=number, record=number)
                start, number = last_end, number + count


def _megatron(index_path: Path, data: Path) -> tuple[str, MegatronIndex]:
    with index_path.open("rb") as file:
        mark, version, kind, sequences, edges = MEGATRON.unpack(file.read(MEGATRON.size).ljust(MEGATRON.size))
    if (mark, version) != (b"MMIDIDX\0\0", 1) or kind not in MEGATRON_TYPES:
        raise InputError(f"{index_path} is not version 1 of Megatron's index, for whole numbers")
    if index_path.stat().st_size != MEGATRON.size + 12 * sequences + 8 * edges or not edges:
        raise InputError(f"{index_path} is cut short, or holds more than an index of {sequences:,} sequences of text")
    index = MegatronIndex(index_path, sequences, edges)
    index.check(np.dtype(MEGATRON_TYPES[kind]).itemsize, data)
    return MEGATRON_TYPES[kind], index


def _numpy(path: Path) -> tuple[int, np.dtype, int]:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is cut short, or no plain NumPy array: {error}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(f"{path} holds {array.dtype}, and token ids are whole numbers, row by row")
    return array.offset, array.dtype, array.size


def open_tokens(name: str, vocabulary: Vocabulary, token_type: str | None) -> TokenFile | None:
    """None for a file of records, such as JSON Lines."""
    path = Path(name)
    if path.suffix.lower() in TEXT_SUFFIXES or not path.is_file():
        return None
    data = PlainFile(name, path, os.path.getsize(name), None)
    head = data.read(0, LLM_C_HEADER)
    mark, version, count = struct.unpack("<3I", head[:12].ljust(12))
    index = None
    offset = 0
    dtype: str | np.dtype
    if path.suffix == ".bin" and path.with_suffix(".idx").exists():
        dtype, index = _megatron(path.with_suffix(".idx"), path)
        description, count = "Megatron's tokens", data.size // np.dtype(dtype).itemsize
    elif head.startswith(b"\x93NUMPY"):
        description, (offset, dtype, count) = "NumPy's array of tokens", _numpy(path)
    elif mark in dict(LLM_C_TYPES.keys()):
        if (mark, version) not in LLM_C_TYPES:
            raise InputError(f"{name} begins as llm.c's shards do, but has the unknown version {version}")
        description, offset, dtype = "llm.c's tokens", LLM_C_HEADER, LLM_C_TYPES[mark, version]
    elif token_type:
        description, dtype = f"bare ids of {token_type}", TOKEN_TYPES[token_type]
        count = -(-data.size // np.dtype(dtype).itemsize)
        if token_type == "uint16" and len(head) == LLM_C_HEADER and not np.frombuffer(head, dtype)[1::2].any():
            raise InputError(f"{name}: every other id is 0, so these seem to be of --token-type uint32")
    else:
        raise InputError(
            f"{name} has no header, and no .idx beside it. For bare ids, give --token-type uint16 or uint32."
        )
    if (size := offset + count * np.dtype(dtype).itemsize) != data.size:
        raise InputError(
            f"{name} has {data.size:,} bytes, where {count:,} ids take {size:,}: it is cut short or damaged"
        )
    separators = (vocabulary.start_id, vocabulary.end_id)
    return TokenFile(data, offset, np.dtype(dtype), count, separators, vocabulary.size, index, description)
