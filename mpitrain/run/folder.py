"""A run's folder: its settings, records and checkpoints. Rank 0 writes all but the checkpoints."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from mpitrain.comm import Communicator
from mpitrain.config import Config, to_toml
from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError, StoppedEarly
from mpitrain.run.files import BASE, ENDING, METRICS, SETTINGS, STARTS, is_prunable, kept_model, path_of, saved_steps
from mpitrain.run.metrics_log import MetricsLog
from mpitrain.run.progress import DivergedError, NotFiniteError, Progress
from mpitrain.run.provenance import end_record
from mpitrain.run.records import Record, cut_after, is_validation, read_records
from mpitrain.run.tensorboard import EventWriter
from mpitrain.storage import scratch_folder, wait_until_visible
from mpitrain.storage.lock import RunLock
from mpitrain.system import outputs
from mpitrain.system.files import discard, replacing, write_whole, writing


def write_records(path: Path, records: Iterable[Record]) -> None:
    with replacing(path) as file:
        for record in records:
            file.write(json.dumps(record).encode() + b"\n")


def is_before(progress: Progress, record: Record) -> bool:
    """What came after the checkpoint will be done again."""
    return record["step"] <= (progress.validated if is_validation(record) else progress.step)


def records_until(metrics: Path, progress: Progress) -> Iterator[Record]:
    return filter(partial(is_before, progress), read_records(metrics))


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def link_or_copy(source: Path, kept: Path) -> None:
    try:
        kept.hardlink_to(source.resolve())
    except OSError:  # It lies on another file system, or is another user's.
        with replacing(kept) as copy, source.open("rb") as original:
            shutil.copyfileobj(original, copy)


class RunFolder:
    def __init__(self, comm: Communicator, path: Path, console: Console) -> None:
        self.comm = comm
        self.console = console
        self.path = path
        self.checkpoints = path_of(path, 0).parent
        self.settings = path / SETTINGS
        self.metrics = path / METRICS
        self.starts = path / STARTS
        self.lock = RunLock(path, console)
        self.found: list[int] = []
        """The steps of the checkpoints that were there at the start."""
        self._log: MetricsLog | None = None

    def survey(self) -> None:
        """Collective. Finds the checkpoints. It changes nothing, so a start may still be refused."""

        def look_at_the_run() -> list[int]:
            self.lock.refuse_if_held()
            steps = saved_steps(self.path)
            taken = [path for path in (self.settings, self.metrics, self.path / ENDING) if path.exists()]
            if taken and not (steps or self.starts.exists()):
                raise InputError(f"{self.path} is not a run, and training would overwrite {taken[0]}")
            if not steps and outputs.is_model(self.path):
                raise InputError(f"{self.path} holds a model, which would hide the run; choose another --out")
            return steps

        self.found = self.comm.ask_root(look_at_the_run)
        if self.found:
            wait_until_visible(self.comm, path_of(self.path, self.found[-1]))

    @contextlib.contextmanager
    def occupy(
        self, config: Config, progress: Progress, start_record: Callable[[], Record], trunk: Path | None = None
    ) -> Iterator[None]:
        """Collective. Holds the folder for training from `progress` on, and records a failure that ends that."""
        with contextlib.ExitStack() as leave:
            with contextlib.ExitStack() as undo:
                self.comm.ask_root(lambda: self._take(undo))
                with scratch_folder(self.comm, self.checkpoints / "step") as probe, self.comm.together():
                    if self.comm.local_rank == 0 and not os.access(probe, os.W_OK):
                        raise InputError(f"{self.path} is read-only on {self.comm.hosts[self.comm.rank]}")
                self.comm.ask_root(lambda: self._begin(config, progress, start_record(), trunk, leave))
                undo.pop_all()
            try:
                yield
            except StoppedEarly as stop:
                self.record_end("stopped", progress.step, str(stop))
                raise
            except BaseException as error:
                # Rank 0 records what all ranks know. Any other failure may be known on this rank alone.
                is_common = isinstance(error, NotFiniteError | DivergedError) or hasattr(error, "raised_on")
                if self.comm.rank == 0 or not is_common:
                    kind = (
                        "" if isinstance(error, MpitrainError) else f"{type(error).__name__} on rank {self.comm.rank}: "
                    )
                    self._write_end("failed", progress.step, f"{kind}{error}")
                raise

    def _take(self, undo: contextlib.ExitStack) -> None:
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
        undo.callback(self.lock.release)
        self.lock.take()
        if saved_steps(self.path) != self.found:
            raise InputError(f"another job trained in {self.path} while this one was starting; run the command again")

    def _begin(
        self, config: Config, progress: Progress, start: Record, trunk: Path | None, leave: contextlib.ExitStack
    ) -> None:
        leave.callback(self.lock.release)
        events = EventWriter(self.path, progress.step) if config.train.tensorboard else None
        for draft in self.checkpoints.glob(".step-*.partial*"):  # With the lock held, nobody is writing these.
            discard(draft)
        starts = read_records(self.starts)
        if trunk:  # A branch has its trunk's history.
            starts = (earlier for earlier in read_records(trunk / STARTS) if earlier["step"] < progress.step)
            write_records(self.metrics, records_until(trunk / METRICS, progress))
        write_records(self.starts, itertools.chain(starts, [start]))
        (self.path / ENDING).unlink(missing_ok=True)
        if progress.base:
            self._keep_base(Path(progress.base["source"]), is_new=not self.found)
        write_whole(self.settings, to_toml(config).encode())
        with writing(self.metrics):
            cut_after(self.metrics, partial(is_before, progress))
        self.set_aside(after=progress.step, why="damaged")
        self._log = MetricsLog(self.metrics, events, self.lock.confirm)
        leave.callback(self._log.close)

    def _keep_base(self, source: Path, is_new: bool) -> None:
        """A base that is another run's checkpoint may be pruned, and this run's checkpoints are useless without it."""
        kept = self.path / BASE
        if is_prunable(source) and (is_new or not kept.exists()):
            kept.unlink(missing_ok=True)
            link_or_copy(source, kept)

    def keep_model(self, source: str, digest: str) -> None:
        """Collective. Likewise for a model that every start must read."""
        kept = kept_model(self.path, digest)
        if is_prunable(Path(source)):
            self.comm.ask_root(lambda: None if kept.exists() else link_or_copy(Path(source), kept))

    def set_aside(self, after: int, why: str) -> None:
        """For rank 0. Later checkpoints get a name that no command takes."""
        for path in (path_of(self.path, step) for step in saved_steps(self.path) if step > after):
            aside = path.replace(path.with_suffix(f".h5.{why}"))
            self.console.say(f"The {why} checkpoint is now {aside}; delete it when you like.")

    def record_end(self, state: str, step: int, cause: str = "") -> None:
        """For an end that all ranks know of."""
        if self.comm.rank == 0:
            self._write_end(state, step, cause)

    def _write_end(self, state: str, step: int, cause: str) -> None:
        """The first rank to fail has the true cause, so none replaces the file. A failure here must not hide it."""
        with contextlib.suppress(OSError, MpitrainError):
            if self.comm.rank == 0:
                self.lock.confirm()
            with (self.path / ENDING).open("x") as file:
                file.write(json.dumps(end_record(state, step, cause)) + "\n")

    def log(self, record: Record) -> None:
        """It neither communicates nor touches the file system."""
        if self._log:
            self._log.append(record)

    @property
    def log_has_failed(self) -> bool:
        """Only rank 0 knows. `sync` tells all ranks why."""
        return bool(self._log and self._log.failure)

    def flush_log(self) -> None:
        """Returns once the metrics are on the disk. Any thread may call it, and it does nothing except on rank 0."""
        if self._log:
            self._log.flush()

    def sync(self) -> None:
        """Collective. Raises on all ranks if the metrics could not be written."""
        self.comm.ask_root(self.flush_log)

    def warn_of_room(self, checkpoint_bytes: int, count: int) -> None:
        """Collective. `count` is the most checkpoints that there will be at one time."""
        needed = checkpoint_bytes * max(count - len(self.found), 1)
        free = self.comm.ask_root(lambda: shutil.disk_usage(self.checkpoints).free)
        if free < needed:
            self.console.warn(
                f"the disk of {self.path} has {free / 1e6:,.1f} MB free, and the checkpoints may need "
                f"{needed / 1e6:,.1f} MB. Make room, or lower train.keep."
            )
