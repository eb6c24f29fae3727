"""Reads stored files. It needs no MPI, and holds the file open, so replacing it harms no reader."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import mmap
import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from mpitrain.batch import ranges
from mpitrain.errors import InputError
from mpitrain.storage import skeleton
from mpitrain.storage.boxes import MASK, Box, Rectangle, bounds, rectangles

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

STEP_BYTES = 1 << 20
MAPPED_BYTES = 16 << 20


class DamagedError(InputError):
    """A stored file is truncated or corrupt."""


class StoredFile:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        header, self._offsets, self._checksums = skeleton.read(stream)
        self.path, self.kind, self.version = path, header.kind, header.version
        self.attributes, self.datasets = header.attributes, header.datasets
        self._blobs, self._stream = header.blobs, stream
        self._mapped: dict[str, np.ndarray] = {}
        self.close = weakref.finalize(self, stream.close)

    def __enter__(self) -> StoredFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def blob(self, name: str) -> bytes:
        return self._blobs[name]

    def array(self, name: str) -> np.ndarray:
        """A read-only memory map. What is touched of it counts towards the process's resident memory."""
        shape, dtype = self.datasets[name]
        if not all(shape):
            return np.empty(shape, dtype)
        mapped = mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(shape, dtype, mapped, self._offsets[name])

    def read(self, name: str, box: Box = ()) -> np.ndarray:
        """A copy of one box of a dataset; by default, of all of it."""
        shape, dtype = self.datasets[name]
        out = np.empty([len(axis) for axis in bounds(shape, box)], dtype)
        rest = out.reshape(-1)
        for part in rectangles(shape, box, 0, out.size, out.size):
            self._read_into(rest[: part.size], name, part)
            rest = rest[part.size :]
        return out

    def gather(self, name: str, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Many short runs of a flat dataset, joined. Only a small dataset stays resident."""
        (count,), dtype = self.datasets[name]
        if count * dtype.itemsize <= MAPPED_BYTES:
            if name not in self._mapped:
                self._mapped[name] = self.array(name)
            return self._mapped[name][ranges(starts, lengths)]
        sizes, offsets = lengths * dtype.itemsize, self._offsets[name] + starts * dtype.itemsize
        data = b"".join(map(os.pread, itertools.repeat(self._stream.fileno()), sizes.tolist(), offsets.tolist()))
        if len(data) != sizes.sum():
            raise DamagedError(f"{self.path} is damaged: it ends within {name}")
        return np.frombuffer(data, dtype)

    def read_ahead(self) -> None:
        """Draws the file into the node's page cache in the background, if it fits well.

        Scattered reads from a disk or a file server take a hundred times as long as from that cache.
        """
        size = os.fstat(self._stream.fileno()).st_size
        if not MAPPED_BYTES < size < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 4:
            return

        def read() -> None:
            buffer = bytearray(4 * STEP_BYTES)
            with contextlib.suppress(OSError, ValueError):  # closed meanwhile
                for offset in range(0, size, len(buffer)):
                    os.preadv(self._stream.fileno(), [buffer], offset)

        threading.Thread(target=read, name="read ahead", daemon=True).start()

    def _read_into(self, out: np.ndarray, name: str, part: Rectangle) -> None:
        firsts, length = part.runs()
        for first, run in zip(firsts.tolist(), out.reshape(-1, length), strict=True):
            offset, rest = self._offsets[name] + first * out.itemsize, run.data.cast("B")
            while rest:
                try:
                    count = os.preadv(self._stream.fileno(), [rest], offset)
                except OSError as error:
                    raise InputError(f"cannot read {self.path}: {error.strerror}") from error
                if not count:
                    raise DamagedError(f"{self.path} is damaged: it ends within {name}")
                offset, rest = offset + count, rest[count:]

    def digest(self, prefix: str = "") -> str:
        """Identifies the names, shapes and values of the datasets whose names begin with `prefix`."""
        listed = [
            [name, shape, dtype.name, self._checksums[name]]
            for name, (shape, dtype) in self.datasets.items()
            if name.startswith(prefix)
        ]
        return hashlib.sha256(json.dumps(listed).encode()).hexdigest()

    def verify(self, comm: Communicator | None = None, prefix: str = "") -> None:
        """Reads the data, split over the ranks, and raises DamagedError on all if a checksum differs."""
        names = [name for name in self.datasets if name.startswith(prefix)]
        with contextlib.ExitStack() as stack:
            if comm is not None:
                stack.enter_context(comm.together())
                stack.enter_context(comm.busy(f"checking {self.path}"))
            rank, size = (0, 1) if comm is None else (comm.rank, comm.size)
            found = np.array([self._checksum(name, rank, size) for name in names], np.uint64)
        if comm is not None:
            comm.all_reduce(found)
        for name, checksum in zip(names, found.tolist(), strict=True):
            if checksum != self._checksums[name]:
                raise DamagedError(f"{self.path} is damaged: {name} fails its checksum")

    def _checksum(self, name: str, rank: int, size: int) -> int:
        shape, dtype = self.datasets[name]
        start, stop = (math.prod(shape) * share // size for share in (rank, rank + 1))
        buffer, total = np.empty(STEP_BYTES // dtype.itemsize, dtype), 0
        for part in rectangles(shape, (), start, stop - start, len(buffer)):
            self._read_into(buffer[: part.size], name, part)
            total += part.checksum(buffer[: part.size])
        return total & MASK


def open_file(path: str | Path, kind: str | None = None, newest_version: int | None = None) -> StoredFile:
    """Checks the file's structure, attributes and blobs; `verify` checks its data."""
    path, wanted = Path(path), f"an mpitrain {kind or 'corpus or checkpoint'}"
    with contextlib.ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not {wanted}: it is not a file")
            stream = stack.enter_context(path.open("rb", buffering=0))
            signature = stream.read(len(skeleton.SIGNATURE))
        except FileNotFoundError:
            raise InputError(f"{path} does not exist") from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        if signature != skeleton.SIGNATURE and path.suffix == ".h5":
            raise DamagedError(f"{path} is damaged, or is not {wanted}: it does not begin as HDF5 files do")
        try:
            found = skeleton.identify(stream) if signature == skeleton.SIGNATURE else None
            if found is None:
                raise InputError(f"{path} is not {wanted}")
            if kind not in (None, found[0]):
                raise InputError(f"{path} is a {found[0]}, not a {kind}")
            if newest_version is not None and found[1] > newest_version:
                raise InputError(
                    f"{path} has format version {found[1]}, and this mpitrain reads up to {newest_version}: "
                    "upgrade mpitrain"
                )
            file = StoredFile(path, stream)
        except InputError:
            raise
        except Exception as error:  # h5py turns damage into many kinds of exception
            raise DamagedError(f"{path} is damaged: {error}") from error
        stack.pop_all()
    return file
