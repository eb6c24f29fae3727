"""A run's folder: its settings, records and checkpoints. Rank 0 writes all but the checkpoints."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from mpitrain.comm import Communicator
from mpitrain.config import Config, to_toml
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.storage import scratch_folder, wait_until_visible, write_whole, writing
from mpitrain.storage.publish import discard
from mpitrain.training.claim import RunLock
from mpitrain.training.step import Progress
from mpitrain.training.tensorboard import EventWriter
from mpitrain.weights.checkpoint import Checkpoint, newest, path_of, saved_steps

Record = dict[str, Any]


def read_records(path: Path) -> list[Record]:
    """The lines of a JSON Lines file, but for those that a crash has torn."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and isinstance(record.get("step"), int)]


def write_records(path: Path, records: Iterable[Record]) -> None:
    write_whole(path, "".join(json.dumps(record) + "\n" for record in records).encode())


class RunFolder:
    """All public methods are collective."""

    def __init__(self, comm: Communicator, path: Path, console: Console) -> None:
        self.comm, self.path, self.console, self.checkpoints = comm, path, console, path_of(path, 0).parent
        self.settings, self.metrics, self.starts = path / "config.toml", path / "metrics.jsonl", path / "starts.jsonl"
        self.claim, self.found = RunLock(path, console), list[int]()
        self.lines: TextIO | None = None
        self.events: EventWriter | None = None

    def survey(self) -> Checkpoint | None:
        """The checkpoint to resume from. It changes nothing, so a start may still be refused."""

        def look() -> list[int]:
            self.claim.refuse_if_held()
            steps, taken = saved_steps(self.path), [path for path in (self.settings, self.metrics) if path.exists()]
            if taken and not (steps or self.starts.exists()):
                raise InputError(f"{self.path} is not a run, and training would overwrite {taken[0]}")
            return steps

        self.found = self.comm.on_root(look)
        if self.found:
            wait_until_visible(self.comm, path_of(self.path, self.found[-1]))
        return newest(self.comm, self.path, self.console)

    @contextlib.contextmanager
    def occupy(self, config: Config, progress: Progress, start: Record) -> Iterator[None]:
        """Holds the folder for training from `progress` on."""
        with contextlib.ExitStack() as leave:
            with contextlib.ExitStack() as undo:
                self.comm.on_root(lambda: self._claim(undo))
                with scratch_folder(self.comm, self.checkpoints / "step") as probe, self.comm.together():
                    if not os.access(probe, os.W_OK):
                        raise InputError(f"{self.path} is read-only on {self.comm.hosts[self.comm.rank]}")
                self.comm.on_root(lambda: self._begin(config, progress, start, leave))
                undo.pop_all()
            yield

    def _claim(self, undo: contextlib.ExitStack) -> None:
        try:
            for folder in [*reversed(self.checkpoints.parents), self.checkpoints]:
                if not folder.is_dir():
                    folder.mkdir(exist_ok=True)
                    undo.callback(remove_if_empty, folder)
        except OSError as error:
            reason = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cannot make the run folder {self.path}: {reason}") from None
        if not os.access(self.path, os.W_OK):
            raise InputError(f"cannot write in {self.path}: it is read-only. Choose another --out.")
        undo.callback(self.claim.release)
        self.claim.take()
        if saved_steps(self.path) != self.found:
            raise InputError(f"another job trained in {self.path} while this one was starting; run the command again")

    def _begin(self, config: Config, progress: Progress, start: Record, leave: contextlib.ExitStack) -> None:
        leave.callback(self._close)
        self.events = EventWriter(self.path, progress.step) if config.train.tensorboard else None
        for draft in self.checkpoints.glob(".step-*.partial"):  # with the claim held, nobody is writing these
            discard(draft)
        write_records(self.starts, [*read_records(self.starts), start])
        write_whole(self.settings, to_toml(config).encode())
        records = read_records(self.metrics)  # what came after the checkpoint will be done again
        kept = (one for one in records if one["step"] <= (progress.validated if "valid_loss" in one else progress.step))
        write_records(self.metrics, kept)
        for damaged in (path_of(self.path, step) for step in self.found if step > progress.step):
            aside = damaged.replace(damaged.with_suffix(".h5.damaged"))
            self.console.say(f"The damaged checkpoint is now {aside}; delete it when you like.")
        self.lines = self.metrics.open("a")

    def _close(self) -> None:
        if self.events:
            self.events.close()
        if self.lines:
            with contextlib.suppress(OSError):  # `log` has reported it
                self.lines.close()
        self.claim.release()

    def log(self, record: Record) -> None:
        with self.comm.together():
            if self.lines:
                self.claim.confirm()
                with writing(self.metrics):
                    print(json.dumps(record), file=self.lines, flush=True)
            if self.events:
                self.events.log(record)

    def sync(self) -> None:
        """Before a checkpoint, so that the metrics never lag behind it."""
        with self.comm.together(), self.comm.busy(f"syncing {self.metrics}"), writing(self.metrics):
            if self.lines:
                self.claim.confirm()
                os.fsync(self.lines.fileno())

    def prune(self, keep: int, best: int | None) -> None:
        def prune() -> None:
            for step in saved_steps(self.path)[: -keep or 0]:
                if step != best:
                    path_of(self.path, step).unlink(missing_ok=True)

        self.comm.on_root(prune)

    def warn_of_room(self, checkpoint_bytes: int, count: int) -> None:
        """`count` is the most checkpoints that there will be at one time."""
        needed = checkpoint_bytes * max(count - len(self.found), 1)
        if (free := self.comm.on_root(lambda: shutil.disk_usage(self.checkpoints).free)) < needed:
            self.console.say(
                f"WARNING: the disk of {self.path} has {free / 1e6:,.1f} MB free, and the checkpoints may need "
                f"{needed / 1e6:,.1f} MB. Make room, or lower train.keep."
            )


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
