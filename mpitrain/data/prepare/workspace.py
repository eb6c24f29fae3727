"""The folder in which `prepare` works. It outlasts a stop or a kill, so that the same command goes on from there."""

import contextlib
import itertools
import os
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mpitrain.comm import CommError, Communicator
from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError
from mpitrain.storage import wait_until_visible
from mpitrain.storage.lock import InUseError, RunLock
from mpitrain.system.files import discard, draft_of, write_whole, writing

T = TypeVar("T")


class WorkFolder:
    def __init__(self, comm: Communicator, out: Path, path: Path) -> None:
        self.comm = comm
        self.out = out
        self.path = path
        self._kept_before = set(path.glob("*.pickle")) if comm.rank == 0 else set()
        self._has_kept = False

    @property
    def has_advanced(self) -> bool:
        """On the root. Whether this start has kept anything, without which another would be in vain."""
        return self._has_kept or set(self.path.glob("*.pickle")) != self._kept_before

    def keep(self, name: str, value: object) -> None:
        """On one rank."""
        write_whole(self.path / f"{name}.pickle", pickle.dumps(value))
        self._has_kept = True

    def recall(self, name: str) -> Any:
        """On one rank. None unless it has been kept."""
        with contextlib.suppress(FileNotFoundError):
            return pickle.loads((self.path / f"{name}.pickle").read_bytes())
        return None

    def once(self, name: str, compute: Callable[[], T], for_all: bool = False) -> T | None:
        """Collective, as `compute` is. The root's result, perhaps from an earlier start; others may get None."""
        if self.comm.ask_root((self.path / f"{name}.pickle").exists):
            value = self.recall(name) if self.comm.rank == 0 else None
        else:
            value = compute()
            self.comm.ask_root(lambda: self.keep(name, value))
        return self.comm.broadcast_object(value) if for_all else value


@contextlib.contextmanager
def workspace(
    comm: Communicator, out: Path, job: str, console: Console, check: Callable[[], None]
) -> Iterator[WorkFolder]:
    """Collective. `job` identifies the root's inputs and options; what another job left is cleared.

    The folder goes when the work is done or refused. No other `prepare` touches it while its owner lives: one with
    the same job waits, as the tasks of an array may, and calls `check` meanwhile. Any other is refused.
    """
    final = Path(os.path.realpath(out))
    folder = final.with_name(f".{final.name[:200]}.unfinished")
    lock = RunLock(folder, console)

    def claim() -> Path | None:
        with writing(out):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.geteuid() or folder.is_symlink():  # What lies in it is trusted.
                raise InputError(f"{folder} is another user's unfinished work: remove it, or give another --out")
            try:
                lock.take()
            except FileNotFoundError:  # Its owner has just ended, and taken the folder along.
                return None
            except InUseError:
                if folder.exists() and not (folder / job).exists():
                    raise
                return None
            for other in folder.iterdir():
                if other.is_dir() and other.name != job:
                    discard(other)
            (folder / job).mkdir(exist_ok=True)
        return folder / job

    is_over = False
    try:
        tries = itertools.count(1)
        while not (path := comm.ask_root(claim)):
            if next(tries) == 1:
                console.say(f"Another job is preparing {out} from the same files; waiting for it.")
                lock.console = Console(False)
            check()
        wait_until_visible(comm, path)
        yield WorkFolder(comm, out, path)
        comm.barrier()
        is_over = True
    except MpitrainError as error:
        is_over = not isinstance(error, CommError)
        error.args = (
            re.sub(f"cannot write {re.escape(str(folder))}[^:]*", lambda _: f"cannot write {out}", str(error)),
        )
        raise
    finally:
        if comm.rank == 0:
            if is_over and os.path.exists(lock.path):
                with contextlib.suppress(OSError):  # It moves first, so that no job claims what is half removed.
                    discard(folder.rename(draft_of(folder)))
            lock.release()
            with contextlib.suppress(OSError):  # It is empty if the disk had no room even for the lock.
                folder.rmdir()
