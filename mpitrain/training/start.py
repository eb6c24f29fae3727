"""One start of a run, new or resumed, as far as it can be settled before any memory is taken or any file changed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Mark, differences, keys_with, to_changes
from mpitrain.console import Console
from mpitrain.resolve.setup import Setup, settle
from mpitrain.run import migration
from mpitrain.run.folder import RunFolder, records_until
from mpitrain.run.progress import Progress
from mpitrain.training.milestones import Milestones
from mpitrain.training.rate import begin_ramp
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.choosing import newest


@dataclass
class Start:
    folder: RunFolder
    setup: Setup
    progress: Progress
    earlier: Config | None = None
    """The settings of the checkpoint that it resumes from."""
    is_saved: bool = False
    """Whether a checkpoint holds `progress` as it is."""
    plan: dict[str, Any] | None = None
    """What the planner wants to know at the next start."""

    @property
    def milestones(self) -> Milestones:
        return Milestones(self.setup, self.progress)

    @property
    def has_nothing_to_do(self) -> bool:
        return self.is_saved and self.milestones.finished


def settle_start(comm: Communicator, out: Path, changes: Changes, console: Console) -> Start:
    """Collective."""
    folder = RunFolder(comm, out, console)
    folder.survey()
    checkpoint = newest(comm, out, console)
    setup = settle(comm, changes, checkpoint, console)
    if checkpoint:
        return resumed_start(folder, setup, checkpoint)
    progress = Progress(
        corpora=[corpus.digest for corpus in setup.corpora],
        position=setup.batches().first,
        validated=-1 if setup.config.train.init else 0,
        base=setup.base,
        longest_warmup=setup.longest_warmup,
    )
    return Start(folder, setup, progress)


def resumed_start(folder: RunFolder, setup: Setup, checkpoint: Checkpoint) -> Start:
    earlier = checkpoint.config
    progress = Progress(**checkpoint.progress)
    # A base that has moved is recorded at once, so that the checkpoint opens without being told again.
    start = Start(folder, setup, progress, earlier, is_saved=progress.base == setup.base)
    progress.base = setup.base
    progress.longest_warmup = setup.longest_warmup
    if progress.is_healthy:
        progress.healthy_steps = progress.results()
    if Milestones(setup.with_changes(to_changes(earlier)), progress).finished:
        progress.finished_steps = sorted({*progress.finished_steps, *progress.results()})
    for key, phrase in differences(earlier, setup.config).items():
        if key not in keys_with(Mark.ONE_START):
            folder.console.say(f"From step {progress.step + 1}, changing {phrase}.")
    begin_ramp(progress, earlier, setup.config)
    if "tokens_seen" not in checkpoint.progress:
        count = partial(migration.tokens_seen, folder.path, progress.step, earlier.train.batch_tokens)
        progress.tokens_seen = folder.comm.ask_root(count)
    if setup.config.train.best_by != earlier.train.best_by:
        choose_best_again(start)
    return start


def choose_best_again(start: Start) -> None:
    """Collective. By the new `train.best_by`, from the validations in the log."""
    folder, progress = start.folder, start.progress
    records = records_until(folder.metrics, progress)
    choose = partial(start.milestones.best_among, records, folder.found)
    best, best_of_all, since_best = folder.comm.ask_root(choose)
    progress.best = best
    progress.since_best = since_best
    start.is_saved = False
    by = f"By {start.setup.config.train.best_by}"
    if best is None:
        folder.console.say(f"{by}, no checkpoint so far has a score; the next validation will be the best.")
    elif best["step"] == best_of_all:
        folder.console.say(f"{by}, the best checkpoint is that of step {best['step']}.")
    else:
        folder.console.warn(
            f"step {best_of_all} had the best score, but its checkpoint was not kept. "
            f"{by}, the best that is left is that of step {best['step']}."
        )
