"""How large a request may be, and how much of it goes into one batch."""

from collections.abc import Sequence

import numpy as np

from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.model.decode_state import DEVICE_CACHE_VALUES, HOST_CACHE_VALUES
from mpitrain.parallel.engine import Engine

MOST_HYPOTHESES = 4096
MOST_TOKENS = 1 << 20
DEVICE_SHARE = 0.6
"""Of the memory that the models leave."""
TRAINED_BYTES = 16
"""A parameter's gradient, master weight and moments."""


def check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low} to {high:,}, not {value:,}")


def cache_rows(engine: Engine, values: int) -> int:
    """How many tokens' keys and values make up this many values."""
    return values // max(engine.model.decode_size.per_token, engine.model.config.head_size)


def device_rows(engines: Sequence[Engine]) -> int:
    """How many tokens a batch on a card may have. It asks no driver, so that all ranks and all runs get one answer."""
    room, per_token = engines[0].kernels.memory_bytes, 0.0
    for engine in engines:
        model, layout, size = engine.model, engine.layout, engine.kernels.dtype.itemsize
        trained = model.trained_parameter_count if engine.training else 0
        room -= (model.parameter_count * size + trained * TRAINED_BYTES) // (layout.tp * layout.pp)
        # A cache doubles as it grows, and all prompts pass through two arenas at once.
        unit = 3 * model.config.ffn_width // layout.tp + 8 * model.config.width
        per_token += 2 * size * (model.decode_size.per_token / (layout.tp * layout.pp) + unit)
    least = engines[0].kernels.memory_bytes / 20  # ZeRO and offload leave room that is not counted here.
    return int(DEVICE_SHARE * max(room, least) / per_token)


def sampling_rows(engines: Sequence[Engine]) -> int:
    """Beside training, a card's cache keeps to what the run's plan has for it."""
    first = engines[0]
    if first.kernels.on_device and not first.training:
        return device_rows(engines)
    return cache_rows(first, DEVICE_CACHE_VALUES if first.kernels.on_device else HOST_CACHE_VALUES)


def state_rows(engine: Engine) -> int:
    """As how many of `cache_rows` a sequence's recurrent states count."""
    return cache_rows(engine, engine.model.decode_size.per_sequence)


def unwanted_ids(vocabulary: Vocabulary, vocab_size: int) -> np.ndarray:
    """An embedding may have more rows than the vocabulary has tokens."""
    return np.array([*vocabulary.banned_ids, *range(vocabulary.size, vocab_size)], int)
