"""Tries a folder as a run would use it."""

import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from mpitrain.comm import Communicator, files
from mpitrain.errors import MpitrainError
from mpitrain.storage.visibility import appears

VISIBLE_SECONDS = 3.0
"""A network file system may show a new file late."""
TRIALS = ((251, 64), (40_009, 2))
"""The length of a run and the runs of each rank. They take both ways of writing, and all ranks share pages."""


def probe(comm: Communicator, folder: Path) -> dict[str, Any]:
    """Collective. Rank 0 makes a file, the others look for it, and all write to it. The result is whole on rank 0."""
    path = comm.ask_root(lambda: folder.absolute() / f".mpitrain-doctor-{secrets.token_hex(8)}")
    found: dict[str, Any] = {"path": str(path.parent), "file_system": files.file_system(path.parent)}
    try:
        comm.ask_root(path.touch)
    except MpitrainError as error:
        return found | {"writable": False, "shared": None, "error": str(error).removeprefix(f"{path}: ")}
    try:
        seen = appears(path, VISIBLE_SECONDS)
        blind = [rank for rank, sees in enumerate(comm.gather_to_root(seen) or []) if not sees]
        found |= {"writable": True, "shared": comm.broadcast_object(not blind), "unseen_by": blind}
        if found["shared"]:
            found["write_error"] = _write_together(comm, path)
    finally:
        if comm.rank == 0:
            path.unlink()
    return found


def _write_together(comm: Communicator, path: Path) -> str | None:
    """What went wrong."""
    try:
        for length, runs in TRIALS:
            _write_and_read(comm, path, length, runs)
    except MpitrainError as error:
        return str(error)
    return None


def _write_and_read(comm: Communicator, path: Path, length: int, runs: int) -> None:
    """Each rank reads back the runs of one that lies far from it, and so on another node."""

    def offsets_of(rank: int) -> np.ndarray:
        return (np.arange(runs) * comm.size + rank) * length

    def data_of(rank: int) -> bytes:
        return np.random.default_rng([length, rank]).bytes(runs * length)

    with comm.open_file(path) as file:
        file.write_all(offsets_of(comm.rank), np.full(runs, length), np.frombuffer(data_of(comm.rank), np.uint8))
        file.sync()
    writer = (comm.rank + comm.size // 2) % comm.size
    with comm.together(), comm.working(f"reading {path}"), path.open("rb") as written:
        found = b"".join(os.pread(written.fileno(), length, offset) for offset in offsets_of(writer).tolist())
        if found != data_of(writer):
            raise MpitrainError(f"what rank {writer} wrote on {comm.hosts[writer]} was lost")
