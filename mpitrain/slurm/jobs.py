"""Which jobs train in which folders, from the queue and from the scripts that `submit` keeps."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.slurm import notes, queries
from mpitrain.slurm.arrays import for_task, tasks_of
from mpitrain.slurm.script import LABEL
from mpitrain.slurm.submission import log_name, script_copy

READ_BYTES = 1 << 22


@dataclass(frozen=True)
class KnownJob:
    id: str
    """As squeue shows it: 41, or 41_3 for a task of an array."""
    state: str | None = None
    """Slurm's word; "" if it has forgotten the job, and None if it does not answer."""
    reason: str = ""
    """Why it waits."""
    log: Path | None = None
    cause_note: Path | None = None
    submitted: float = 0.0

    @property
    def is_waiting(self) -> bool:
        return self.state in queries.WAITING

    @property
    def is_running(self) -> bool:
        return self.state in queries.RUNNING

    @property
    def other_state(self) -> str | None:
        """The word to show for a job that neither waits, runs nor has ended here: `suspended`, or Slurm's own."""
        if self.state in queries.SUSPENDED:
            return "suspended"
        if not self.state or self.state in queries.WAITING | queries.RUNNING | queries.CLOSING | queries.ENDED:
            return None
        return self.state

    def cause(self) -> str | None:
        """Why it failed; "" if it began and gave no reason, and None if it has not begun, or ended well."""
        try:
            with open(self.cause_note or "", encoding="utf-8", errors="replace") as note:
                return note.readline(READ_BYTES).strip().removeprefix("mpitrain: ")
        except OSError:
            return None

    def last_state(self) -> str:
        """Also asks the accounts, which outlast the queue."""
        if self.state == "":
            return min(queries.recorded_states(self.id), default="")
        return self.state or ""


class Jobs:
    """This user's jobs, and those that were submitted from `folder`. Without Slurm, only the latter."""

    def __init__(self, folder: Path) -> None:
        mine = ["--array", f"--user={os.getuid()}"]
        rows = queries.squeue(mine, ["%i", "%A", "%F", "%T", "%Z"])
        reasons = dict(queries.squeue(mine, ["%i", "%r"]) or ()) if rows else {}
        self._state_if_absent = None if rows is None else ""
        self._queue: dict[str, KnownJob] = {}
        scripts = set(folder.absolute().glob(script_copy(Path(), "*").name))
        for job, number, array, state, where in rows or ():
            self._queue[job] = KnownJob(job, state, reasons.get(job, ""))
            # A process knows its job by the plain number, which the waiting tasks of an array share.
            self._queue.setdefault(number, self._queue[job])
            scripts.add(script_copy(Path(where), array if "_" in job else job))

        self.by_run: dict[Path, list[KnownJob]] = {}
        """What `submit` has queued for each run's real path, oldest first."""
        found = (pair for script in scripts for pair in self._read(script))
        for run, known in sorted(found, key=lambda pair: pair[1].submitted):
            self.by_run.setdefault(run, []).append(known)

    def find(self, job: str) -> KnownJob:
        return self._queue.get(job) or KnownJob(job, self._state_if_absent)

    def _read(self, script: Path) -> Iterator[tuple[Path, KnownJob]]:
        number = script.stem.removeprefix("mpitrain-")
        try:
            with script.open(encoding="utf-8") as file:
                label = json.loads(file.read(READ_BYTES).partition(f"\n{LABEL}")[2].partition("\n")[0])
            submitted = script.stat().st_mtime
            for task in tasks_of(label["array"]) if label["array"] else [None]:
                job = self.find(number if task is None else f"{number}_{task}")
                log = script.parent / log_name(label["log"], number, task)
                folder = label["grid"][task] if label.get("grid") else for_task(label["run"], task)
                run = Path(os.path.realpath(script.parent / folder))
                cause_note = script.parent / notes.cause_name(job.id)
                yield run, replace(job, log=log, cause_note=cause_note, submitted=submitted)
        except (OSError, ValueError, LookupError, TypeError, InputError):
            return  # The script is gone, does not train, or was edited.
