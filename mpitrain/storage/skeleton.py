"""The HDF5 structure around the data: the only code that calls h5py. docs/formats.md specifies it."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from mpitrain.storage.boxes import Shape

SIGNATURE = b"\x89HDF\r\n\x1a\n"
MANIFEST, CHECKSUMS, BLOBS = "mpitrain/manifest", "mpitrain/checksums", "mpitrain/blobs/"
Datasets = dict[str, tuple[Shape, np.dtype]]


@dataclass(frozen=True)
class Header:
    kind: str
    version: int
    attributes: dict[str, Any]
    blobs: dict[str, bytes]
    datasets: Datasets
    """In the order in which they lie in the file. The manifest and the checksums go by name."""

    def manifest(self) -> bytes:
        return json.dumps(
            {
                "format": self.kind,
                "version": self.version,
                "attributes": self.attributes,
                "blobs": {name: hashlib.sha256(blob).hexdigest() for name, blob in self.blobs.items()},
                "datasets": {name: [shape, dtype.name] for name, (shape, dtype) in sorted(self.datasets.items())},
            }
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
    reserved = header.datasets | {CHECKSUMS: ((len(header.datasets) + 1,), np.dtype("<u8"))}
    links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    links.set_char_encoding(h5py.h5t.CSET_UTF8)
    with _Deferred(path) as stream, h5py.File(stream, "w", libver=("v108", "v108")) as file:
        file.attrs["format"] = np.bytes_(f"mpitrain {header.kind}")
        file.attrs["version"] = header.version
        blobs = {BLOBS + name: blob for name, blob in header.blobs.items()}
        for name, blob in ({MANIFEST: header.manifest()} | blobs).items():
            file[name] = np.frombuffer(blob, np.uint8)
        for name, (shape, dtype) in reserved.items():
            # The low-level calls take a third of the time, which shows with a thousand datasets.
            settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            element, space = h5py.h5t.py_create(dtype), h5py.h5s.create_simple(shape)
            dataset = h5py.h5d.create(file.id, name.encode(), element, space, dcpl=settings, lcpl=links)
            offsets[name] = dataset.get_offset() or 0
    return offsets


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
            datasets[name], offsets[name] = (tuple(shape), np.dtype(dtype)), dataset.get_offset() or 0
            if (dataset.shape, dataset.dtype) != datasets[name] or (all(shape) and not offsets[name]):
                raise ValueError(f"{name} is no longer stored as it was written")
        seal_offset = file[CHECKSUMS].id.get_offset() + checksums[:-1].nbytes
    return Index(
        header=Header(listed["format"], listed["version"], listed["attributes"], blobs, datasets),
        offsets=offsets,
        checksums=dict(zip(datasets, checksums[:-1].tolist(), strict=True)),
        seal=checksums[-1:].tobytes(),
        seal_offset=seal_offset,
    )
