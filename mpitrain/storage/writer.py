"""Create, fill, publish: the collective way in which corpora, checkpoints and users' files are written."""

from __future__ import annotations

import contextlib
import hashlib
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpitrain import comm as communication
from mpitrain.comm import buffers, dlpack
from mpitrain.errors import InputError, MpitrainError
from mpitrain.storage import blocks, reader, skeleton
from mpitrain.storage.boxes import Box, Shape, rectangles
from mpitrain.storage.ledger import Ledger, UnfitError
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
STEP_BYTES = 2 << 20
"""What is copied at a time: little enough to be still in the cache when it is checksummed."""
ROUNDS_A_TABLE = 256
"""After this many, the checksums of their blocks are written."""


class Writer:
    def __init__(self, comm: Communicator, file: Any, draft: Path, header: skeleton.Header, offsets: dict[str, int]):
        self._comm = comm
        self._file = file
        self._draft = draft
        self._header = header
        self._offsets = offsets
        self._ledger = Ledger(header)
        self._rounds_done = 0
        self._failure: MpitrainError | None = None

    def write(self, name: str, values: Any, at: Sequence[int] | int | None = None) -> None:
        """Collective. `values` fill the box of that dataset whose corner is `at`. They may be empty."""
        self.write_pieces(self._slabs(name, values, at))

    def write_pieces(self, pieces: Iterable[Piece]) -> None:
        """Collective. Ranks may give any number of pieces, in any order; a generator may reuse its buffer."""
        rounds = self._rounds(pieces)
        try:
            while self._write_round(rounds):
                self._rounds_done += 1
                if self._rounds_done % ROUNDS_A_TABLE == 0:
                    self._write_table(self._ledger.whole_blocks())
        except MpitrainError as error:
            self._failure = error  # The ledger counts what never reached the file.
            raise

    def _write_round(self, rounds: Iterator[Runs]) -> bool:
        with self._comm.together(), self._comm.working(f"writing {self._draft}"), _naming(self._draft):
            runs = next(rounds, None)
        writers = np.array([runs is not None], np.int64)
        self._comm.all_reduce(writers)
        if writers[0]:
            self._file.write_all(*runs or _no_runs())
        if runs is not None:
            _start_flushing(self._draft, runs)
        return bool(writers[0])

    def _slabs(self, name: str, values: Any, at: Sequence[int] | int | None) -> Iterator[Piece]:
        """Cuts the first axis, so that values which must be copied to lie flat on the host are never copied whole."""
        if name not in self._header.datasets:
            raise UnfitError(f"it has no dataset {name!r}")
        shape, _ = self._header.datasets[name]
        is_foreign = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
        values = dlpack.view_of(values) if is_foreign else np.asarray(values)
        if not values.size:
            return
        corner = np.zeros(len(shape), int) if at is None else np.atleast_1d(at)
        is_corner = corner.shape == (len(shape),) == (values.ndim,) and (corner.dtype.kind in "iu" or not shape)
        if not is_corner or (corner < 0).any() or (corner + values.shape > shape).any():
            raise UnfitError(
                f"rank {self._comm.rank}'s box of {values.shape} at {tuple(corner.tolist())} "
                f"does not fit in {name}, of shape {shape}"
            )
        box = tuple(slice(first, first + length) for first, length in zip(corner.tolist(), values.shape, strict=True))
        rows = values if shape else values[None]
        step = max(ROUND_BYTES // rows[:1].nbytes, 1)
        for row in range(0, len(rows), step):
            slab = rows[row : row + step]
            yield name, box, row * rows[:1].size, slab.get() if buffers.on_device(slab) else slab

    def _rounds(self, pieces: Iterable[Piece]) -> Iterator[Runs]:
        buffer = np.empty(ROUND_BYTES + STEP_BYTES, np.uint8)
        used = 0
        offsets, sizes = [], []
        for name, box, start, values in pieces:
            shape, dtype = self._header.datasets[name]
            values = np.asarray(values).reshape(-1)
            for part in rectangles(shape, box, start, len(values), STEP_BYTES // dtype.itemsize):
                staged = buffer[used : used + part.size * dtype.itemsize].view(dtype)
                _convert(staged, values[: part.size], name)
                values = values[part.size :]
                firsts, lengths = part.runs()
                self._ledger.note(name, part, firsts, lengths, staged)
                offsets.append(self._offsets[name] + firsts * dtype.itemsize)
                sizes.append(lengths * dtype.itemsize)
                used += staged.nbytes
                if used >= ROUND_BYTES:
                    yield _ascending(np.concatenate(offsets), np.concatenate(sizes), buffer[:used])
                    offsets, sizes, used = [], [], 0
        if used:
            yield _ascending(np.concatenate(offsets), np.concatenate(sizes), buffer[:used])

    def _write_table(self, entries: np.ndarray) -> None:
        offsets = self._offsets[skeleton.TABLE] + 8 * entries[:, 0].astype(np.int64)
        self._file.write_all(offsets, np.full(len(entries), 8), entries[:, 1].copy())

    def _finish(self) -> None:
        if self._failure:
            raise self._failure
        self._ledger.add_up(self._comm)
        with self._comm.together(), _naming(self._draft):
            checksums = self._ledger.checksums()
        own = self._ledger.whole_blocks()
        self._write_table(blocks.added_up(np.concatenate([own, self._ledger.other_blocks(self._comm)])))
        runs = _no_runs()
        if self._comm.rank == 0:
            data = skeleton.seal(self._header.manifest(), checksums).view(np.uint8)
            runs = np.array([self._offsets[skeleton.CHECKSUMS]]), np.array([len(data)]), data
        self._file.write_all(*runs)
        self._file.sync()


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnfitError as error:
        raise InputError(f"cannot write {path}: {error}") from None


def _convert(out: np.ndarray, values: np.ndarray, name: str) -> None:
    """A float may be rounded. Any other change of a value is refused."""
    is_number = values.dtype.kind in "biuf" or values.dtype.name == skeleton.BFLOAT16
    if not (is_number or values.dtype.kind == out.dtype.kind == "c"):
        raise UnfitError(f"values of type {values.dtype} do not fit in {name}, of type {out.dtype}")
    with np.errstate(all="ignore"):
        out[:] = values
        if values.dtype == out.dtype:
            return
        changed = out != values if out.dtype.kind in "biu" else np.isfinite(out) != np.isfinite(values)
    if changed.any():
        raise UnfitError(f"the value {values[changed.argmax()]} does not fit in {name}, of type {out.dtype}")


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
        with reader.open(draft, comm) as file:
            file.verify(comm)
    except reader.DamagedError as error:
        raise MpitrainError(
            f"the file system did not keep what was written ({error}). `mpitrain doctor` tests it"
        ) from None


def _no_runs() -> Runs:
    return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint8)


def _ascending(offsets: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> Runs:
    """The runs in file order, as MPI-IO demands."""
    if np.all(offsets[1:] >= offsets[:-1] + lengths[:-1]):
        return offsets, lengths, data
    order, ends = np.argsort(offsets), np.cumsum(lengths)
    if np.any(offsets[order[1:]] < (offsets + lengths)[order[:-1]]):
        raise UnfitError("the pieces of one rank overlap")
    stretches = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    data = np.concatenate([data[ends[run[0]] - lengths[run[0]] : ends[run[-1]]] for run in stretches])
    return offsets[order], lengths[order], data


def _check_alike(comm: Communicator, path: str | Path, layout: skeleton.Datasets) -> None:
    own = hashlib.sha256(repr([(name, shape, dtype.name) for name, (shape, dtype) in sorted(layout.items())]).encode())
    roots = comm.broadcast_object(own.digest())
    with comm.together():
        if own.digest() != roots:
            raise InputError(f"cannot write {path}: rank {comm.rank} declares other datasets than rank 0")


def _declared(name: str, declaration: Any) -> tuple[Shape, np.dtype]:
    try:
        shape, dtype = declaration
        shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        dtype = skeleton.dtype_of(dtype)
    except (TypeError, ValueError):
        raise UnfitError(f"{name} needs a shape and a type, such as ((4, 3), np.float32), not {declaration}") from None
    if not isinstance(name, str) or "\0" in name or name.strip("/").partition("/")[0] in ("", "mpitrain"):
        raise UnfitError(f"a dataset cannot have the name {name!r}")
    if min(shape, default=0) < 0:
        raise UnfitError(f"{name} cannot have the shape {shape}")
    if dtype.name != skeleton.BFLOAT16 and (dtype.kind not in "biufc" or dtype.char in "gG"):
        raise UnfitError(f"{name} cannot have the type {dtype}; take whole, real or complex numbers, or bool")
    return shape, np.dtype(dtype.name)


@contextlib.contextmanager
def create(
    path: str | Path,
    datasets: Mapping[str, tuple[Sequence[int] | int, DTypeLike]],
    comm: Any = None,
    attributes: dict[str, Any] | None = None,
    *,
    kind: str = skeleton.USERS_KIND,
    version: int = 1,
    blobs: Mapping[str, bytes] | None = None,
    verify: bool = False,
) -> Iterator[Writer]:
    """Collective, by default on all ranks. `path` appears, whole and durable, on leaving, or else stays as it was.

    Every element must be written once. The attributes and blobs are rank 0's.
    Pieces that come in the order of `datasets` are spared a copy. With `verify`, the file is read back first.
    """
    comm = communication.world() if comm is None else communication.wrap(comm)
    with comm.together(), _naming(Path(path)):
        layout = {name: _declared(name, declaration) for name, declaration in datasets.items()}
    _check_alike(comm, path, layout)
    header = skeleton.Header(kind, version, attributes or {}, dict(blobs or {}), layout, blocks.BLOCK_BYTES)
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
            writer = Writer(comm, file, draft, header, offsets)
            yield writer
            writer._finish()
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
