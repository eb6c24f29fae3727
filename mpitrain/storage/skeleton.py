"""The HDF5 structure around the data: the only code that calls h5py. docs/formats.md specifies it."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from mpitrain.errors import InputError
from mpitrain.storage import blocks
from mpitrain.storage.boxes import Shape

SIGNATURE = b"\x89HDF\r\n\x1a\n"
MANIFEST, CHECKSUMS, BLOBS = "mpitrain/manifest", "mpitrain/checksums", "mpitrain/blobs/"
TABLE = "mpitrain/blocks"
USERS_KIND = "data"
BFLOAT16 = "bfloat16"
Datasets = dict[str, tuple[Shape, np.dtype]]


@dataclass(frozen=True)
class Header:
    kind: str
    version: int
    attributes: dict[str, Any]
    blobs: dict[str, bytes]
    datasets: Datasets
    """In the order in which they lie in the file. The manifest and the checksums go by name."""
    block_bytes: int
    """0 in a file from before blocks had checksums."""

    def manifest(self) -> bytes:
        return json.dumps(
            {
                "format": self.kind,
                "version": self.version,
                "attributes": self.attributes,
                "blobs": {name: hashlib.sha256(blob).hexdigest() for name, blob in self.blobs.items()},
                "datasets": {name: [shape, dtype.name] for name, (shape, dtype) in sorted(self.datasets.items())},
                "block_bytes": self.block_bytes,
            },
            default=_as_json,
        ).encode()


@dataclass(frozen=True)
class Index:
    """All that a reader needs of a file's structure."""

    header: Header
    offsets: dict[str, int]
    """Where each dataset begins, in bytes."""
    checksums: dict[str, int]
    seal: bytes
    """The last checksum, which covers all the rest of the file, and so tells it from any other."""
    seal_offset: int

    def describes(self, stream: BinaryIO) -> bool:
        return os.pread(stream.fileno(), len(self.seal), self.seal_offset) == self.seal


def seal(manifest: bytes, checksums: np.ndarray) -> np.ndarray:
    """The checksums, and a last one that covers both them and the manifest."""
    last = hashlib.sha256(manifest + checksums.tobytes()).digest()[:8]
    return np.concatenate([checksums, np.frombuffer(last, "<u8")])


def write(path: Path, header: Header) -> dict[str, int]:
    """Writes all but the data and its checksums, and returns the byte offsets of the space left for them."""
    offsets = {}
    block_count = sum(cut.number for cut in blocks.cut(header.datasets, header.block_bytes).values())
    lengths = {TABLE: block_count, CHECKSUMS: len(header.datasets) + 1}
    reserved = header.datasets | {name: ((length,), np.dtype("<u8")) for name, length in lengths.items()}
    links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    links.set_char_encoding(h5py.h5t.CSET_UTF8)
    with _Deferred(path) as stream, h5py.File(stream, "w", libver=("v108", "v108")) as file:
        file.attrs["format"] = np.bytes_(f"mpitrain {header.kind}")
        file.attrs["version"] = header.version
        if header.kind == USERS_KIND:
            _show_attributes(file, json.loads(header.manifest())["attributes"])
        blobs = {BLOBS + name: blob for name, blob in header.blobs.items()}
        for name, blob in ({MANIFEST: header.manifest()} | blobs).items():
            file[name] = np.frombuffer(blob, np.uint8)
        for name, (shape, dtype) in reserved.items():
            # The low-level calls take a third of the time, which shows with a thousand datasets.
            settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            space = h5py.h5s.create_simple(shape)
            try:
                dataset = h5py.h5d.create(file.id, name.encode(), _element(dtype), space, dcpl=settings, lcpl=links)
            except (ValueError, RuntimeError) as error:
                raise InputError(f"HDF5 cannot have a dataset {name!r} of shape {shape} here: {error}") from None
            offsets[name] = dataset.get_offset() or 0
    return offsets


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise InputError(f"an attribute must be text, a number, or a list or dict of those, not {type(value).__name__}")


def _show_attributes(file: h5py.File, attributes: dict[str, Any]) -> None:
    """Repeats for other programs those that HDF5 has a type for. Our reader takes the manifest's."""
    for name, value in attributes.items():
        if name not in file.attrs:
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                file.attrs[name] = value


def dtype_of(given: Any) -> np.dtype:
    if isinstance(given, str) and given == BFLOAT16:
        import ml_dtypes  # It slows every start, and few files need it.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(given)


def _element(dtype: np.dtype) -> h5py.h5t.TypeID:
    """HDF5 describes bfloat16 by its fields, and other readers then convert it to a float of their own."""
    if dtype.name != BFLOAT16:
        return h5py.h5t.py_create(dtype, logical=True)
    element = h5py.h5t.IEEE_F32LE.copy()
    element.set_fields(15, 7, 8, 0, 7)
    element.set_precision(16)
    element.set_size(2)
    return element


class _Deferred:
    """A file that takes HDF5's writes in memory and makes them on leaving.

    HDF5 survives a failed write badly, so a full disk must reach Python without passing through it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.position, self.size = path, 0, 0
        self.writes: list[tuple[int, bytes]] = []

    def __enter__(self) -> "_Deferred":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is None:
            with self.path.open("xb") as file:
                file.truncate(self.size)
                for position, data in self.writes:
                    file.seek(position)
                    file.write(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def write(self, data: memoryview) -> int:
        self.writes.append((self.position, bytes(data)))
        self.size = max(self.size, self.seek(len(data), 1))
        return len(data)

    def read(self, count: int) -> bytes:
        """HDF5 reads back what has left its cache."""
        found = bytearray(count)
        for position, data in self.writes:
            start, stop = max(position, self.position), min(position + len(data), self.position + count)
            if start < stop:
                found[start - self.position : stop - self.position] = data[start - position : stop - position]
        self.position += count
        return bytes(found)

    def truncate(self, size: int) -> None:
        self.size = size

    def flush(self) -> None:
        pass


def identify(stream: BinaryIO) -> tuple[str, int] | None:
    """The kind and version of an HDF5 file, if mpitrain wrote it."""
    with h5py.File(stream, "r") as file:
        name = file.attrs.get("format")
        name = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
        if not name.startswith("mpitrain "):
            return None
        return name.removeprefix("mpitrain "), int(file.attrs["version"])


def read(stream: BinaryIO) -> Index:
    """A damaged file may raise any exception."""
    with h5py.File(stream, "r") as file:
        manifest, checksums = file[MANIFEST][:].tobytes(), file[CHECKSUMS][:]
        if not np.array_equal(seal(manifest, checksums[:-1]), checksums):
            raise ValueError("its manifest fails its checksum")
        listed = json.loads(manifest)
        blobs = {name: file[BLOBS + name][:].tobytes() for name in listed["blobs"]}
        for name, blob in blobs.items():
            if hashlib.sha256(blob).hexdigest() != listed["blobs"][name]:
                raise ValueError(f"its {name} fails its checksum")
        datasets, offsets = {}, {}
        for name, (shape, dtype) in listed["datasets"].items():
            dataset = h5py.h5d.open(file.id, name.encode())
            datasets[name], offsets[name] = (tuple(shape), dtype_of(dtype)), dataset.get_offset() or 0
            is_alike = dataset.shape == tuple(shape) and dataset.get_type() == _element(dtype_of(dtype))
            if not is_alike or (all(shape) and not offsets[name]):
                raise ValueError(f"{name} is no longer stored as it was written")
        if block_bytes := listed.get("block_bytes", 0):
            offsets[TABLE] = file[TABLE].id.get_offset() or 0
        seal_offset = file[CHECKSUMS].id.get_offset() + checksums[:-1].nbytes
    return Index(
        header=Header(listed["format"], listed["version"], listed["attributes"], blobs, datasets, block_bytes),
        offsets=offsets,
        checksums=dict(zip(datasets, checksums[:-1].tolist(), strict=True)),
        seal=checksums[-1:].tobytes(),
        seal_offset=seal_offset,
    )
