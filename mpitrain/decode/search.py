"""The settings of a translation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from mpitrain.decode import limits
from mpitrain.decode.constraints import NO_CONSTRAINTS, Constraints
from mpitrain.decode.defaults import ModelDefaults
from mpitrain.decode.sampling import Sampler
from mpitrain.errors import InputError

BEAM = 4
LENGTH_PENALTY = 0.6


@dataclass(frozen=True)
class Search:
    beam: int = BEAM
    length_penalty: float = LENGTH_PENALTY
    divides_by_length: bool = False
    """Whether the penalty has Transformers' form, which a published model's exponent is meant for."""
    nbest: int = 1
    max_tokens: int = 0
    """0 leaves the limit to the model."""
    sampler: Sampler | None = None
    """If given, `nbest` samples are drawn instead of searching."""
    constraints: Constraints = NO_CONSTRAINTS
    mbr: int = 0
    """Above 0, so many samples are drawn, and the `nbest` that are most like the others are given."""

    def __post_init__(self) -> None:
        limits.check_range("nbest", self.nbest, 1, limits.MOST_HYPOTHESES)
        limits.check_range("the beam", self.beam, 1, limits.MOST_HYPOTHESES)
        if not math.isfinite(self.length_penalty):
            raise InputError(f"the length penalty must be finite, not {self.length_penalty}")
        if self.nbest > self.mbr > 0:
            raise InputError(f"a list of the {self.nbest} best needs --mbr {self.nbest} or more, not {self.mbr}")
        if self.sampler is None and self.nbest > self.beam:
            raise InputError(f"a list of the {self.nbest} best needs a beam of {self.nbest} or more, not {self.beam}")

    def __str__(self) -> str:
        settings: dict[str, Any] = {"beam": self.beam, "length_penalty": self.length_penalty}
        if self.sampler:
            settings = dict(vars(self.sampler))
        settings |= {name: value for name, value in vars(self.constraints).items() if value not in (0, 1)}
        settings |= {name: value for name in ("max_tokens", "mbr") if (value := getattr(self, name))}
        return ", ".join(f"{name.replace('_', ' ')} {value:g}" for name, value in settings.items())

    def penalty(self, length: Any, forced: int = 0) -> Any:
        """A hypothesis scores its log-probability over this (Wu et al. 2016). The end token counts in the length."""
        base = forced + length if self.divides_by_length else (5 + length) / 6
        return base ** float(self.length_penalty)


def search_for(
    defaults: ModelDefaults,
    *,
    beam: int | None = None,
    length_penalty: float | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    nbest: int | None = None,
    mbr: int | None = None,
) -> Search:
    """From a user's options, where None is one that was not given. An option that would have no effect is refused."""
    samples = (temperature, top_k, top_p, mbr) != (None,) * 4 or bool(defaults.do_sample and beam is None)
    if samples and beam not in (None, 1):
        raise InputError(
            f"a temperature, top-k, top-p or mbr samples instead of searching, so it takes no beam of {beam}"
        )
    if seed is not None and not samples:
        raise InputError("beam search draws nothing, so it takes no seed; give a temperature, top-k or top-p to sample")
    if max_tokens is not None:
        limits.check_range("max-tokens", max_tokens, 1, limits.MOST_TOKENS)
    if mbr is not None:
        limits.check_range("mbr", mbr, 1, limits.MOST_HYPOTHESES)
    nbest = 1 if nbest is None else nbest
    divides_by_length = length_penalty is None and (defaults.num_beams, defaults.length_penalty) != (None, None)
    if divides_by_length:
        length_penalty = 1.0 if defaults.length_penalty is None else defaults.length_penalty
    return Search(
        beam=max(defaults.num_beams or BEAM, nbest) if beam is None else beam,
        length_penalty=LENGTH_PENALTY if length_penalty is None else length_penalty,
        divides_by_length=divides_by_length,
        nbest=nbest,
        max_tokens=max_tokens or 0,
        sampler=defaults.sampler(temperature, top_k, top_p, seed, must_draw=bool(mbr)) if samples else None,
        constraints=defaults.constraints,
        mbr=mbr or 0,
    )
