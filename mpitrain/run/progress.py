"""How far a run has come. With the weights and the optimizer's state, it is all that a resumed run needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mpitrain.errors import MpitrainError


class NotFiniteError(MpitrainError):
    pass


class DivergedError(MpitrainError):
    pass


@dataclass
class Progress:
    """Every rank holds the same. A checkpoint stores it as JSON, so a new field needs a default."""

    corpora: list[str]
    """Their digests."""
    position: Any
    """The epoch and cursor in each corpus."""
    step: int = 0
    updates: int = 0
    """Steps that were not skipped."""
    loss_scale: float = 2.0**16
    """Used under float16 only."""
    steps_at_scale: int = 0
    validated: int = 0
    """The step of the last validation; -1 while a fine-tune still awaits the one at step 0."""
    best: dict[str, Any] | None = None
    """The best validation's record."""
    since_best: int = 0
    tokens_seen: int = 0
    """Target tokens that carried loss."""
    recent_losses: list[float] = field(default_factory=list)
    recent_norms: list[float] = field(default_factory=list)
    """These two are what `train.skip_spikes` compares a step with."""
    expert_shares: dict[str, list[float]] = field(default_factory=dict)
    """By layer, each expert's share of the last update's tokens, which the next step evens out."""
    device: str = ""
    precision: str = ""
    processor: str = ""
    """These three are what the last start computed with."""
    base: Mapping[str, Any] | None = None
    """The model that holds the frozen weights, which a checkpoint leaves out."""
    origin: Mapping[str, Any] | None = None
    """The checkpoint that --init meant. By now its run may mean another."""
    reference: Mapping[str, Any] | None = None
    """The model that the run started from, if its loss needs that; with no source if the seed drew it."""
    teacher: Mapping[str, Any] | None = None
    longest_warmup: int | None = None
    """The preset's warm-up, while the user has given none and it follows the run's length."""
    ramp: dict[str, Any] | None = None
    """The climb to a rate that was raised on resuming: `from_step`, `from_rate` and `to_step`."""
    anneal_from: float | None = None
    """The rate from which an anneal falls, if it began on resuming."""
    places: dict[str, Any] = field(default_factory=dict)
    """Each corpus that the run has ever read, as of this start."""
    lowest_loss: float | None = None
    is_healthy: bool = True
    far_steps: int = 0
    """These three tell a run that diverges."""
    healthy_steps: list[int] = field(default_factory=list)
    """The last checkpoint that was saved in health, after the best one of that time."""
    finished_steps: list[int] = field(default_factory=list)
    """Where the run has finished before, with its best checkpoints then. Their scores may have been reported."""

    @property
    def best_step(self) -> int | None:
        return self.best["step"] if self.best else None

    def results(self) -> list[int]:
        """The checkpoints that stand for the run as it is now: its best, if it has one, and this one."""
        return sorted({self.best_step or self.step, self.step})

    def forget_losses(self) -> None:
        """Other data has other losses."""
        self.recent_losses = []
        self.recent_norms = []
        self.lowest_loss = None

    def forget_best(self) -> None:
        self.best = None
        self.since_best = 0

    def never_pruned(self) -> set[int | None]:
        return {self.best_step, *self.healthy_steps, *self.finished_steps}
