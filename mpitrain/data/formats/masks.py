"""Keys that may say what carries loss. Each is honoured or refused, and none is passed over."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from mpitrain.data.tally import excerpt
from mpitrain.errors import InputError

WORDS = re.compile(r"loss(es)?|mask(s|ed)?|weights?|labels?|train(able|ed|ing)?|learn(able)?|supervised?|ignored?|skip")
"""A key with any of these words may be a mask."""
KEEPS = re.compile(
    r"(is_|do_|should_|compute_|calculate_|sample_|example_|step_)?"
    r"(loss(_mask|_weight|_scale)?|weight|label|train(able|ed|ing|_on)?|learn(able)?|supervised?)"
)
"""Under these keys, true or 1 carries loss."""
MASKS = re.compile(r"(is_)?masked|(ignore|skip|no|mask)_(loss|train(ing)?)|ignored?|skip")
"""Under these, it carries none. A bare `mask` has been used in both senses."""
TRUTH = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def _words(key: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())


@functools.lru_cache(maxsize=1024)
def is_mask(key: str) -> bool:
    return any(map(WORDS.fullmatch, _words(key)))


def is_masked(verdicts: Mapping[str, Any], what: str, may_train: bool = True) -> bool:
    """Whether any of these keys says that `what` carries no loss."""
    masked = False
    asking = None
    for key, value in verdicts.items():
        if value is None or value == "":
            continue
        name = "_".join(_words(key))
        truth = TRUTH.get(str(value).strip().lower())
        if truth is None or not (KEEPS.fullmatch(name) or MASKS.fullmatch(name)):
            raise InputError(
                f"{what} has {key[:30]!r}: {excerpt(str(value))}, which may say what carries loss, and mpitrain cannot "
                f'follow it. Write "weight": 0 or 1 instead, or pass over the key with --ignore-keys {key[:30]}.'
            )
        if truth == bool(MASKS.fullmatch(name)):
            masked = True
        else:
            asking = key
    if asking and not masked and not may_train:
        raise InputError(
            f"{what} asks for loss by {asking[:30]!r}, but only the assistant's turns can carry it. "
            f"Take that out, or pass over the key with --ignore-keys {asking[:30]}."
        )
    return masked
