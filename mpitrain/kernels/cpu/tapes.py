"""The CPU's counterpart of CUDA graphs: jobs that were recorded run again, with no Python between them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from mpitrain.kernels.interface import T

FORWARD_KERNELS = {
    *("add", "matmul", "norm", "head_norm", "residual", "activate", "embed", "place_rows", "rotate"),
    *("attend", "attend_by_span", "join_spans"),
}
"""Without dropout, the back end reads and writes no value on their behalf. Work with other kernels always runs anew."""
MOST_TAPES = 16


@dataclass
class Tape:
    steps: list[bytes | Callable[[], object]] = field(default_factory=list)
    """Runs of jobs, and Python's calls between them."""
    kept: list[Any] = field(default_factory=list)
    """All that the jobs point at."""
    is_whole: bool = True
    result: Any = None

    def add_job(self, kernel: str, job: bytes, pointed_at: Any) -> None:
        self.is_whole &= kernel in FORWARD_KERNELS
        self.kept.append(pointed_at)
        if self.steps and isinstance(self.steps[-1], bytes):
            self.steps[-1] += job
        else:
            self.steps.append(job)


class Tapes(threading.local):
    """Each thread has its own, so none records another's calls."""

    def __init__(self, run_jobs: Callable[[bytes], None]) -> None:
        self.run_jobs = run_jobs
        self.by_key: dict[Hashable, Tape | None] = {}
        """None for a key that has been seen only once, as most of a beam search's are."""
        self.recording: Tape | None = None

    def replay(self, key: Hashable, work: Callable[[], T]) -> T:
        if key not in self.by_key:
            if len(self.by_key) == MOST_TAPES:
                self.by_key.clear()
            self.by_key[key] = None
            return work()
        tape = self.by_key[key]
        if tape is None:
            return self._record(key, work)
        if not tape.is_whole:
            return work()
        for step in tape.steps:
            self.run_jobs(step) if isinstance(step, bytes) else step()
        return tape.result

    def between(self, call: Callable[[], object]) -> None:
        tape, self.recording = self.recording, None
        call()
        if tape:
            tape.steps.append(call)
            self.recording = tape

    def _record(self, key: Hashable, work: Callable[[], T]) -> T:
        self.recording = tape = Tape()
        try:
            tape.result = work()
        finally:
            self.recording = None
        self.by_key[key] = tape if tape.is_whole else Tape(is_whole=False)
        return tape.result
