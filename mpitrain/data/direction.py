"""What tells a translator its task: prefixes and language codes, and where each family of models expects them."""

from __future__ import annotations

import dataclasses
import difflib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError

LANGUAGE_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}|__[a-z]{2,3}__")
"""NLLB's, mBART's and M2M-100's."""
MARIAN_CODE = re.compile(r">>\S+?<<")
"""It names the target's language, but starts the source."""


@cache
def language_codes(vocabulary: Vocabulary) -> dict[str, int]:
    """Each code's id, with those that `prepare --symbols` has added. Empty unless the model is multilingual."""
    if vocabulary.kind == "marian":
        return {token: number for number, token in enumerate(vocabulary.tokens) if MARIAN_CODE.fullmatch(token)}
    if not vocabulary.language_ids:
        return {}
    added = [number for number in vocabulary.symbol_ids if LANGUAGE_CODE.fullmatch(vocabulary.tokens[number])]
    return {vocabulary.tokens[number]: number for number in (*vocabulary.language_ids, *added)}


def known_code(vocabulary: Vocabulary, code: str) -> str:
    """The token of a code, which may be given without its brackets: `fr` for `__fr__` or `>>fr<<`."""
    codes = language_codes(vocabulary)
    for token in (code, f"__{code}__", f">>{code}<<"):
        if token in codes:
            return token
    if not codes:
        raise InputError(f"this model has no language codes, so it cannot take {code!r}; a tag goes in --prefix")
    nearest = ", ".join(difflib.get_close_matches(code, codes, n=5, cutoff=0))
    raise InputError(
        f"this model has no language {code!r}; the nearest are {nearest}. `prepare --symbols CODE` adds a new one."
    )


def split_code(prefix: str, pattern: re.Pattern[str]) -> tuple[str, str]:
    """The language code that a prefix begins with, if any, and the rest."""
    found = pattern.match(prefix)
    return (found[0], prefix[found.end() :].lstrip()) if found else ("", prefix)


@dataclass(frozen=True)
class Direction:
    """Each field is named as its flag is, and is empty if it has no use."""

    prefix: str = ""
    target_prefix: str = ""
    source_lang: str = ""
    target_lang: str = ""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Direction:
        """From options that may hold other keys, lack these, or have None for them."""
        return cls(**{field.name: options.get(field.name) or "" for field in dataclasses.fields(cls)})

    def __str__(self) -> str:
        """The flags that choose it."""
        flags = [f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in vars(self).items() if value]
        return " ".join(flags) or "--prefix ''"

    def checked(self, vocabulary: Vocabulary) -> Direction:
        """With its codes spelt as the model's tokens. A code at the start of a prefix becomes the language."""
        prefix, target_prefix = self.prefix, self.target_prefix
        source_lang, target_lang = self.source_lang, self.target_lang
        in_source = in_target = ""
        if vocabulary.kind == "marian":
            # Its tokenizer may name the two languages that it always has.
            if source_lang not in ("", vocabulary.settings.get("source_lang")):
                raise InputError("a Marian model recognises the source's language by itself: leave out --source-lang")
            source_lang = ""
            if target_lang == vocabulary.settings.get("target_lang") and not language_codes(vocabulary):
                target_lang = ""
            in_target, prefix = split_code(prefix, MARIAN_CODE)
        elif vocabulary.language_ids:
            in_source, prefix = split_code(prefix, LANGUAGE_CODE)
            in_target, target_prefix = split_code(target_prefix, LANGUAGE_CODE)

        def language(*given: str) -> str:
            codes = sorted({known_code(vocabulary, code) for code in given if code})
            if len(codes) > 1:
                raise InputError(f"a prefix and a flag name two languages for one side: {' and '.join(codes)}")
            return "".join(codes)

        return Direction(prefix, target_prefix, language(source_lang, in_source), language(target_lang, in_target))


class Framing:
    """The special tokens around a pair's sides, as the model's tokenizer places them in Transformers."""

    def __init__(self, vocabulary: Vocabulary, direction: Direction) -> None:
        """`direction` has been checked."""
        codes = language_codes(vocabulary)
        self.language_ids = frozenset(codes.values())
        self.end_id = vocabulary.end_id
        self.source_start = vocabulary.source_start
        self.source_end = (vocabulary.end_id, *vocabulary.source_end)
        self.target_start = vocabulary.target_start
        """The first labels, which decoding forces."""
        self.start_id = vocabulary.start_id
        """What the decoder reads first."""
        family = vocabulary.extras.get("tokenizer_config", {}).get("tokenizer_class", "")
        self.starts_from_language = bool(vocabulary.source_end) and not family.startswith("Nllb")
        """The older mBART's decoder reads the target's code in place of a start token."""
        self.lacking: list[tuple[int, str]] = []
        """The flags that a multilingual model still needs, each with the side whose text could give the code."""
        if vocabulary.language_ids and not direction.source_lang:
            self.lacking.append((0, "--source-lang"))
        if codes and not direction.target_lang:
            self.lacking.append((0 if vocabulary.kind == "marian" else 1, "--target-lang"))

        if direction.source_lang:
            self.source_start, self.source_end = self._source_frame(codes[direction.source_lang])
        if not direction.target_lang:
            return
        target = codes[direction.target_lang]
        if vocabulary.kind == "marian":
            self.source_start = (target,)
        elif self.starts_from_language:
            self.start_id = target
        else:
            self.target_start = (target,)

    def _source_frame(self, code: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if len(self.source_end) > 1:
            return self.source_start, (self.end_id, code)
        return (code,), self.source_end

    def source(self, ids: Sequence[int]) -> list[int]:
        """All that the encoder reads. A language code that the text itself begins with replaces the direction's."""
        if ids and ids[0] in self.language_ids:
            before, after = self._source_frame(ids[0])
            return [*before, *ids[1:], *after]
        return [*self.source_start, *ids, *self.source_end]

    def labels(self, ids: Sequence[int]) -> list[int]:
        """All that the decoder is to write. Here too, the text's own code replaces the direction's."""
        before = () if ids and ids[0] in self.language_ids else self.target_start
        return [*before, *ids, self.end_id]
