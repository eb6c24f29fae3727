"""Runs a task over files of any length: in flat memory, in order, and on from where an earlier start stopped."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mpitrain.api.loading import LoadedModels
from mpitrain.api.outputs import Blocks, are_files, open_output
from mpitrain.console import Advance
from mpitrain.decode.remarks import RemarkCounts
from mpitrain.decode.replicas import RootDealer, Task
from mpitrain.errors import InputError, StoppedEarly
from mpitrain.stopping.monitor import Stop, StopMonitor
from mpitrain.stopping.signals import catching_signals
from mpitrain.version import __version__

DEVICE_BLOCKS = 16
"""A GPU takes this many of a CPU's blocks at a time."""
BLOCK_CHARACTERS = 1 << 22
"""For each replica, which bounds a block of long lines."""


@dataclass(frozen=True)
class Job:
    task: Task
    read: Callable[[Callable[[str], None]], Iterator[Any]]
    """Given where to say what it took, the items of the inputs."""
    render: Callable[[int, Any], str]
    """From an item's number and result to its output."""
    settings: Any
    """All else that the output depends on."""


class Stream:
    """Rank 0 reads and writes. The others take part in each block, and know only how many lines are done."""

    def __init__(
        self, loaded: LoadedModels, job: Job, inputs: Sequence[str], output: str, time_limit: str, began: float
    ) -> None:
        """`began` is by `time.monotonic`: the time limit covers loading the model too."""
        self.inputs = inputs
        self.output = output
        self.time_limit = time_limit
        self.began = began
        self.loaded = loaded
        self.job = job
        self.comm = loaded.comm
        self.console = loaded.console
        self.dealer = RootDealer(job.task)
        self.between_files = False
        self.done = 0
        self.tally = RemarkCounts()
        self.items: Iterator[Any] = iter(())
        self.block: list[Any] = []

    def run(self) -> None:
        rereadable = are_files(self.comm, self.inputs)
        total, digest = self.comm.ask_root(self.survey) if rereadable else (0, "")
        self.items = self.job.read((lambda text: None) if rereadable else self.console.say)
        self.between_files = rereadable and are_files(self.comm, [self.output])
        if self.between_files:
            self.run_in_blocks(total, digest)
        elif self.time_limit:
            raise InputError("--time-limit needs files for input and output, since nothing else can be continued")
        else:
            self.run_directly(total)
        self.tally.say(self.console)

    def survey(self) -> tuple[int, str]:
        """The input's length and digest. Reading it all also shows a fault in it before any work."""
        digest = hashlib.sha256()
        total = 0
        for item in self.job.read(self.console.say):
            digest.update(json.dumps(item).encode())
            total += 1
        return total, digest.hexdigest()

    def run_directly(self, total: int) -> None:
        with contextlib.ExitStack() as stack:
            with self.comm.together():
                write = stack.enter_context(open_output(self.output)) if self.comm.rank == 0 else len

            def keep(first: int, text: str) -> None:
                try:
                    write(text)
                except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
                    self.items = iter(())

            self.work(total, keep, self.comm.barrier)
            with self.comm.together():
                stack.close()

    def run_in_blocks(self, total: int, input_digest: str) -> None:
        precision = self.job.task.engine.kernels.precision
        identity = repr(
            (__version__, input_digest, self.loaded.digests(), self.loaded.spec, precision, self.job.settings)
        )
        blocks = Blocks(self.output, hashlib.sha256(identity.encode()).hexdigest())
        began = self.done = self.comm.ask_root(lambda: self.resume(blocks, total))
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(catching_signals())
            signals.began = self.began
            monitor = stack.enter_context(StopMonitor(self.comm, signals, time_limit=self.time_limit))
            try:
                self.work(
                    total,
                    keep=lambda first, text: blocks.add(first, text, self.tally),
                    check=lambda: monitor.check(self.done, "line"),
                )
            except Stop:
                if self.done > began:
                    monitor.ask_for_requeue()
                raise StoppedEarly(
                    f"stopped by {monitor.reason} after line {self.done:,} of {total:,}. "
                    f"Run the same command to continue {self.output}."
                ) from None
            self.comm.ask_root(lambda: self.publish(blocks, total))

    def resume(self, blocks: Blocks, total: int) -> int:
        for _, tally in blocks.read():
            self.tally = tally
        if self.tally.lines:
            self.console.say(f"Continuing after line {self.tally.lines:,} of {total:,}.")
            self.items = itertools.islice(self.items, self.tally.lines, None)
        elif blocks.others():
            self.console.say(f"The unfinished {self.output} has another input, model or settings; starting anew.")
        return self.tally.lines

    def publish(self, blocks: Blocks, total: int) -> None:
        with open_output(self.output) as write:
            written = 0
            for text, tally in blocks.read():
                write(text)
                written = tally.lines
            if written != total:
                raise InputError(
                    f"the input had {total:,} lines, but {written:,} were done: it or {blocks.folder} changed"
                )
        blocks.discard()

    def work(self, total: int, keep: Callable[[int, str], None], check: Callable[[], object]) -> None:
        """`keep` takes a block's first number and its output, on rank 0. All ranks call `check` between batches."""
        with self.console.progress(self.job.task.title, total, self.done) as advance:
            while count := self.comm.on_root(self.read_block, self.between_files):
                self.work_on_block(count, keep, check, advance if total else lambda done: None)

    def read_block(self) -> int:
        task = self.job.task
        engine = self.job.task.engine
        blocks = engine.mesh.data.size * (DEVICE_BLOCKS if engine.kernels.on_device else 1)
        room = blocks * BLOCK_CHARACTERS
        self.block = []
        for item in itertools.islice(self.items, blocks * task.block):
            self.block.append(item)
            room -= task.size(item)
            if room <= 0:
                break
        return len(self.block)

    def work_on_block(
        self, count: int, keep: Callable[[int, str], None], check: Callable[[], object], advance: Advance
    ) -> None:
        def pause(share: float) -> None:
            advance(self.done + int(share * count))
            check()

        def record() -> None:
            self.tally.add(results)
            keep(self.done, "".join(itertools.starmap(self.job.render, enumerate(results, self.done))))

        results = self.dealer.run(self.done, self.block, pause)
        self.comm.on_root(record, self.between_files)
        self.done += count
