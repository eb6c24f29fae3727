"""One file that all ranks write through MPI-IO, with every failure raised on every rank."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm import mpi
from mpitrain.comm.algorithms import objects
from mpitrain.comm.buffers import as_bytes, checked, pieces
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import Group, nothing_more
from mpitrain.errors import MpitrainError

LONG_RUN_BYTES = 32 << 10
"""Gathering runs of this length on one rank costs more than it saves."""
ROUND_BYTES = 64 << 20
LONG_PATH = 200
"""Open MPI's shared file pointers, which a wrapping program may have left on, abort on paths near 256 bytes."""
PAGE_BYTES = 64 << 10
"""The largest page that a client may have."""


class _Load(NamedTuple):
    """What some ranks are about to write."""

    runs: int
    nbytes: int
    most_bytes: int

    def merge(self, other: _Load) -> _Load:
        return _Load(self.runs + other.runs, self.nbytes + other.nbytes, max(self.most_bytes, other.most_bytes))


class SharedFile:
    def __init__(self, group: Group, path: str, descriptor: int) -> None:
        self._group = group
        self._path = path
        self._descriptor = descriptor
        on_nfs = file_system(descriptor).startswith("nfs")
        self._locks_pages = objects.all_reduce(group, "open_file", on_nfs and not group.one_node, max)
        # ROMIO takes what precedes a colon for a kind of file system, and naming one would turn its own detection off.
        name = f"/proc/self/fd/{descriptor}" if ":" in path or len(path) > LONG_PATH else path
        self._file = self._together("open", mpi.File.Open, group.mpi, name, mpi.MODE_RDWR)

    def write_all(self, offsets: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> None:
        """Collective. Fills this rank's ascending runs of bytes, of which there may be none, with `data`."""
        group = self._group
        with objects.together(group):
            data = as_bytes(checked(data, written=False).ravel())
            offsets, lengths = _joined_runs(np.asarray(offsets, np.int64), np.asarray(lengths, np.int64), data.size)
        if self._locks_pages:
            self._together("write", self._write_under_lock, offsets, lengths, data)
            return
        load = objects.all_reduce(group, "write_all", _Load(lengths.size, data.size, data.size), _Load.merge)
        # MPICH 4.0 aborts on a view of the runs, so only Open MPI gets to gather short ones.
        if not _is_open_mpi() or load.nbytes >= LONG_RUN_BYTES * (load.runs - 16 * group.size):
            self._together("write", self._write_runs, offsets, lengths, data)
            return
        step = min(ROUND_BYTES, group.piece_limit)
        for start in range(0, load.most_bytes, step):
            runs_now = _cut(offsets, lengths, start, start + step)
            self._together("write", self._write_collectively, *runs_now, data[start : start + step])

    def sync(self) -> None:
        """Collective. Returns once what all ranks wrote is on the storage."""
        if self._locks_pages:
            self._together("sync", os.fsync, self._descriptor)
        else:
            self._together("sync", self._file.Sync)

    def close(self) -> None:
        self._together("close", self._file.Close)

    def _together(self, verb: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """MPI-IO blocks, so all ranks first agree that they have come to it."""
        self._group.start(f"{verb} of a shared file", nothing_more)
        with (
            objects.together(self._group),
            self._group.registry.watchdog.busy(f"the {verb} of {self._path}", bounded=True),
        ):
            try:
                return function(*arguments)
            except (mpi.Exception, OSError) as error:
                raise MpitrainError(f"cannot {verb} {self._path}: {error}") from error

    def _write_runs(self, offsets: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> None:
        status = mpi.Status()
        for offset, piece in self._pieces(offsets, lengths, data):
            self._file.Write_at(offset, piece, status)
            _check_count(status, piece)

    def _write_under_lock(self, offsets: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> None:
        """An NFS client writes back whole pages, and so undoes another node's part of one, unless it holds a lock."""
        if not data.size:
            return
        start = int(offsets[0]) // PAGE_BYTES * PAGE_BYTES
        stop = -(-int(offsets[-1] + lengths[-1]) // PAGE_BYTES) * PAGE_BYTES
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, stop - start, start)
        except OSError as error:
            raise OSError(f"several nodes can write one file on NFS only with locks ({error.strerror})") from error
        try:
            for offset, piece in self._pieces(offsets, lengths, data):
                written = 0
                while written < piece.size:
                    written += os.pwrite(self._descriptor, piece[written:].data, offset + written)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, stop - start, start)

    def _pieces(self, offsets: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        start = 0
        for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            for piece in pieces(data[start : start + length], self._group.piece_limit):
                yield offset, piece
                offset += piece.size
            start += length

    def _write_collectively(self, offsets: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> None:
        status = mpi.Status()
        runs = mpi.BYTE.Create_hindexed(lengths.tolist(), offsets.tolist()) if data.size else mpi.BYTE.Dup()
        try:
            self._file.Set_view(0, mpi.BYTE, runs.Commit())
            self._file.Write_at_all(0, data, status)
        finally:
            self._file.Set_view(0, mpi.BYTE, mpi.BYTE)
            runs.Free()
        _check_count(status, data)


def file_system(file: int | Path) -> str:
    """The kind that holds this file or descriptor, such as ext4, nfs4 or lustre; empty if that cannot be told."""
    with suppress(OSError):
        device = os.stat(file).st_dev
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return mount.partition(" - ")[2].split()[0]
    return ""


def _is_open_mpi() -> bool:
    return mpi.get_vendor()[0] == "Open MPI"


def _check_count(status: Any, data: np.ndarray) -> None:
    """On a full disk, Open MPI returns normally."""
    if data.size and (written := status.Get_count(mpi.BYTE)) != data.size:
        raise OSError(f"only {max(written, 0)} of {data.size} bytes were written; is the disk or the quota full?")


def _joined_runs(offsets: np.ndarray, lengths: np.ndarray, nbytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Checks the runs, drops empty ones and joins those that touch."""
    if offsets.shape != lengths.shape or lengths.sum() != nbytes or (lengths < 0).any():
        raise CommError(f"{offsets.size} offsets and {lengths.size} lengths do not describe {nbytes} bytes of data")
    offsets, lengths = offsets[lengths > 0], lengths[lengths > 0]
    if not nbytes:
        return offsets, lengths
    gaps = offsets[1:] - (offsets + lengths)[:-1]
    if offsets[0] < 0 or (gaps < 0).any():
        raise CommError("the runs to write must ascend from offset 0 or more, and not overlap")
    firsts = np.flatnonzero(np.concatenate([[True], gaps > 0]))
    return offsets[firsts], np.add.reduceat(lengths, firsts)


def _cut(offsets: np.ndarray, lengths: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """The runs that hold the data from byte `start` up to `stop`."""
    ends = np.cumsum(lengths)
    first, last = np.maximum(ends - lengths, start), np.minimum(ends, stop)
    kept = first < last
    return (offsets + first - (ends - lengths))[kept], (last - first)[kept]


@contextmanager
def open_shared(group: Group, path: str) -> Iterator[SharedFile]:
    with ExitStack() as stack:
        with objects.together(group):  # MPI may hang if only some ranks can open it.
            descriptor = os.open(path, os.O_RDWR)
            stack.callback(os.close, descriptor)
        file = SharedFile(group, path, descriptor)
        try:
            yield file
        except MpitrainError as error:
            if getattr(error, "raised_on", None) == group.context:  # Closing needs all ranks to be here.
                with suppress(MpitrainError):
                    file.close()
            raise
        file.close()
