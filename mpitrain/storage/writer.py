"""Create, fill, publish: the collective way in which corpora and checkpoints are written."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain.errors import MpitrainError
from mpitrain.storage import skeleton
from mpitrain.storage.boxes import MASK, Box, Shape, rectangles
from mpitrain.storage.reader import DamagedError, open_file
from mpitrain.storage.visibility import wait_until_visible
from mpitrain.system.files import discard, draft_of, publish, writing

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from mpitrain.comm import Communicator

Piece = tuple[str, Box, int, np.ndarray]
"""`(name, box, start, values)`: the flat values fill that box of the dataset from its flat index `start`."""
Runs = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Offsets and lengths in the file, and the bytes that go there."""
ROUND_BYTES = 16 << 20
"""What a rank hands to one collective write."""
STEP_BYTES = 1 << 19
"""What is copied at a time: little enough to be still in the cache when it is checksummed."""


class Writer:
    def __init__(
        self, comm: Communicator, file: Any, draft: Path, datasets: skeleton.Datasets, offsets: dict[str, int]
    ):
        self._comm, self._file, self._datasets, self._offsets = comm, file, datasets, offsets
        self._draft = draft
        self._checksums = dict.fromkeys(sorted(datasets), 0)
        self._counts = self._checksums.copy()

    def write(self, pieces: Iterable[Piece]) -> None:
        """Collective. Ranks may give any number of pieces, in any order; a generator may reuse its buffer."""
        rounds = self._rounds(pieces)
        while True:
            with self._comm.together(), self._comm.working(f"writing {self._draft}"):
                runs = next(rounds, None)
            writers = np.array([runs is not None], np.int64)
            self._comm.all_reduce(writers)
            if not writers[0]:
                return
            self._file.write_all(*runs or _no_runs())
            if runs is not None:
                _start_flushing(self._draft, runs)

    def _rounds(self, pieces: Iterable[Piece]) -> Iterator[Runs]:
        buffer, used = np.empty(ROUND_BYTES + STEP_BYTES, np.uint8), 0
        offsets, lengths = [], []
        for name, box, start, values in pieces:
            shape, dtype = self._datasets[name]
            values = np.asarray(values).reshape(-1)
            self._counts[name] += len(values)
            for part in rectangles(shape, box, start, len(values), STEP_BYTES // dtype.itemsize):
                staged = buffer[used : used + part.size * dtype.itemsize].view(dtype)
                staged[:], values = values[: part.size], values[part.size :]
                self._checksums[name] += part.checksum(staged)
                firsts, length = part.runs()
                offsets.append(self._offsets[name] + firsts * dtype.itemsize)
                lengths.append(np.full(len(firsts), length * dtype.itemsize))
                used += staged.nbytes
                if used >= ROUND_BYTES:
                    yield _ascending(np.concatenate(offsets), np.concatenate(lengths), buffer[:used])
                    offsets, lengths, used = [], [], 0
        if used:
            yield _ascending(np.concatenate(offsets), np.concatenate(lengths), buffer[:used])

    def _finish(self, path: str | Path, manifest: bytes) -> None:
        totals = np.array([[total & MASK for total in self._checksums.values()], [*self._counts.values()]], "u8")
        self._comm.all_reduce(totals)
        for name, count in zip(self._counts, totals[1], strict=True):
            if count != (size := math.prod(self._datasets[name][0])):
                raise MpitrainError(f"cannot write {path}: {name} got {count} of {size} values")
        data = skeleton.seal(manifest, totals[0]).view(np.uint8)
        runs = np.array([self._offsets[skeleton.CHECKSUMS]]), np.array([len(data)]), data
        self._file.write_all(*runs if self._comm.rank == 0 else _no_runs())
        self._file.sync()


def _start_flushing(path: Path, runs: Runs) -> None:
    """Sets the disk to work now, so that it overlaps with the next round and the final sync finds little left."""
    offsets, lengths, _ = runs
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            span = int(offsets[-1] + lengths[-1] - offsets[0])
            os.posix_fadvise(file.fileno(), int(offsets[0]), span, os.POSIX_FADV_DONTNEED)


def _read_back(comm: Communicator, draft: Path) -> None:
    """Shows whether the file system has kept what each node wrote, so a node's own cache must not answer."""
    if comm.node_count > 1 and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), draft.open("rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        with open_file(draft, comm=comm) as file:
            file.verify(comm)
    except DamagedError as error:
        raise MpitrainError(
            f"the file system did not keep what was written ({error}). `mpitrain doctor` tests it"
        ) from None


def _no_runs() -> Runs:
    return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint8)


def _ascending(offsets: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> Runs:
    """The runs in file order, as MPI-IO demands."""
    if np.all(offsets[1:] > offsets[:-1]):
        return offsets, lengths, data
    order, ends = np.argsort(offsets), np.cumsum(lengths)
    stretches = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    data = np.concatenate([data[ends[run[0]] - lengths[run[0]] : ends[run[-1]]] for run in stretches])
    return offsets[order], lengths[order], data


@contextlib.contextmanager
def create(
    comm: Communicator,
    path: str | Path,
    kind: str,
    version: int,
    datasets: Mapping[str, tuple[Shape, DTypeLike]],
    attributes: dict[str, Any] | None = None,
    blobs: Mapping[str, bytes] | None = None,
    verify: bool = False,
) -> Iterator[Writer]:
    """Collective. `path` appears, whole and durable, on leaving; after any failure it is as it was before.

    Every element must be written once. The attributes and blobs are rank 0's.
    Pieces that come in the order of `datasets` are spared a copy. With `verify`, the file is read back first.
    """
    layout = {name: (tuple(map(int, shape)), np.dtype(dtype)) for name, (shape, dtype) in datasets.items()}
    header = skeleton.Header(kind, version, attributes or {}, dict(blobs or {}), layout)
    final = Path(os.path.realpath(path))

    def begin() -> Path:
        with writing(path):
            return draft_of(final)

    def lay_out() -> dict[str, int]:
        with writing(path):
            return skeleton.write(draft, header)

    def finish() -> None:
        with writing(path):
            publish(draft, final)

    draft = comm.ask_root(begin)
    try:
        offsets = comm.ask_root(lay_out)
        wait_until_visible(comm, draft)
        with comm.open_file(draft) as file:
            writer = Writer(comm, file, draft, header.datasets, offsets)
            yield writer
            writer._finish(path, header.manifest() if comm.rank == 0 else b"")
        comm.barrier()  # No rank's data is still on its way.
        if verify:
            _read_back(comm, draft)
        comm.ask_root(finish)
    except MpitrainError as error:
        error.args = (str(error).replace(str(draft), str(path)),)
        raise
    finally:
        if comm.rank == 0:
            discard(draft)
