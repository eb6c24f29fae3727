"""Paths that all ranks must see."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mpitrain.errors import InputError
from mpitrain.system.files import discard, draft_of, publish, write_whole, writing

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

__all__ = ["discard", "draft_of", "publish", "scratch_folder", "wait_until_visible", "write_whole", "writing"]

VISIBLE_SECONDS = 20.0


def wait_until_visible(comm: Communicator, path: str | Path) -> None:
    """Collective. Returns once every rank sees `path`, which a network file system may show late."""
    path = Path(path)
    unseen = [rank for rank, seen in enumerate(comm.gather_objects(os.path.exists(path))) if not seen]
    if len(unseen) == comm.size:
        raise InputError(f"{path} does not exist")
    if not unseen:
        return
    deadline = time.monotonic() + VISIBLE_SECONDS
    with comm.together(), comm.busy(f"waiting for {path}"):
        while not os.path.exists(path):
            if time.monotonic() > deadline:
                raise InputError(
                    f"rank {comm.rank} on {socket.gethostname()} cannot see {path} "
                    f"after {VISIBLE_SECONDS:g} s, though other ranks can. "
                    "Use a folder on shared storage, not one that is local to a node."
                )
            time.sleep(0.1)
            with contextlib.suppress(OSError):
                os.listdir(path.parent)  # makes NFS forget that the name was missing


@contextlib.contextmanager
def scratch_folder(comm: Communicator, path: str | Path) -> Iterator[Path]:
    """Collective. A folder beside `path` that all ranks see. It is removed on leaving, or after a kill."""

    def make() -> Path:
        with writing(path):
            folder = draft_of(Path(os.path.realpath(path)))
            folder.mkdir()
        return folder

    folder = comm.on_root(make)
    try:
        wait_until_visible(comm, folder)
        yield folder
        comm.barrier()
    finally:
        if comm.rank == 0:
            discard(folder)
