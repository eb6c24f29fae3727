"""Several models with one vocabulary, decoded as one: the mean of their probabilities."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mpitrain.decode.decoder import Candidates, Decoder, LabelScores
from mpitrain.decode.sequences import Tokens
from mpitrain.parallel.engine import Engine


def log_mean(logprobs: Sequence[np.ndarray]) -> np.ndarray:
    peak = np.maximum.reduce(logprobs)
    return peak + np.log(sum(np.exp(each - peak) for each in logprobs)) - math.log(len(logprobs))


def likeliest(logprobs: np.ndarray, count: int) -> Candidates:
    count = min(count, logprobs.shape[1])
    ids = np.sort(np.argpartition(-logprobs, count - 1, axis=1)[:, :count], axis=1)
    values = np.take_along_axis(logprobs, ids, 1)
    order = np.argsort(-values, axis=1, kind="stable")
    return Candidates(np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1))


class Ensemble:
    """Stands in for a `Decoder`. The members have the same layout, so each rank sees the same sequences in all."""

    draws = False

    def __init__(self, members: Sequence[Decoder]) -> None:
        self.members = members
        self.engines = [engine for member in members for engine in member.engines]
        self.vocab_size = min(member.vocab_size for member in members)
        """The members' embeddings may have different numbers of spare rows past the vocabulary's end."""

    def anyone(self, wants_more: bool) -> bool:
        return self.members[0].anyone(wants_more)

    def begin(self, sources: Tokens) -> None:
        for member in self.members:
            member.begin(sources)

    def select(self, parents: np.ndarray) -> None:
        for member in self.members:
            member.select(parents)

    def logprobs(self, tokens: Tokens) -> np.ndarray:
        return log_mean([member.logprobs(tokens)[:, : self.vocab_size] for member in self.members])

    def logits(self, tokens: Tokens) -> np.ndarray:
        return self.logprobs(tokens)

    def best(self, tokens: Tokens, count: int) -> Candidates:
        return likeliest(self.logprobs(tokens), count)

    def score(self, tokens: Tokens, labels: Tokens) -> LabelScores:
        """`greedy` holds where all members agree, which is enough for their mean to, but more than it needs."""
        scores = [member.score(tokens, labels) for member in self.members]
        greedy = np.logical_and.reduce([each.greedy for each in scores])
        return LabelScores(log_mean([each.logprobs for each in scores]), greedy)


AnyDecoder = Decoder | Ensemble


def decoder_for(engines: Sequence[Engine]) -> AnyDecoder:
    decoders = [Decoder(engine) for engine in engines]
    return decoders[0] if len(decoders) == 1 else Ensemble(decoders)
