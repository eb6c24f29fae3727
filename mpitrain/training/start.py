"""One start of a run, new or resumed, as far as it can be settled before any memory is taken or any file changed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Mark, changes_to, differences, keys_with
from mpitrain.console import Console
from mpitrain.losses import loss_of
from mpitrain.resolve.setup import Setup, settle
from mpitrain.run import migration
from mpitrain.run.folder import RunFolder, records_until
from mpitrain.run.progress import Progress
from mpitrain.training.milestones import Milestones
from mpitrain.training.rate import join_schedules
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.choosing import newest, open_checkpoint, split_step
from mpitrain.weights.opening import record_of

MIXTURE = ("data.weights", "data.temperature", "data.window")
REWARD_SETTINGS = ("train.rewards", "train.max_new_tokens", "train.eval_sentences")
LOSS_SETTINGS = ("train.loss", "train.beta", "train.simpo_gamma", "train.cpo_alpha")


@dataclass
class Start:
    folder: RunFolder
    setup: Setup
    progress: Progress
    earlier: Config | None = None
    """The settings of the checkpoint that it resumes from."""
    is_saved: bool = False
    """Whether a checkpoint holds `progress` as it is."""
    trunk: Path | None = None
    """The run that this start branches from."""
    plan: dict[str, Any] | None = None
    """What the planner wants to know at the next start."""

    @property
    def milestones(self) -> Milestones:
        return Milestones(self.setup.config.train, self.progress, self.setup.corpora)

    @property
    def has_nothing_to_do(self) -> bool:
        return self.is_saved and self.milestones.finished


def settle_start(comm: Communicator, out: Path, changes: Changes, console: Console) -> Start:
    """Collective."""
    folder = RunFolder(comm, out, console)
    folder.survey()
    checkpoint = newest(comm, out, console)
    is_branch = checkpoint is None and bool(changes.get("train.branch"))
    if is_branch:
        checkpoint = open_checkpoint(changes["train.branch"], comm, "last")
        checkpoint.file.verify(comm)
        if checkpoint.run:  # The trunk may go on, and this run's config.toml must still mean the same.
            changes = {**changes, "train.branch": f"{split_step(changes['train.branch'])[0]}@{checkpoint.step}"}
    setup = settle(comm, changes, checkpoint, console, is_branch)
    if checkpoint is None:
        progress = Progress(setup.digests, setup.position, validated=-1 if setup.config.train.init else 0)
        if setup.origin and setup.origin.step is not None:
            progress.origin = record_of(comm, setup.origin)
        start = Start(folder, setup, progress)
    else:
        start = resumed_start(folder, setup, checkpoint, is_branch)
        join_schedules(start.progress, checkpoint.config, setup.config, is_warmup_given="train.warmup" in changes)
    start.progress.base = setup.base
    start.progress.reference = setup.reference
    start.progress.teacher = record_of(comm, setup.teacher) if setup.teacher else None
    start.progress.longest_warmup = setup.longest_warmup
    start.progress.places = setup.places_to_store()
    return start


def resumed_start(folder: RunFolder, setup: Setup, checkpoint: Checkpoint, is_branch: bool) -> Start:
    earlier = checkpoint.config
    progress = Progress(**checkpoint.progress)
    start = Start(folder, setup, progress, earlier)
    for key, phrase in differences(earlier, setup.config).items():
        if key not in keys_with(Mark.ONE_START):
            folder.console.say(f"From step {progress.step + 1}, changing {phrase}.")
    if "tokens_seen" not in checkpoint.progress:
        run = checkpoint.run or folder.path
        count = partial(migration.tokens_seen, run, progress.step, earlier.train.batch_tokens)
        progress.tokens_seen = folder.comm.ask_root(count)

    has_other_corpora = setup.digests != progress.corpora
    if is_branch:
        start.trunk = checkpoint.run or checkpoint.path
        progress.finished_steps = []
        progress.forget_best()
    else:
        # A base that has moved is recorded at once, so that the checkpoint opens without being told again.
        start.is_saved = progress.base == setup.base
        if has_other_corpora or Milestones(earlier.train, progress, setup.corpora).finished:
            progress.finished_steps = sorted({*progress.finished_steps, *progress.results()})
    if progress.is_healthy:
        progress.healthy_steps = progress.results()
    has_other_loss = changes_to(earlier, setup.config, LOSS_SETTINGS)
    if has_other_corpora or has_other_loss or changes_to(earlier, setup.config, MIXTURE):
        progress.forget_losses()
    # From now on the mean is over other validation sets, or of another loss or reward.
    scores_otherwise = has_other_loss and loss_of(setup.config.model, setup.config.train).validated
    rewards_otherwise = setup.config.train.samples and changes_to(earlier, setup.config, REWARD_SETTINGS)
    if has_other_corpora or scores_otherwise or rewards_otherwise:
        progress.forget_best()
    elif setup.config.train.best_by != earlier.train.best_by and not is_branch:
        choose_best_again(start)
    progress.corpora = setup.digests
    progress.position = setup.position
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
