"""A model's own generation settings, which hold wherever the user gives none."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mpitrain.decode.constraints import Constraints
from mpitrain.decode.sampling import Sampler
from mpitrain.errors import InputError

FRACTIONAL = ("temperature", "top_p", "length_penalty", "repetition_penalty")
TRANSFORMERS_TOP_K = 50
"""What a model that asks for sampling gets there, unless it names its own."""


@dataclass(frozen=True)
class ModelDefaults:
    """Each field is named as in generation_config.json, and is None where the model does not say."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    stop_strings: str | list[str] | None = None
    forced_bos_token_id: int | None = None
    constraints: Constraints = dataclasses.field(default_factory=Constraints)

    def sampler(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        must_draw: bool = False,
    ) -> Sampler:
        """From the user's options, where None is one that was not given. Any of them makes a greedy model draw."""
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if self.do_sample is False and not (given or must_draw):
            return Sampler(temperature=0)
        own = {name: value for name in options if (value := getattr(self, name, None)) is not None}
        implied = {"top_k": TRANSFORMERS_TOP_K} if self.do_sample else {}
        return Sampler(**implied | own | given)

    def limit(self, read: int) -> int | None:
        """The most tokens to write after reading so many."""
        if self.max_new_tokens is None and self.max_length is not None and self.max_length > read:
            return self.max_length - read
        return self.max_new_tokens


def model_defaults(generation: Mapping[str, Any], translates: bool) -> ModelDefaults:
    """Refuses a setting that would change the text in Transformers, and that mpitrain lacks."""

    def taken_by(kind: Any) -> dict[str, Any]:
        return {field.name: generation[field.name] for field in dataclasses.fields(kind) if field.name in generation}

    for key in sorted(generation.keys() & {*taken_by(ModelDefaults), *taken_by(Constraints)} - {"stop_strings"}):
        if not isinstance(generation[key], int | float if key in FRACTIONAL else int):
            raise InputError(f"the model's generation_config.json has a value of the wrong type for {key}")
    lacking = generation.keys() - taken_by(ModelDefaults).keys() - taken_by(Constraints).keys()
    if translates:
        lacking |= generation.keys() & {"stop_strings"}
    else:
        lacking |= generation.keys() & {"forced_bos_token_id"}
    if generation.get("num_beams", 1) > 1 and (generation.get("do_sample") or not translates):
        lacking.add("num_beams")
    if lacking:
        settings = ", ".join(f"{key} = {generation[key]}" for key in sorted(lacking))
        raise InputError(
            f"the model's generation_config.json asks for {settings}, which mpitrain does not have here. "
            "--ignore-generation-config uses mpitrain's defaults in place of the model's."
        )
    return ModelDefaults(**taken_by(ModelDefaults), constraints=Constraints(**taken_by(Constraints)))
