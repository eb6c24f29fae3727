"""The settings of a translation."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mpitrain.decode import limits
from mpitrain.decode.sampling import Sampler, sampler_for
from mpitrain.errors import InputError

BEAM, LENGTH_PENALTY = 4, 0.6


@dataclass(frozen=True)
class Search:
    beam: int = BEAM
    length_penalty: float = LENGTH_PENALTY
    prefix: str = ""
    target_prefix: str = ""
    nbest: int = 1
    max_tokens: int = 0
    """0 is twice the source's tokens plus 16."""
    sampler: Sampler | None = None
    """If given, `nbest` samples are drawn instead of searching."""

    def __post_init__(self) -> None:
        limits.check_range("nbest", self.nbest, 1, limits.MOST_HYPOTHESES)
        limits.check_range("the beam", self.beam, 1, limits.MOST_HYPOTHESES)
        if not math.isfinite(self.length_penalty):
            raise InputError(f"the length penalty must be finite, not {self.length_penalty}")
        if self.sampler is None and self.nbest > self.beam:
            raise InputError(f"a list of the {self.nbest} best needs a beam of {self.nbest} or more, not {self.beam}")

    def __str__(self) -> str:
        words = [f"beam {self.beam}", f"length penalty {self.length_penalty:g}"]
        if self.sampler:
            words = [f"{name} {value:g}" for name, value in vars(self.sampler).items()]
        optional = {"prefix": self.prefix, "target prefix": self.target_prefix, "max tokens": self.max_tokens}
        return ", ".join(words + [f"{name} {value!r}" for name, value in optional.items() if value])


def search_for(
    *,
    beam: int | None,
    length_penalty: float,
    prefix: str,
    target_prefix: str,
    max_tokens: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    nbest: int | None = None,
) -> Search:
    """From a user's options, where None is one that was not given. An option that would have no effect is refused."""
    samples = (temperature, top_k, top_p) != (None, None, None)
    if samples and beam not in (None, 1):
        raise InputError(f"a temperature, top-k or top-p samples instead of searching, so it takes no beam of {beam}")
    if seed is not None and not samples:
        raise InputError("beam search draws nothing, so it takes no seed; give a temperature, top-k or top-p to sample")
    if max_tokens is not None:
        limits.check_range("max-tokens", max_tokens, 1, limits.MOST_TOKENS)
    nbest = 1 if nbest is None else nbest
    return Search(
        beam=max(BEAM, nbest) if beam is None else beam,
        length_penalty=length_penalty,
        prefix=prefix,
        target_prefix=target_prefix,
        nbest=nbest,
        max_tokens=max_tokens or 0,
        sampler=sampler_for(temperature, top_k, top_p, seed) if samples else None,
    )
