"""Batched beam search. A sentence's result depends on nothing but that sentence."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpitrain.decode.decoder import Candidates
from mpitrain.decode.ensemble import AnyDecoder, likeliest
from mpitrain.decode.search import Search
from mpitrain.decode.sequences import Tokens


class Hypothesis(NamedTuple):
    tokens: list[int]
    """Without the forced ones and the end token."""
    logprob: float
    score: float
    cut: bool
    """Whether it reached its length limit before an end token."""


@dataclass(frozen=True)
class BeamSearch:
    search: Search
    forced_ids: Sequence[int]
    """What every hypothesis starts with: the start token and any target prefix. They are not scored."""
    end_id: int
    banned_ids: np.ndarray
    blank_ids: np.ndarray
    """Tokens that print nothing but white space, the end token among them."""

    def run(self, decoder: AnyDecoder, sources: Tokens, limits: np.ndarray) -> list[list[Hypothesis]]:
        """Each source's `nbest` hypotheses, best first, with at most its limit of tokens."""
        decoder.begin(sources)
        results: list[list[Hypothesis]] = [[] for _ in sources]
        to_beat = np.full(len(sources), -np.inf)
        sentences = np.arange(len(sources))  # [open hypotheses], like the next three
        logprobs = np.zeros(len(sources))
        tokens = np.empty((len(sources), 0), int)
        unread = np.tile(self.forced_ids, (len(sources), 1))
        while decoder.anyone(len(tokens) > 0):
            candidates = self.candidates(decoder, unread, tokens)
            totals = logprobs[:, None] + candidates.logprobs
            parents, columns = self.fittest(sentences, totals)
            sentences = sentences[parents]
            logprobs = totals[parents, columns]
            tokens = np.hstack([tokens[parents], candidates.ids[parents, columns, None]])

            length = tokens.shape[1]
            ended = tokens[:, -1] == self.end_id
            finished = ended | (length >= limits[sentences])
            scores = logprobs / self.penalty(length)
            for row in np.flatnonzero(finished & (scores > to_beat[sentences])):
                body = tokens[row, :-1] if ended[row] else tokens[row]
                found = results[sentences[row]]
                hypothesis = Hypothesis(body.tolist(), float(logprobs[row]), float(scores[row]), cut=not ended[row])
                bisect.insort(found, hypothesis, key=lambda each: -each.score)
                del found[self.search.nbest :]
                if len(found) == self.search.nbest:
                    to_beat[sentences[row]] = found[-1].score

            alive = ~finished & (self.best_possible(logprobs, length, limits[sentences]) > to_beat[sentences])
            sentences = sentences[alive]
            logprobs = logprobs[alive]
            tokens = tokens[alive]
            unread = tokens[:, -1:]
            decoder.select(parents[alive])
        return results

    def candidates(self, decoder: AnyDecoder, unread: np.ndarray, tokens: np.ndarray) -> Candidates:
        """Each hypothesis's next tokens, with -inf for forbidden ones. One of its first two must print."""
        length = tokens.shape[1]
        spare = len(self.banned_ids) + (len(self.blank_ids) if length < 2 else 0)
        logprobs, ids = self.best(decoder, unread, tokens, self.search.beam + spare)
        forbidden = np.isin(ids, self.banned_ids)
        if length == 0:
            forbidden |= ids == self.end_id
        elif length == 1:
            forbidden |= np.isin(ids, self.blank_ids) & np.isin(tokens, self.blank_ids)
        forbidden |= np.cumsum(~forbidden, axis=1) > self.search.beam  # The spare ones would only lengthen the sort.
        return Candidates(np.where(forbidden, -np.inf, logprobs), ids)

    def best(self, decoder: AnyDecoder, unread: np.ndarray, tokens: np.ndarray, count: int) -> Candidates:
        if not self.search.constraints:
            return decoder.best(unread, count)
        logprobs = decoder.logprobs(unread)
        start, *forced = self.forced_ids  # Transformers counts the forced tokens among the new ones.
        for row, written in zip(logprobs, tokens, strict=True):
            self.search.constraints.apply(row, [start], [*forced, *written], [self.end_id])
        return likeliest(logprobs, count)

    def fittest(self, sentences: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each sentence's `beam` best candidates, sentence by sentence."""
        rows, columns = np.nonzero(totals > -np.inf)
        order = np.lexsort((-totals[rows, columns], sentences[rows]))
        ordered = sentences[rows[order]]
        order = order[np.arange(len(order)) - np.searchsorted(ordered, ordered) < self.search.beam]
        return rows[order], columns[order]

    def best_possible(self, logprobs: np.ndarray, length: int, limits: np.ndarray) -> np.ndarray:
        """A log-probability only falls, so an open hypothesis can at best keep its own under the kindest penalty."""
        return logprobs / np.maximum(self.penalty(limits), self.penalty(length + 1))

    def penalty(self, length: Any) -> Any:
        return self.search.penalty(length, forced=len(self.forced_ids) - 1)
