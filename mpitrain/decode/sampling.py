"""Draws sequences from a model. A draw depends on the seed and on its line's number, and not on the batch or layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mpitrain.decode.decoder import Candidates
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.sequences import Tokens
from mpitrain.errors import InputError
from mpitrain.kernels import random
from mpitrain.system.hashing import stable_hash

MOST_SELECTED = 512
"""Up to this many candidates are selected on the device. For more, the whole distribution comes to the host."""
Finish = Literal["end", "stop", "length"]


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k < 0 or not 0 < self.top_p <= 1:
            raise InputError(f"top-k must be 0 or more and top-p above 0 up to 1, not {self.top_k} and {self.top_p}")

    def key(self, line: int, sample: int = 0) -> int:
        """Names one sequence's draws. The first sample of line 0 has those of a lone prompt."""
        return stable_hash(self.seed, "sample", *((line, sample) if line or sample else ()))

    def choose(self, logits: np.ndarray, key: int, draw: int) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        chance = random.uniform(key, np.array([draw]))[0]
        weights = np.exp((logits - logits.max()) / self.temperature)
        if self.top_k:
            order = np.argsort(-logits, kind="stable")[: self.top_k]
            total = weights[order].sum()
        else:
            # The tokens under this floor together weigh too little to be reached, so they need no sorting.
            total = weights.sum()
            floor = (1 - (self.top_p if self.top_p < 1 else chance)) * total / len(weights)
            heavy = np.flatnonzero(weights >= floor)
            order = heavy[np.argsort(-logits[heavy], kind="stable")]
        mass = np.cumsum(weights[order])
        if self.top_p < 1:
            total = mass[np.searchsorted(mass[:-1], self.top_p * total)]
        return int(order[np.searchsorted(mass[:-1], chance * total)])

    def candidates(self, decoder: AnyDecoder, unread: Tokens, banned_ids: np.ndarray) -> Candidates:
        """All tokens that may be drawn, and others; the banned ones have -inf."""
        needed = 1 if self.temperature == 0 else self.top_k
        if needed and needed + len(banned_ids) <= MOST_SELECTED:
            logprobs, ids = decoder.best(unread, needed + len(banned_ids))
            return Candidates(np.where(np.isin(ids, banned_ids), -np.inf, logprobs), ids)
        logprobs = decoder.logprobs(unread)
        logprobs[:, banned_ids[banned_ids < logprobs.shape[1]]] = -np.inf
        return Candidates(logprobs, np.broadcast_to(np.arange(logprobs.shape[1]), logprobs.shape))


def sampler_for(temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> Sampler:
    """With the defaults for what is not given."""
    given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    return Sampler(**{name: value for name, value in given.items() if value is not None})


@dataclass
class Sample:
    """One sequence while it is drawn."""

    source: Sequence[int]
    prompt: Sequence[int]
    """What the decoder reads before the first draw."""
    key: int
    limit: int
    """Of drawn tokens."""
    end_ids: Collection[int]
    tokens: list[int] = field(default_factory=list)
    """Those drawn, without an end token."""
    logprob: float = 0.0
    """Under the model itself, whatever the temperature."""
    finish: Finish | None = None


def draw(
    decoder: AnyDecoder,
    samples: Sequence[Sample],
    sampler: Sampler,
    banned_ids: np.ndarray,
    window: float = math.inf,
    stopped: Callable[[Sample], bool] = lambda sample: False,
) -> None:
    """Extends the samples until each has finished.

    One that outgrows the window leaves the batch, and goes on in a later round from the last half of a window, so that
    this is rare.
    """
    waiting = []
    for sample in samples:
        if sample.limit:
            waiting.append((sample, sample.prompt[-int(min(window, len(sample.prompt))) :]))
        else:
            sample.finish = "length"
    while decoder.anyone(bool(waiting)):
        batch = [sample for sample, _ in waiting]
        unread = [context for _, context in waiting]
        room = np.array([window - len(context) for context in unread])
        waiting = []
        decoder.begin([sample.source for sample in batch])
        while decoder.anyone(bool(batch)):
            candidates = sampler.candidates(decoder, unread, banned_ids)
            for sample, logprobs, ids in zip(batch, candidates.logprobs, candidates.ids, strict=True):
                column = sampler.choose(logprobs, sample.key, len(sample.tokens))
                sample.logprob += float(logprobs[column])
                if ids[column] in sample.end_ids:
                    sample.finish = "end"
                    continue
                sample.tokens.append(int(ids[column]))
                if stopped(sample):
                    sample.finish = "stop"
                elif len(sample.tokens) >= sample.limit:
                    sample.finish = "length"
            unfinished = np.array([sample.finish is None for sample in batch], bool)
            for row in np.flatnonzero(unfinished & (room < 1)):
                waiting.append((batch[row], [*batch[row].prompt, *batch[row].tokens][-max(int(window) // 2, 1) :]))
            rows = np.flatnonzero(unfinished & (room >= 1))
            batch = [batch[row] for row in rows]
            unread = [sample.tokens[-1:] for sample in batch]
            room = room[rows] - 1
            decoder.select(rows)
