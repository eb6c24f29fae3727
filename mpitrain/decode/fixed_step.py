"""A step of one token for each sequence, in shapes and at addresses that repeat, so that it can be replayed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mpitrain.decode.sequences import OpenSequences
from mpitrain.kernels import Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import PackedBatch, Transformer
from mpitrain.model.decode_state import DecodeState, KeyValueCache
from mpitrain.parallel.collator import power_of_two
from mpitrain.parallel.cuda_graphs import fingerprint

FREE_ROWS = 64
"""Up to so many rows, a step on a device costs what reading the weights does."""
MOST_HOST_ROWS = 64
"""With more, the Python of a step on a CPU counts for little."""


class FixedStep(NamedTuple):
    batch: PackedBatch
    """Filler rows follow the real ones."""
    states: Mapping[str, Any]
    key: Hashable


def can_be_fixed(model: Transformer, states: Mapping[str, DecodeState]) -> bool:
    """Decoding stops short of the head's loss, so that need not be replayable."""
    only_kernels = all(unit.replayable or unit is model.head for unit in model.units)
    return only_kernels and all(isinstance(state, KeyValueCache) for state in states.values())


def is_worth_fixing(kernels: Kernels, counts: np.ndarray) -> bool:
    return len(counts) > 0 and (kernels.on_device or len(counts) <= MOST_HOST_ROWS) and bool((counts == 1).all())


def rounded_rows(rows: int) -> int:
    """A batch shrinks as its sequences end, and each new size takes two slow steps."""
    most = power_of_two(rows)
    return rows + -rows % max(min(most, FREE_ROWS), most // 8)


def fixed_step(
    sequences: OpenSequences, tokens: np.ndarray, model: Transformer, caches: Mapping[str, Any], inputs: Arena
) -> FixedStep:
    """A replay runs no Python, so the caches grow here, and a table on the device says where the new rows go."""
    key = [inputs.graph_key()]
    rows = rounded_rows(len(tokens)) if inputs.kernels.on_device else len(tokens)
    places = inputs.put(sequences.cached + np.arange(rows))
    batch = sequences.extend(tokens, np.ones(len(tokens), int), inputs, rows)
    states = dict(caches)
    for unit in model.units:
        if (cache := caches.get(unit.name)) and cache.filled:  # Another stage's stay empty.
            if unit.decode_size.per_token:
                states[unit.name] = cache.reserve(len(tokens), places)
            key.append((cache.address, 0 if unit.decode_size.per_token else cache.filled))
    return FixedStep(batch, states, (*key, fingerprint(batch)))
