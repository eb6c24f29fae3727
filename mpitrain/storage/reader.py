"""Reads stored files. It needs no MPI, and holds the file open, so that renaming another over it harms no reader.

Nothing is memory-mapped: a mapped file that is overwritten kills its reader with a bus error, where a read can be
checked afterwards.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from mpitrain import comm as communication
from mpitrain.errors import InputError, MpitrainError
from mpitrain.storage import blocks, skeleton
from mpitrain.storage.boxes import MASK, Box, Rectangle, Shape, bounds, rectangles, stretches

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

STEP_BYTES = 1 << 20
BLOCKS_A_TIME = 4096
SMALL_BYTES = 64 << 20
"""A file of this size is verified in a moment."""
READ_AHEAD_BYTES = 128 << 10
"""Linux cuts a request to read ahead down to the device's window, which is this by default."""


class MissingError(InputError):
    """There is no file of that name."""


class DamagedError(InputError):
    """A stored file is truncated or corrupt."""


class ChangedError(MpitrainError):
    """A stored file was overwritten while it was open."""


class StoredFile:
    def __init__(self, path: Path, stream: BinaryIO, index: skeleton.Index, status: os.stat_result) -> None:
        """`status` is from before `index` was read or confirmed."""
        header = index.header
        self.path, self.kind, self.version = path, header.kind, header.version
        self.attributes, self.datasets = header.attributes, header.datasets
        self._index, self._stream, self._status = index, stream, status
        self.touched = False
        """Whether its time of change has moved since it was verified. `touch` does that, and so does an edit."""
        self._has_moved = False
        self._blocks = blocks.cut(self.datasets, header.block_bytes or blocks.BLOCK_BYTES)
        self._forget_checks()
        self.close = weakref.finalize(self, stream.close)

    def __enter__(self) -> StoredFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def blob(self, name: str) -> bytes:
        return self._index.header.blobs[name]

    def take_blob(self, name: str) -> bytes:
        """Gives it once, and so frees its memory."""
        return self._index.header.blobs.pop(name)

    def read(self, name: str, box: Any = ()) -> np.ndarray:
        """A copy of one box of a dataset, such as `np.s_[10:20, 0]`; by default, of all of it."""
        if name not in self.datasets:
            raise InputError(f"{self.path} has no dataset {name!r}")
        shape, dtype = self.datasets[name]
        box, kept_axes = _as_box(shape, box)
        lengths = [len(axis) for axis in bounds(shape, box)]
        out = np.empty([lengths[axis] for axis in kept_axes], dtype)
        rest = out.reshape(-1)
        for part in rectangles(shape, box, 0, out.size, 16 * STEP_BYTES // dtype.itemsize):
            self._read_into(rest[: part.size], name, part)
            self._check(name, *part.runs())
            rest = rest[part.size :]
        return out

    def gather(self, name: str, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Many short runs of a flat dataset, joined."""
        (count,), dtype = self.datasets[name]
        if np.any((starts < 0) | (lengths < 0) | (starts > count - lengths)):
            self.check_unchanged()
            raise self._changed() if self.touched else DamagedError(f"{self.path} is damaged: {name} is too short")
        sizes = lengths * dtype.itemsize
        offsets = self._index.offsets[name] + starts * dtype.itemsize
        with _reading(self.path):
            data = b"".join(map(os.pread, itertools.repeat(self._stream.fileno()), sizes.tolist(), offsets.tolist()))
        self._check(name, starts, lengths)
        if len(data) != sizes.sum():
            raise DamagedError(f"{self.path} is damaged: it ends within {name}")
        return np.frombuffer(data, dtype)

    def check_unchanged(self) -> None:
        """Raises ChangedError if another file was copied over this one; sets `touched` if it may have been edited."""
        with _reading(self.path):
            status = os.fstat(self._stream.fileno())
            if (status.st_size, status.st_mtime_ns) == (self._status.st_size, self._status.st_mtime_ns):
                return
            if status.st_size != self._status.st_size or not self._index.describes(self._stream):
                raise self._changed()
        self._status = status
        self.touched = self._has_moved = True
        self._forget_checks()

    def verify_again(self, comm: Communicator) -> None:
        """Collective. For a file that some rank has found `touched`: raises ChangedError if its data differ."""
        self.touched = False
        try:
            self.verify_for_reading(comm)
        except DamagedError:
            raise self._changed() from None

    def _changed(self) -> ChangedError:
        return ChangedError(f"{self.path} was overwritten while this job was reading it")

    def read_ahead(self, memory_bytes: int = 0) -> None:
        """Asks the kernel to draw the file into its page cache, if it takes under a quarter of `memory_bytes`.

        Scattered reads from a disk or a file server take a hundred times as long as from that cache. The kernel
        fetches only the pages that it lacks, so what this node has verified is not read again.
        """
        size = self._status.st_size
        if not hasattr(os, "posix_fadvise") or size > memory_bytes / 4:
            return

        def ask() -> None:
            with contextlib.suppress(OSError, ValueError):  # The file may be closed meanwhile.
                for offset in range(0, size, READ_AHEAD_BYTES):
                    os.posix_fadvise(self._stream.fileno(), offset, READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)

        threading.Thread(target=ask, name="read ahead", daemon=True).start()

    def _read_into(self, out: np.ndarray, name: str, part: Rectangle) -> None:
        firsts, lengths = part.runs()
        data = out.view(np.uint8).data
        with _reading(self.path):
            for first, nbytes in zip(firsts.tolist(), (lengths * out.itemsize).tolist(), strict=True):
                offset = self._index.offsets[name] + first * out.itemsize
                rest, data = data[:nbytes], data[nbytes:]
                while rest:
                    count = os.preadv(self._stream.fileno(), [rest], offset)
                    if not count:
                        self.check_unchanged()
                        raise DamagedError(f"{self.path} is damaged: it ends within {name}")
                    offset += count
                    rest = rest[count:]

    def digest(self, prefix: str | tuple[str, ...] = "") -> str:
        """Identifies the names, shapes and values of the datasets whose names begin with `prefix`."""
        listed = [
            [name, shape, dtype.name, self._index.checksums[name]]
            for name, (shape, dtype) in self.datasets.items()
            if name.startswith(prefix)
        ]
        return hashlib.sha256(json.dumps(listed).encode()).hexdigest()

    def verify_for_reading(self, comm: Communicator) -> None:
        """Collective. Afterwards no read gives damaged data. A large file costs no more, unless it has no blocks."""
        if self._status.st_size <= SMALL_BYTES or not self._index.header.block_bytes:
            self.verify(comm)

    def verify(self, comm: Any = None, prefix: str = "") -> None:
        """Raises DamagedError if a checksum differs. With `comm` it is collective, and the ranks read the data once."""
        names = [name for name in self.datasets if name.startswith(prefix)]
        if comm is None:
            found = self._checksums_of_part(names, 0, 1)
        else:
            comm = communication.wrap(comm)
            with comm.together(), comm.working(f"checking {self.path}"):
                found = self._checksums_of_part(names, comm.rank, comm.size)
            comm.all_reduce(found)
        for name, checksum in zip(names, found.tolist(), strict=True):
            if checksum != self._index.checksums[name]:
                raise DamagedError(f"{self.path} is damaged: {name} fails its checksum")
        self._verified.update(names)

    def _checksums_of_part(self, names: list[str], part: int, parts: int) -> np.ndarray:
        """The datasets are cut as one series, so that a rank makes a few long reads, however many ranks there are."""
        counts = [self._blocks[name].number for name in names]
        start = sum(counts) * part // parts
        stop = sum(counts) * (part + 1) // parts
        found = []
        for name, count, first in zip(names, counts, itertools.accumulate(counts, initial=0), strict=False):
            found.append(self._checksum(name, max(start - first, 0), min(stop - first, count)))
        return np.array(found, np.uint64)

    def _forget_checks(self) -> None:
        self._verified: set[str] = set()
        self._checked = np.zeros(sum(cut.number for cut in self._blocks.values()) // 8 + 1, np.uint8)
        """A bit for each block. Its pages take no memory until they are used."""

    def _check(self, name: str, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Follows a read of these runs, so that an edit which the read has seen is seen here too."""
        self.check_unchanged()
        if name in self._verified or not self._index.header.block_bytes:
            return
        cut = self._blocks[name]
        places = cut.first + cut.holding(starts, lengths)
        places = np.unique(places[self._checked[places >> 3] >> (places & 7) & 1 == 0])
        if not places.size:
            return
        try:
            for first, count in zip(*(numbers.tolist() for numbers in stretches(places - cut.first)), strict=True):
                self._checksum(name, first, first + count)
        except DamagedError:
            if self._has_moved:
                raise self._changed() from None
            raise
        np.bitwise_or.at(self._checked, places >> 3, (1 << (places & 7)).astype(np.uint8))

    def _checksum(self, name: str, first: int, stop: int) -> int:
        """The sum over these blocks, each of which is held to the table."""
        shape, dtype = self.datasets[name]
        cut = self._blocks[name]
        total = 0
        for block in range(first, stop, BLOCKS_A_TIME):
            sums = np.zeros(min(stop - block, BLOCKS_A_TIME), np.uint64)
            start = block * cut.length
            count = min(len(sums) * cut.length, cut.elements - start)
            buffer = np.empty(min(count, STEP_BYTES // dtype.itemsize), dtype)
            for part in rectangles(shape, (), start, count, len(buffer)):
                self._read_into(buffer[: part.size], name, part)
                np.add.at(sums, part.rows * part.pitch // cut.length - block, part.row_sums(buffer[: part.size]))
            self._compare(name, block, sums)
            total += int(sums.sum())
        return total & MASK

    def _compare(self, name: str, first: int, sums: np.ndarray) -> None:
        if not self._index.header.block_bytes:
            return
        cut = self._blocks[name]
        offset = self._index.offsets[skeleton.TABLE] + 8 * (cut.first + first)
        with _reading(self.path):
            stored = os.pread(self._stream.fileno(), sums.nbytes, offset).ljust(sums.nbytes, b"\xff")
        if (wrong := np.flatnonzero(np.frombuffer(stored, "<u8") != sums)).size:
            element = (first + wrong[0]) * cut.length
            raise DamagedError(f"{self.path} is damaged: {name} fails its checksum in the block from element {element}")


def _as_box(shape: Shape, index: Any) -> tuple[Box, list[int]]:
    """A slice for each axis, and the axes that the result keeps."""
    parts = list(index) if isinstance(index, tuple) else [index]
    dots = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[dots : dots + 1] = [slice(None)] * (len(shape) - len(parts) + (dots < len(parts)))
    try:
        axes = [range(length)[part] for length, part in zip(shape, parts, strict=True)]
    except (IndexError, TypeError, ValueError):
        axes = None
    if axes is None or any(isinstance(axis, range) and axis.step != 1 for axis in axes):
        raise InputError(f"{index} is no box in a shape of {shape}: give numbers, or slices without a step")
    box = tuple(slice(axis.start, axis.stop) if isinstance(axis, range) else slice(axis, axis + 1) for axis in axes)
    return box, [at for at, axis in enumerate(axes) if isinstance(axis, range)]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingError(f"{path} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _read_index(path: Path, stream: BinaryIO, kind: str | None, newest_version: int | None) -> skeleton.Index:
    wanted = f"an mpitrain {kind or 'file'}"
    is_hdf5 = stream.read(len(skeleton.SIGNATURE)) == skeleton.SIGNATURE
    if not is_hdf5 and path.suffix == ".h5":
        raise DamagedError(f"{path} is damaged, or is not {wanted}: it does not begin as HDF5 files do")
    try:
        found = skeleton.identify(stream) if is_hdf5 else None
        if found is None:
            raise InputError(f"{path} is not {wanted}")
        found_kind, version = found
        if kind not in (None, found_kind):
            raise InputError(f"{path} is a {found_kind}, not a {kind}")
        if newest_version is not None and version > newest_version:
            raise InputError(
                f"{path} has format version {version}, and this mpitrain reads up to {newest_version}: upgrade mpitrain"
            )
        return skeleton.read(stream)
    except InputError:
        raise
    except Exception as error:  # h5py turns damage into many kinds of exception.
        raise DamagedError(f"{path} is damaged: {error}") from error


def open(
    path: str | Path, comm: Any = None, *, kind: str | None = None, newest_version: int | None = None
) -> StoredFile:
    """Checks the file's structure, attributes and blobs; its data are checked as they are read.

    With a communicator it is collective: rank 0 reads the structure, and the others confirm that they see that file.
    """
    path = Path(path)
    comm = None if comm is None else communication.wrap(comm)
    together = comm.together if comm else contextlib.nullcontext
    with contextlib.ExitStack() as on_failure:
        with together(), _reading(path):
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not an mpitrain {kind or 'file'}: it is not a file")
            stream = on_failure.enter_context(path.open("rb", buffering=0))
            status = os.fstat(stream.fileno())

        def read_index() -> skeleton.Index:
            with _reading(path):
                return _read_index(path, stream, kind, newest_version)

        index = comm.ask_root(read_index) if comm else read_index()
        with together(), _reading(path):
            if not index.describes(stream):
                raise InputError(f"the ranks differ in the content of {path}: {socket.gethostname()} has another file")
        on_failure.pop_all()
    return StoredFile(path, stream, index, status)
