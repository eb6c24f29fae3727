"""Paths that all ranks must see. None is trusted before each rank has seen it."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.errors import InputError
from mpitrain.system.files import discard, draft_of, writing

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

VISIBLE_SECONDS = 20.0


def appears(path: str | Path, seconds: float) -> bool:
    """Whether this rank comes to see the path in that time."""
    deadline = time.monotonic() + seconds
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        with contextlib.suppress(OSError):
            os.listdir(Path(path).parent)  # This makes NFS forget that the name was missing.
    return True


def wait_for_path(path: str | Path) -> None:
    """Returns once this rank sees a path that another has seen."""
    if not appears(path, VISIBLE_SECONDS):
        raise InputError(
            f"a rank on {socket.gethostname()} cannot see {path} after {VISIBLE_SECONDS:g} s, though others can. "
            "Use a folder on shared storage, not one that is local to a node."
        )


def wait_until_visible(comm: Communicator, path: str | Path) -> None:
    """Collective. Returns once every rank sees `path`, which a network file system may show late."""
    seeing = np.array([1 if os.path.exists(path) else 0], np.int64)
    comm.all_reduce(seeing)
    if seeing[0] == 0:
        raise InputError(f"{path} does not exist")
    if seeing[0] == comm.size:
        return
    with comm.together(), comm.working(f"waiting for {path}"):
        wait_for_path(path)


@contextlib.contextmanager
def scratch_folder(comm: Communicator, path: str | Path) -> Iterator[Path]:
    """Collective. A folder beside `path` that all ranks see. It is removed on leaving, or after a kill."""

    def make() -> Path:
        with writing(path):
            folder = draft_of(Path(os.path.realpath(path)))
            folder.mkdir()
        return folder

    folder = comm.ask_root(make)
    try:
        wait_until_visible(comm, folder)
        yield folder
        comm.barrier()
    finally:
        if comm.rank == 0:
            discard(folder)
