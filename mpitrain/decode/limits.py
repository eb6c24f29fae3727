"""How large a request may be, and how much of it goes into one batch."""

import numpy as np

from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.parallel.engine import Engine

MOST_HYPOTHESES = 4096
MOST_TOKENS = 1 << 20
MOST_LOGPROBS = 1 << 23
"""In one step's whole distributions, which sampling and ensembles bring to the host."""


def check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low} to {high:,}, not {value:,}")


def cache_rows(engine: Engine, values: int) -> int:
    """How many tokens' keys and values make up this many values."""
    return values // max(engine.model.decode_size.per_token, engine.model.config.head_size)


def state_rows(engine: Engine) -> int:
    """As how many of `cache_rows` a sequence's recurrent states count."""
    return cache_rows(engine, engine.model.decode_size.per_sequence)


def unwanted_ids(vocabulary: Vocabulary, vocab_size: int) -> np.ndarray:
    """An embedding may have more rows than the vocabulary has tokens."""
    return np.array([*vocabulary.banned_ids, *range(vocabulary.size, vocab_size)], int)
