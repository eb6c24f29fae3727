"""A folder's tensors: read by box from files of either format, and written as safetensors, one at a time."""

from __future__ import annotations

import hashlib
import json
import math
import mmap
import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.errors import InputError
from mpitrain.kernels.cpu.cache import cached
from mpitrain.model.parameters import Box
from mpitrain.system.hashing import stable_hash
from mpitrain.weights.huggingface.extra import library
from mpitrain.weights.huggingface.folder import is_adapter, no_weights, reading, weight_files
from mpitrain.weights.huggingface.pickled import open_pickled

DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
TYPE_NAMES = {code: name for name, code in DTYPES.items()}
METADATA = {"format": "pt", "writer": "mpitrain"}
TEXT_PART = "model.language_model."
"""Where a model that also sees images keeps what a language model calls `model.`."""
ROWS_AT_ONCE = 4096
WORTH_CACHING = 1 << 24
"""Bytes. A smaller file is hashed in about the time that a note of its digest takes."""
SETTLED_SECONDS = 2.0
"""A file that changed more recently could change again without its times showing it."""


def open_safetensors(path: Path) -> Any:
    safetensors = library("safetensors")
    with reading(path):
        try:
            return safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None


class MappedTensor:
    """A tensor of a safetensors file, with as much of an array's interface as `Tensors` needs."""

    def __init__(self, mapping: mmap.mmap, data_start: int, entry: Mapping[str, Any]) -> None:
        self.mapping = mapping
        self.start = data_start + entry["data_offsets"][0]
        self.shape = tuple(entry["shape"])
        self.dtype = entry["dtype"]

    def __getitem__(self, box: Box) -> np.ndarray:
        values = np.ndarray(self.shape, number_type(TYPE_NAMES[self.dtype]), self.mapping, self.start)[box].copy()
        self.mapping.madvise(mmap.MADV_DONTNEED)  # Else the process would hold the file beside the model.
        return values


def open_tensors(path: Path) -> Mapping[str, Any]:
    if path.suffix == ".bin":
        with reading(path):
            return open_pickled(path)
    names = open_safetensors(path).keys()  # The library checks the header against the file.
    with reading(path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return {name: MappedTensor(mapping, file.tell(), header[name]) for name in names}


def file_digest(path: Path) -> str:
    """SHA-256, computed once for each version of a file. The Hugging Face cache names a large file's blob by it."""
    with reading(path):
        blob = path.readlink() if path.is_symlink() else path
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            return blob.name
        with path.open("rb") as file:

            def digest() -> bytes:
                return hashlib.file_digest(file, "sha256").hexdigest().encode()

            status = os.fstat(file.fileno())
            if status.st_size < WORTH_CACHING or time.time() - status.st_ctime < SETTLED_SECONDS:
                return digest().decode()
            version = (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            return cached(f"digest-{stable_hash(*version):016x}", digest).decode()


class Tensors:
    """All tensors of a folder, whether in one file or several. Names are compared without `prefix`."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.paths = [folder / name for name in weight_files(folder)]
        if not self.paths:
            raise no_weights(folder, is_adapter(folder))
        self.prefix = prefix
        self.stored = {
            name.replace(TEXT_PART, "model.").removeprefix(prefix): tensor
            for path in self.paths
            for name, tensor in open_tensors(path).items()
        }

    def __contains__(self, name: str) -> bool:
        return name.removeprefix(self.prefix) in self.stored

    def digest(self) -> str:
        with ThreadPoolExecutor() as pool:
            return hashlib.sha256(" ".join(pool.map(file_digest, self.paths)).encode()).hexdigest()

    def shape(self, name: str) -> tuple[int, ...]:
        tensor = self.stored[name.removeprefix(self.prefix)]
        if str(tensor.dtype) not in DTYPES | TYPE_NAMES:
            raise InputError(f"{name} is {tensor.dtype}; quantised weights are not supported")
        return tensor.shape

    def read(self, name: str, box: Box = np.s_[:,]) -> np.ndarray:
        values = self.stored[name.removeprefix(self.prefix)][box]
        return values.astype(np.float32) if values.itemsize < 4 else values

    def equal(self, first: str, second: str) -> bool:
        rows = self.shape(first)[0]
        boxes = (np.s_[at : min(at + ROWS_AT_ONCE, rows),] for at in range(0, rows, ROWS_AT_ONCE))
        same = (np.array_equal(self.read(first, box), self.read(second, box), equal_nan=True) for box in boxes)
        return first == second or (self.shape(first) == self.shape(second) and all(same))


def number_type(name: str) -> np.dtype:
    library("ml_dtypes")  # It teaches NumPy bfloat16, and is too slow to import at every start.
    return np.dtype(name)


def write_tensors(
    path: Path, shapes: Mapping[str, tuple[int, ...]], make: Callable[[str], np.ndarray], dtype: str, digest: str
) -> None:
    """The library's own writer needs all tensors in memory at once. `digest` says which model they are."""
    header: dict[str, Any] = {"__metadata__": METADATA | {"model": digest}}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += number_type(dtype).itemsize * math.prod(shape)
        header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            file.write(np.ascontiguousarray(make(name), number_type(dtype)).reshape(shape).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())
