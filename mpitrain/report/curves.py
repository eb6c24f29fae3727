"""A run's metrics as curves, read in one pass and in memory that does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mpitrain.config import to_changes
from mpitrain.errors import InputError
from mpitrain.run.files import METRICS, STARTS
from mpitrain.run.migration import settings_of
from mpitrain.run.records import Record, is_validation, mean_score, read_records

MOST_POINTS = 400
MOST_CURVES = 64
NOT_DRAWN = {"step", "tokens", "tokens_seen", "seconds", "epoch", "source_rows", "target_rows"}


class Point(NamedTuple):
    step: float
    tokens: float
    seconds: float
    value: float


class Curve:
    """Means of neighbouring points. Whenever there are too many, each two become one."""

    def __init__(self) -> None:
        self._means: list[Point] = []
        self._points_a_mean = 1
        self._sums = [0.0, 0.0, 0.0, 0.0]
        self._count = 0

    def add(self, step: float, tokens: float, seconds: float, value: float) -> None:
        sums = self._sums  # Written out, since this runs for every number in the metrics.
        sums[0] += step
        sums[1] += tokens
        sums[2] += seconds
        sums[3] += value
        self._count += 1
        if self._count < self._points_a_mean:
            return
        self._means.append(self._open_mean())
        self._sums = [0.0, 0.0, 0.0, 0.0]
        self._count = 0
        if len(self._means) == MOST_POINTS:
            pairs = zip(self._means[::2], self._means[1::2], strict=True)
            self._means = [Point(*((a + b) / 2 for a, b in zip(*pair, strict=True))) for pair in pairs]
            self._points_a_mean *= 2

    def points(self) -> list[Point]:
        return [*self._means, self._open_mean()] if self._count else self._means

    def _open_mean(self) -> Point:
        return Point(*(total / self._count for total in self._sums))


def is_number(value: object) -> bool:
    """Not one so large that sums of it, or an axis around it, would overflow."""
    return isinstance(value, (int, float)) and abs(value) < 1e200


def values_of(record: Record) -> Iterator[tuple[str, Any]]:
    """What can be drawn, with the keys that callbacks add, and the scores of each corpus if there are several."""
    yield from record.items()
    if is_number(record.get("tokens")) and is_number(record.get("seconds")) and record["seconds"] > 0:
        yield "throughput", record["tokens"] / record["seconds"]
    corpora = record.get("valid")
    if isinstance(corpora, dict) and len(corpora) > 1:
        for name, scores in corpora.items():
            for score in ("loss", "bleu", "accuracy", "reward") if isinstance(scores, dict) else ():
                yield f"valid_{score}: {name}", scores.get(score)


class RunHistory:
    def __init__(self, path: Path) -> None:
        if not (path / METRICS).is_file():
            raise InputError(f"{path} is not a run: it has no {METRICS}")
        self.path = path
        self.starts = list(read_records(path / STARTS))
        self.curves: dict[str, Curve] = {}
        self.now = Point(step=0, tokens=0, seconds=0, value=0)
        """How far the run has come."""
        self.restarts: dict[int, Point] = {}
        self.sampled: Record | None = None
        """The last validation that has sample sentences."""
        self.validation: Record = {}
        """The last one."""
        self.best_loss = math.inf
        self.highest: dict[str, float] = {}
        """The best of each score that is better when higher."""
        self.branched_at = max((start["step"] for start in self.starts if start.get("is_branch")), default=0)
        config = settings_of(path)
        self.settings = to_changes(config) if config else {}
        """By "section.key", and empty if they cannot be read."""
        restart_steps = {start["step"] for start in self.starts[1:]}
        if 0 in restart_steps:
            self.restarts[0] = self.now
        for record in read_records(path / METRICS):
            self._add(record)
            if record["step"] in restart_steps:
                self.restarts[record["step"]] = self.now

    def _add(self, record: Record) -> None:
        step = record["step"]
        tokens = self.now.tokens + (record["tokens"] if is_number(record.get("tokens")) else 0)
        seconds = self.now.seconds + (record["seconds"] if is_number(record.get("seconds")) else 0)
        self.now = Point(step, tokens, seconds, 0)
        for key, value in values_of(record):
            if key in NOT_DRAWN or not is_number(value):
                continue
            if key not in self.curves and len(self.curves) < MOST_CURVES:
                self.curves[key] = Curve()
            if key in self.curves:
                self.curves[key].add(step, tokens, seconds, value)
        if record.get("samples"):
            self.sampled = record
        if is_validation(record):
            self._note_validation(record)

    def _note_validation(self, record: Record) -> None:
        self.validation = record
        if record["step"] <= self.branched_at:  # A branch has its trunk's history, but its own best.
            return
        if is_number(loss := mean_score(record, "loss")):
            self.best_loss = min(loss, self.best_loss)
        for score in ("bleu", "accuracy", "reward"):
            if is_number(value := mean_score(record, score)):
                self.highest[score] = max(value, self.highest.get(score, value))

    @property
    def final_loss(self) -> float | None:
        loss = mean_score(self.validation, "loss")
        return loss if is_number(loss) else None

    @property
    def flops(self) -> float | None:
        """What the model needed for all steps, by each start's typical batch. None if a start did not record that."""
        rates: list[Any] = [start.get("flops_per_token") for start in self.starts]
        if not (rates and all(map(is_number, rates))):
            return None
        reached = [self.restarts.get(start["step"], self.now).tokens for start in self.starts[1:]]
        # A start that was lost is followed by one from an earlier step.
        edges = [0, *(min(reached[number:]) for number in range(len(reached))), self.now.tokens]
        return sum(rate * (last - first) for rate, (first, last) in zip(rates, pairwise(edges), strict=True))

    def is_derived(self, key: str) -> bool:
        """Whether this setting follows from others, and so changes with them in a sweep."""
        by_tokens = self.settings["train.epochs"] or self.settings["train.total_tokens"]
        return key == "train.steps" and bool(by_tokens or self.settings["train.anneal"])
