"""Reads the tensors of a file that `torch.save` wrote, without PyTorch and without running code.

A pickle can call only what `find_class` hands it. Here that is a few stand-ins which describe tensors, and any other
name is refused. The values are then mapped from the file, so a rank reads only the boxes that it asks for.
"""

from __future__ import annotations

import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mpitrain.errors import InputError
from mpitrain.weights.huggingface.extra import library

STORAGE_TYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": "bfloat16",
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
OLD_MAGIC = 0x1950A86A20F9469CFC6C
ZIP_HEADER = struct.Struct("<26xHH")
"""Reads from a zip member's own header only the lengths of the two fields that lie before its data."""
MOST_PICKLE_BYTES = 1 << 26


class Storage(NamedTuple):
    dtype: np.dtype
    key: str
    elements: int

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize


class Tensor(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: Tensor(storage, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in STORAGE_TYPES:
            return name
        raise InputError(f"it holds more than plain tensors: it asks to run {f'{module}.{name}'!r}, which is refused")

    def persistent_load(self, described: Any) -> Storage:
        _, kind, key, _, elements, *view = described
        if any(view):
            raise InputError("its tensors are views of storages, as PyTorch wrote them before version 0.4")
        return self.storages.setdefault(key, Storage(np.dtype(STORAGE_TYPES[kind]), key, elements))


def read_zip(file: IO[bytes]) -> tuple[Any, dict[str, int]]:
    """PyTorch's format since 1.6. Returns what was saved, and where each storage starts in the file."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise InputError("it has been compressed since PyTorch wrote it")
        if members["data.pkl"].file_size > MOST_PICKLE_BYTES:
            raise InputError(f"its list of tensors is longer than the limit of {MOST_PICKLE_BYTES:,} bytes")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise InputError("its numbers are big-endian")
        with archive.open(members["data.pkl"]) as stream:
            unpickler = Unpickler(stream)
            saved = unpickler.load()
    starts = {}
    for key, storage in unpickler.storages.items():
        member = members[f"data/{key}"]
        if member.file_size != storage.size:
            raise ValueError(f"storage {key} has another size than its tensors")
        file.seek(member.header_offset)
        starts[key] = member.header_offset + ZIP_HEADER.size + sum(ZIP_HEADER.unpack(file.read(ZIP_HEADER.size)))
    return saved, starts


def read_old(file: IO[bytes]) -> tuple[Any, dict[str, int]]:
    """The format before: five pickles, then each storage after its length."""
    if Unpickler(file).load() != OLD_MAGIC:
        raise ValueError("PyTorch did not write it")
    Unpickler(file).load()  # the format's version
    if not Unpickler(file).load()["little_endian"]:
        raise InputError("its numbers are big-endian")
    unpickler = Unpickler(file)
    saved = unpickler.load()
    keys = Unpickler(file).load()
    starts = {}
    end = file.tell()
    for key in keys:
        starts[key] = end + 8
        end = starts[key] + unpickler.storages[key].size
    return saved, starts


def open_pickled(path: Path) -> dict[str, np.ndarray]:
    """Raises ValueError, or an error of a wrong type or key, for a damaged file."""
    library("ml_dtypes")  # It teaches NumPy bfloat16.
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        try:
            saved, starts = read_zip(file) if is_zip else read_old(file)
        except (pickle.UnpicklingError, EOFError, zipfile.BadZipFile, struct.error, MemoryError) as error:
            raise ValueError(error) from None
        whole = np.memmap(file, np.uint8, "r")
    arrays = {}
    for name, tensor in saved.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"it holds more than a model's tensors: {name!r} is none")
        storage = tensor.storage
        values = whole[starts[storage.key] :][: storage.size]
        if len(values) != storage.size:
            raise ValueError("it ends early")
        # NumPy refuses a shape and strides that would reach outside the buffer.
        itemsize = storage.dtype.itemsize
        strides = [stride * itemsize for stride in tensor.strides]
        arrays[name] = np.ndarray(tensor.shape, storage.dtype, values, tensor.offset * itemsize, strides)
    return arrays
