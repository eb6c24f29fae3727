"""One HDF5 file that rank 0 creates and all ranks fill. It gets its name only when it is whole: see docs/storage.md."""

from mpitrain.storage.reader import ChangedError, DamagedError, MissingError, StoredFile, open
from mpitrain.storage.visibility import scratch_folder, wait_for_path, wait_until_visible
from mpitrain.storage.writer import Piece, create

__all__ = [
    "ChangedError",
    "DamagedError",
    "MissingError",
    "Piece",
    "StoredFile",
    "create",
    "open",
    "scratch_folder",
    "wait_for_path",
    "wait_until_visible",
]
