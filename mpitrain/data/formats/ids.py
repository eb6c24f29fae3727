"""A document that is tokenised already, held as a string with a character for each id.

So it is cut, compared and held out by the code that does all that for text.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpitrain.errors import InputError

FIRST = 0x10000
"""The character of id 0. None from here on is white space or half of a pair."""
MOST_IDS = 0x110000 - FIRST
KEYS = ("input_ids", "tokens", "token_ids", "ids")
MASK_KEYS = ("attention_mask", "labels", "loss_mask", "completion_mask", "assistant_masks")
NUMBERS = re.compile(r"[\s\[]*+(?:[0-9]++[\s,\]\[]++){7}[0-9\s,\]\[]*+")
"""Text that looks like ids."""


def as_text(ids: np.ndarray) -> str:
    return str(np.add(ids, FIRST, dtype="<u4", casting="unsafe").data, "utf-32-le")


def as_ids(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4") - np.uint32(FIRST)


def _numbers(value: Any, key: str) -> np.ndarray:
    try:
        value = list(map(int, re.findall(r"[^][,\s]+", value))) if isinstance(value, str) else value
        numbers = np.array(value or np.empty(0, np.int64))
    except (ValueError, OverflowError):
        numbers = np.empty(())
    if numbers.ndim != 1 or numbers.dtype.kind not in "iub":
        raise InputError(f"the {key} are not a list of whole numbers")
    return numbers


def document(parts: Mapping[str, Any]) -> str:
    """From a record's ids, as a list or written out, and any masks. The caller adds the place to an error."""
    ids = _numbers(parts["tokens"], "tokens")
    masks = {key: _numbers(value, key) for key, value in parts.items() if key != "tokens" and value is not None}
    if any(len(mask) != len(ids) for mask in masks.values()):
        raise InputError(f"the tokens and their {' or '.join(masks)} differ in length")
    real = masks.pop("attention_mask", np.ones(len(ids))) != 0
    for key, mask in masks.items():
        if not (mask == ids if key == "labels" else mask == 1)[real].all():
            raise InputError(f"its {key} spare some tokens, but --tokens trains on all. --chat reads conversations.")
    ids = ids[real]
    if len(outside := ids[(ids < 0) | (ids >= MOST_IDS)]):
        raise InputError(f"the id {outside[0]} is outside the vocabulary")
    return as_text(ids)
