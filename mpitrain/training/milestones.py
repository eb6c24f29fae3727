"""What a run's progress calls for: a validation, a checkpoint, or its end. It also keeps track of the best score."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from mpitrain.config import TrainConfig
from mpitrain.data.corpus import Corpus
from mpitrain.run.progress import NotFiniteError, Progress
from mpitrain.run.records import Record, is_validation, mean_score

SCORES = {name: name for name in ("loss", "bleu", "accuracy", "reward")} | {"mean_loss": "loss", "mean_bleu": "bleu"}
"""The means over the corpora that `train.best_by` has names for. Any other name is a callback's key."""


class Milestones:
    def __init__(self, config: TrainConfig, progress: Progress, corpora: Iterable[Corpus]) -> None:
        self.config = config
        self.progress = progress
        self.validates = bool(config.eval_every) and any(corpus.count("valid") for corpus in corpora)

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.config.patience <= self.progress.since_best

    @property
    def validation_due(self) -> bool:
        step = self.progress.step
        awaited = self.validates and self.progress.validated < step <= self.config.steps
        return awaited and (step % self.config.eval_every == 0 or step == self.config.steps)

    @property
    def finished(self) -> bool:
        return (self.progress.step >= self.config.steps or self.out_of_patience) and not self.validation_due

    @property
    def save_due(self) -> bool:
        step = self.progress.step
        intervals = (self.config.save_every, self.config.keep_every)
        return step == self.progress.best_step or any(every and step % every == 0 for every in intervals)

    def score(self, record: Record | None) -> float:
        """Higher is better. A record lacks a score if the run did not take it then."""
        name = SCORES.get(self.config.best_by)
        value = mean_score(record or {}, name) if name else (record or {}).get(self.config.best_by)
        if not isinstance(value, int | float):
            return -math.inf
        return -value if name == "loss" else value

    def note_validation(self, record: Record) -> None:
        progress = self.progress
        if not math.isfinite(mean_score(record, "loss") or 0):
            raise NotFiniteError(f"the validation loss at step {progress.step} is not finite")
        progress.validated = progress.step
        if progress.step == 0:  # It only shows where a fine-tune starts from.
            return
        progress.since_best += 1
        if self.score(record) > self.score(progress.best):
            progress.best = without_samples(record)
            progress.since_best = 0

    def best_among(self, records: Iterable[Record], kept_steps: Collection[int]) -> tuple[Record | None, int, int]:
        """The best validation that still has its checkpoint, the step of the best of all, and how many came after."""
        best = best_kept = None
        since_best = 0
        for record in records:
            if not is_validation(record) or record["step"] == 0:
                continue
            since_best += 1
            if self.score(record) > self.score(best):
                best = record
                since_best = 0
            if record["step"] in kept_steps and self.score(record) > self.score(best_kept):
                best_kept = without_samples(record)
        return (best_kept, best["step"], since_best) if best else (None, 0, 0)

    def ending(self) -> str:
        if self.out_of_patience and self.progress.step < self.config.steps:
            return (
                f"The validation {self.config.best_by} has not improved on step {self.progress.best_step} "
                f"in {self.progress.since_best} validation(s). A larger train.patience goes on."
            )
        length = "--epochs" if self.config.epochs else "--total-tokens" if self.config.total_tokens else "--steps"
        return f"A larger {length} goes on."


def without_samples(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "samples"}
