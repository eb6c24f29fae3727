"""Continues a prompt. The text depends on the seed, and not on the layout."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.translator import unwanted_ids
from mpitrain.errors import InputError
from mpitrain.kernels import random
from mpitrain.parallel.engine import Engine
from mpitrain.system.hashing import stable_hash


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

    def choose(self, logits: np.ndarray, draw: int) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        mass = np.cumsum(np.exp((logits[order] - logits.max()) / self.temperature))
        mass = mass[: np.searchsorted(mass, self.top_p * mass[-1]) + 1]
        chance = random.uniform(stable_hash(self.seed, "sample"), np.array([draw]))[0]
        return int(order[np.searchsorted(mass, chance * mass[-1])])


def generate(engine: Engine, vocabulary: Vocabulary, window: int, prompt: str, count: int, sampler: Sampler) -> str:
    """The prompt, and up to `count` more tokens; an end mark stops it sooner."""
    if count < 0:
        raise InputError(f"the number of tokens to generate must be 0 or more, not {count}")
    tokens, banned = vocabulary.encode([prompt])[0], unwanted_ids(vocabulary, engine.model.config.vocab_size)
    marked = not tokens or vocabulary.start_id != vocabulary.end_id
    tokens = [vocabulary.start_id] * marked + tokens
    decoder, unread = Decoder(engine), tokens[-window:]
    decoder.begin([[]])
    for draw in range(count):
        if decoder.cached + len(unread) > window:  # go on from the last half, so that this is rare
            decoder.begin([[]])
            unread = tokens[-max(window // 2, 1) :]
        logits = decoder.logits(np.array([unread]))[0]
        logits[banned] = -np.inf
        unread = [sampler.choose(logits, draw)]
        if unread == [vocabulary.end_id]:
            break
        tokens += unread
    return vocabulary.decode([tokens[marked:]])[0]
