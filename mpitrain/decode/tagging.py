"""Gives a translator's lines the prefixes and language codes that it was trained with, or that the user chose."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpitrain.data.direction import Direction, Framing, language_codes
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError

FIELDS = tuple(field.name for field in dataclasses.fields(Direction))
Choice = Mapping[str, str | None]
"""The user's value for each field of a `Direction`; None, or no key, where none was given."""


def ambiguity(directions: Sequence[Direction]) -> InputError:
    listed = "; ".join(map(str, directions[:20]))
    return InputError(f"this model was trained in several directions, so choose one: {listed}")


def without_own(text: str, prefix: str) -> str:
    """A text may carry a prefix such as `<2de> ` or `summarize: ` itself. Plain words could be its own beginning."""
    return text if "".join(prefix.split()).isalnum() else text.removeprefix(prefix)


class TaggedSource(NamedTuple):
    tags: list[int]
    """The tokens of its prefix, which each part of a long line repeats."""
    text: list[int]


class TaggedTarget(NamedTuple):
    forced: list[int]
    """What the decoder reads before it chooses a token."""
    labels: list[int]
    """The rest, with the end token."""


class PairTagger:
    def __init__(
        self,
        vocabulary: Vocabulary,
        trained: Sequence[Direction],
        choice: Choice,
        first_id: int | None = None,
        needs_language: bool = True,
    ) -> None:
        """`first_id` is a token that the model's settings force, unless a prefix or language starts the target."""
        self.vocabulary = vocabulary
        self.needs_language = needs_language
        given = Direction.of(choice).checked(vocabulary)
        chosen = {name: value for name, value in vars(given).items() if value or choice.get(name) == ""}
        fitting = [one for one in trained if all(vars(one)[name].strip() == chosen[name].strip() for name in chosen)]
        if fitting:  # Their spelling wins, since a prefix is often typed without its space.
            chosen = {name: vars(fitting[0])[name] for name in chosen}
        self.candidates = fitting or trained
        values = {name: {vars(one)[name] for one in self.candidates} for name in FIELDS if name not in chosen}
        if any(len(found) > 1 for name, found in values.items() if name != "prefix"):
            raise ambiguity(self.candidates)
        self.prefixes = sorted(values.get("prefix", ()), key=len, reverse=True)
        """Those that the user left to the model. A line may begin with one itself, and must if there are several."""
        self.direction = Direction(**chosen, **{name: min(found) for name, found in values.items() if len(found) == 1})
        self.framing = Framing(vocabulary, self.direction)

        target_prefix = self.direction.target_prefix
        self.target_prefix = vocabulary.encode_targets([target_prefix.rstrip()])[0]
        self.first_ids = [] if first_id is None or self.target_prefix or self.framing.target_start else [first_id]
        self.is_tag = any(target_prefix == one.target_prefix for one in trained)
        """Whether the target prefix was put there by `prepare`, and so is no part of a translation."""
        self.was_tuned = bool(trained)

    def sources(self, lines: Sequence[str]) -> list[TaggedSource]:
        split = [self._split(line) for line in lines]
        prefixes = [prefix for prefix, _ in split]
        texts = [prefix + text for prefix, text in split]
        lengths = {prefix: len(self.vocabulary.encode([prefix.rstrip()])[0]) for prefix in set(prefixes)}
        sources = []
        for prefix, ids in zip(prefixes, self.vocabulary.encode(texts), strict=True):
            names_language = bool(ids) and ids[0] in self.framing.language_ids
            self._check_marian(names_language)
            count = lengths[prefix] or int(names_language)
            sources.append(TaggedSource(ids[:count], ids[count:]))
        return sources

    def _split(self, line: str) -> tuple[str, str]:
        """The prefix that a line gets, and its text."""
        if len(self.prefixes) < 2:
            return self.direction.prefix, without_own(line, self.direction.prefix) if self.prefixes else line
        own = next((prefix for prefix in self.prefixes if prefix and line.startswith(prefix)), None)
        if own is None:
            raise ambiguity(self.candidates)
        return own, line.removeprefix(own)

    def _check_marian(self, names_language: bool) -> None:
        has_choice = self.vocabulary.kind == "marian" and len(self.framing.language_ids) > 1
        if self.needs_language and has_choice and not (names_language or self.direction.target_lang or self.was_tuned):
            raise self._no_language()

    def _no_language(self) -> InputError:
        codes = ", ".join(list(language_codes(self.vocabulary))[:3])
        return InputError(f"this model writes many languages, such as {codes}, so choose one with --target-lang")

    def forced(self) -> list[int]:
        """What every translation starts with."""
        framing = self.framing
        forced = [framing.start_id, *framing.target_start, *self.first_ids, *self.target_prefix]
        if self.needs_language and self.vocabulary.language_ids and framing.language_ids.isdisjoint(forced):
            raise self._no_language()
        return forced

    def target(self, text: str) -> TaggedTarget:
        """The text may begin with its tag or language code itself."""
        prefix = self.direction.target_prefix
        ids = self.vocabulary.encode_targets([prefix + (without_own(text, prefix) if self.is_tag else text)])[0]
        if ids and ids[0] in self.framing.language_ids:
            forced = [ids[0]] if self.framing.starts_from_language else [self.framing.start_id, ids[0]]
            return TaggedTarget(forced, [*ids[1:], self.framing.end_id])
        count = len(self.target_prefix)
        forced = self.forced()
        return TaggedTarget([*forced[: len(forced) - count], *ids[:count]], [*ids[count:], self.framing.end_id])

    def decode(self, translations: Sequence[Sequence[int]]) -> list[str]:
        shown = [*self.first_ids, *([] if self.is_tag else self.target_prefix)]
        return self.vocabulary.decode([*shown, *tokens] for tokens in translations)
