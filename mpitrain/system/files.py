"""Atomic writes: a name appears only when its content is whole, and a hidden draft stands in until then."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mpitrain.errors import InputError, MpitrainError
from mpitrain.system import processes

DRAFT = re.compile(r"\..*\.(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-[0-9a-f]{8}\.partial.*", re.DOTALL)
"""A draft's name; or that of a file which Open MPI keeps beside it while it is open."""
DESCRIPTOR = re.compile(r"/dev/std(in|out|err)|/(dev|proc/\w+)/fd/\d+")
ABANDONED_SECONDS = 6 * 3600
"""Another machine's processes cannot be seen, so its drafts count as abandoned after this long untouched."""


def is_stream(path: str | Path) -> bool:
    """Whether it is a pipe, a device, or an open descriptor such as /dev/stdout, even with a file behind it.

    Only this process can use a stream, and only once: it cannot be renamed, sought in or opened by another rank.
    """
    if DESCRIPTOR.fullmatch(os.path.abspath(path)):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def machine_tag() -> str:
    """Marks the drafts whose writers this process could see."""
    identity = processes.pid_namespace() or socket.gethostname()
    return f"{zlib.crc32(identity.encode()):08x}"


def _is_abandoned(draft: Path, machine: str, process: int) -> bool:
    if machine == machine_tag():
        return not processes.is_alive(process)
    last_touched = max(entry.stat().st_mtime for entry in (draft, *draft.glob("*")))
    return time.time() - last_touched > ABANDONED_SECONDS


def discard(path: Path) -> None:
    """Removes a file or a folder, if it is there and can be removed."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def draft_of(path: Path) -> Path:
    """An unused name beside `path`. Clears what killed writers left in that folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(".*.partial*"):
        with contextlib.suppress(OSError):  # A second job may be clearing it too.
            writer = DRAFT.fullmatch(other.name)
            if writer and _is_abandoned(other, writer["machine"], int(writer["process"])):
                discard(other)
    return path.with_name(f".{path.name[:48]}.{machine_tag()}-{os.getpid()}-{secrets.token_hex(4)}.partial")


def publish(draft: Path, path: Path) -> None:
    """Gives a synced draft its name, durably."""
    with contextlib.suppress(OSError):
        shutil.copymode(path, draft)
    os.replace(draft, path)
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Reports a failure under the name that the user knows, not a draft's."""
    try:
        yield
    except OSError as error:
        wrong_place = PermissionError | FileNotFoundError | FileExistsError
        wrong_kind = IsADirectoryError | NotADirectoryError
        kind = InputError if isinstance(error, wrong_place | wrong_kind) else MpitrainError
        reason = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise kind(f"cannot write {path}: {reason or error}") from error


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """A file to fill, which replaces `path` atomically and durably on leaving. A stream is written directly.

    A link is followed, the old file's mode is kept, and an OSError becomes a message that names `path`.
    """
    with writing(path):
        if is_stream(path):
            with open(path, "ab") as stream:
                yield stream
            return
        final = Path(os.path.realpath(path))
        draft = draft_of(final)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            publish(draft, final)
        finally:
            discard(draft)


def write_whole(path: str | Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
