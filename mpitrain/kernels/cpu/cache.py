"""Keeps the result of slow work on disk, whole or absent, for any number of processes at once."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import platformdirs

from mpitrain.errors import MpitrainError
from mpitrain.system.files import write_whole

PATIENCE = 180.0
"""Seconds to wait for another process's work before doing it too: that process may be suspended."""


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """One process makes the content while the others wait. If no folder can keep it, each makes its own."""
    if content := read(name):
        return content
    import filelock  # It brings in asyncio, which a warm start need not wait for.

    paths = [folder / name for folder in folders()]
    with ExitStack() as held:
        for path in paths:
            with suppress(OSError, NotImplementedError):  # The folder is read-only, or has no locks.
                with suppress(filelock.Timeout):
                    held.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=PATIENCE))
                break
        if content := read(name):
            return content
        content = make()
        for path in paths:
            with suppress(MpitrainError):
                write_whole(path, checksum(path, content) + content)
                break
        return content


def folders() -> Iterator[Path]:
    """The user's cache, then the node's. What they hold is run, so another user's folder will not do."""
    user = os.getuid()
    for folder in (
        platformdirs.user_cache_path("mpitrain"),
        Path(os.environ.get("TMPDIR") or "/tmp", f"mpitrain-{user}"),
    ):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid == user:
                yield folder


def checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def read(name: str) -> bytes | None:
    for folder in folders():
        path = folder / name
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == checksum(path, stored[32:]):
                return stored[32:]
    return None
