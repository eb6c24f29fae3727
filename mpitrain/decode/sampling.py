"""Draws sequences from a model. A draw depends on the seed and on its line's number, and not on the batch or layout."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mpitrain.decode.constraints import NO_CONSTRAINTS, Constraints
from mpitrain.decode.decoder import Decoder, log_sum_exp
from mpitrain.decode.ensemble import AnyDecoder
from mpitrain.decode.limits import state_rows
from mpitrain.decode.replicas import Pause, batches
from mpitrain.decode.sequences import Tokens
from mpitrain.errors import InputError
from mpitrain.kernels import Draws, random
from mpitrain.kernels.drawing import Drawing
from mpitrain.model.decode_state import MOST_LOGPROBS, TYPICAL_TOKENS
from mpitrain.system.hashing import stable_hash

MOST_SELECTED = 512
"""Up to this many candidates are selected first. For more, a draw reads the whole distribution."""
Finish = Literal["end", "stop", "length"]


def chance(key: int, draw: int) -> float:
    return random.uniform(key, np.array([draw]))[0]


def filled_up(lists: Sequence[np.ndarray]) -> np.ndarray:
    table = np.full((len(lists), max(map(len, lists), default=0)), -1)
    for row, columns in zip(table, lists, strict=True):
        row[: len(columns)] = columns
    return table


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
        """Names one sequence's draws."""
        return stable_hash(self.seed, "sample", line, sample)

    @property
    def drawing(self) -> Drawing:
        return Drawing(self.temperature, self.top_k, self.top_p)

    def choose(self, logits: np.ndarray, key: int, draw: int) -> int:
        return self.drawing.choose(logits, chance(key, draw) if self.temperature else 0.0)

    @property
    def likeliest(self) -> int:
        """A draw is one of so many likeliest tokens; 0 if it may be any."""
        return 1 if self.temperature == 0 else self.top_k


@dataclass
class Sample:
    """One sequence while it is drawn."""

    source: Sequence[int]
    prompt: Sequence[int]
    """What the decoder reads before the first draw."""
    key: int
    limit: int
    """The most tokens to draw."""
    end_ids: Collection[int]
    continues_text: bool = False
    """Whether its tokens go on with the prompt's text, and do not start one."""
    tokens: list[int] = field(default_factory=list)
    """Those drawn, without an end token."""
    logprob: float = 0.0
    """Under the model itself, whatever the temperature."""
    finish: Finish | None = None
    end_id: int | None = None
    """The end token that it drew."""
    forgotten: int = 0
    """How many of its first tokens the decoder no longer reads."""

    @property
    def written(self) -> list[int]:
        """Those drawn, with any end token."""
        return self.tokens if self.end_id is None else [*self.tokens, self.end_id]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens) - self.forgotten


@dataclass(frozen=True)
class Drawer:
    """Extends samples until each has finished."""

    decoder: AnyDecoder
    sampler: Sampler
    banned_ids: np.ndarray
    constraints: Constraints = NO_CONSTRAINTS
    window: int = sys.maxsize
    """A sample that outgrows it goes on in a later round from the last half of a window, so that this is rare."""
    cache_rows: int = sys.maxsize
    """A batch that outgrows these goes on in smaller ones, since nobody knows before how long its samples get."""
    stopped: Callable[[Sample], bool] = lambda sample: False
    on_token: Callable[[int], None] = lambda tokens: None
    """Is told how many tokens the longest sample that is being drawn has."""

    def batches(
        self, samples: Sequence[Sample], pause: Pause = lambda done: None, count: int = 0
    ) -> Iterator[list[Sample]]:
        """Collective. As many samples at a time as the cache is likely to hold, or else `count`, in their order."""
        engine = self.decoder.engines[0]
        least = 0 if self.decoder.draws else self.cache_rows * self.decoder.vocab_size // MOST_LOGPROBS
        lengths = (len(sample.source) + len(sample.prompt) + min(sample.limit, TYPICAL_TOKENS) for sample in samples)
        costs = [max(min(length, self.window) + state_rows(engine), least) for length in lengths]
        for batch in batches(engine, [1] * len(costs) if count else costs, count or self.cache_rows, pause):
            yield [samples[index] for index in batch]

    def draw(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            sample.forgotten = max(len(sample.prompt) - self.window, 0)
            if not sample.limit:
                sample.finish = "length"
        waiting = [sample for sample in samples if not sample.finish]
        rows = self.cache_rows
        while self.decoder.anyone(bool(waiting)):
            count = bisect.bisect(list(itertools.accumulate(sample.length for sample in waiting)), rows)
            self.draw_round(waiting[: max(count, 1)])
            waiting = [sample for sample in waiting if not sample.finish]
            rows = self.cache_rows // 2

    def draw_round(self, batch: list[Sample]) -> None:
        """Neighbours with the same text, such as the samples of one prompt, are read once and share its state."""
        texts = [(list(sample.source), [*sample.prompt, *sample.tokens][sample.forgotten :]) for sample in batch]
        is_first = [row == 0 or text != texts[row - 1] for row, text in enumerate(texts)]
        rows = np.cumsum(is_first, dtype=int) - 1
        unread = [tokens for _, tokens in itertools.compress(texts, is_first)]
        cached = 0
        self.decoder.begin([source for source, _ in itertools.compress(texts, is_first)])
        while self.decoder.anyone(bool(batch)):
            cached += sum(map(len, unread))
            for sample, (token, logprob) in zip(batch, self.next_tokens(batch, unread, rows), strict=True):
                self.extend(sample, token, logprob)
            self.on_token(max((len(sample.tokens) for sample in batch), default=0))
            going_on = []
            for row, sample in enumerate(batch):
                if sample.length > self.window:
                    sample.forgotten += sample.length - max(self.window // 2, 1)
                elif not sample.finish:
                    going_on.append(row)
            if cached > self.cache_rows and cached > sum(batch[row].length for row in going_on[:1]):
                going_on = []
            batch = [batch[row] for row in going_on]
            unread = [sample.tokens[-1:] for sample in batch]
            self.decoder.select(rows[going_on])
            rows = np.arange(len(batch))

    def next_tokens(self, batch: Sequence[Sample], unread: Tokens, rows: np.ndarray) -> list[tuple[int, float]]:
        """Each sample's, with its log-probability. `rows` says which of the decoder's sequences it goes on from."""
        count = self.sampler.likeliest + len(self.banned_ids)
        if self.constraints or not self.sampler.likeliest or count > MOST_SELECTED:
            if isinstance(self.decoder, Decoder) and self.decoder.draws:
                logprobs, ids = self.decoder.draw(unread, self.draws(batch, rows))
                return list(zip(ids.ravel().tolist(), logprobs.ravel().tolist(), strict=True))
            logits = self.decoder.logits(unread)
            return [self.from_logits(sample, logits[row]) for sample, row in zip(batch, rows, strict=True)]
        logprobs, ids = self.decoder.best(unread, count)
        scores = np.where(np.isin(ids, self.banned_ids), -np.inf, logprobs)
        columns = [
            self.sampler.choose(scores[row], sample.key, len(sample.tokens))
            for sample, row in zip(batch, rows, strict=True)
        ]
        return list(zip(ids[rows, columns].tolist(), logprobs[rows, columns].tolist(), strict=True))

    def draws(self, batch: Sequence[Sample], rows: np.ndarray) -> Draws:
        """All that a device needs to do as `from_logits` does."""
        banned = np.tile(self.banned_ids[self.banned_ids < self.decoder.vocab_size], (len(batch), 1))
        seen = banned[:, :0]
        if self.constraints:
            seen = filled_up([np.unique([*each.prompt, *each.tokens]) for each in batch])
            forbidden = [self.constraints.forbidden(each.prompt, each.tokens, each.end_ids) for each in batch]
            banned = np.hstack([banned, filled_up(forbidden)])
        chances = np.array([chance(sample.key, len(sample.tokens)) for sample in batch])
        return Draws(self.sampler.drawing, self.constraints.repetition_penalty, rows, chances, seen, banned)

    def from_logits(self, sample: Sample, logits: np.ndarray) -> tuple[int, float]:
        """One row at a time, which stays in the processor's cache."""
        scores = logits.copy()
        scores[self.banned_ids[self.banned_ids < len(scores)]] = -np.inf
        if self.constraints:  # A repetition penalty acts on the logits themselves.
            self.constraints.apply(scores, sample.prompt, sample.tokens, sample.end_ids)
        token = self.sampler.choose(scores, sample.key, len(sample.tokens))
        return token, float(logits[token]) - log_sum_exp(logits[None]).item()

    def extend(self, sample: Sample, token: int, logprob: float) -> None:
        sample.logprob += logprob
        if token in sample.end_ids:
            sample.finish = "end"
            sample.end_id = token
            return
        sample.tokens.append(token)
        if self.stopped(sample):
            sample.finish = "stop"
        elif len(sample.tokens) >= sample.limit:
            sample.finish = "length"
