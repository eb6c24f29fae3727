"""Finds what a vocabulary loses or changes of a text.

Decoding everything would cost half as much again as encoding it. So each character is tried once, and only a text
that holds a character that failed, or that spells a special token, is encoded, decoded and compared.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpitrain.data.characters import Characters, CharacterTest
from mpitrain.data.vocabulary import Vocabulary

UNKNOWN = "have characters that the vocabulary lacks"
SPECIAL = "spell a special token, and are read as that token"
CHANGED = "are changed by the vocabulary"
RESPACED = "have white space that the vocabulary changes"
PRINTABLE_ASCII = np.arange(ord(" "), ord("~") + 1, dtype=np.uint32)


class Change(NamedTuple):
    number: int
    """Which of the texts it is."""
    kind: str
    """It completes "texts that ..."."""
    decoded: str
    unknown_tokens: int


class RoundTrip:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._changes = CharacterTest(lambda one: bool(unicodedata.combining(one)) or not self._keeps(f"a{one}a"))
        names = [name for number in vocabulary.special_ids if (name := vocabulary.tokens[number])]
        self._special = re.compile("|".join(map(re.escape, names)))
        # A text can spell a special token only if it has that token's least usual character.
        self._signs = {min(name, key=str.isalnum) for name in names}

    @functools.cached_property
    def _changed_ascii(self) -> list[int]:
        return PRINTABLE_ASCII[self._changes(PRINTABLE_ASCII)].tolist()

    def _keeps(self, text: str) -> bool:
        [decoded] = self._vocabulary.decode(self._vocabulary.encode([text]))
        return decoded.strip() == text

    @functools.cached_property
    def _keeps_spaces(self) -> bool:
        return self._keeps("a  a")

    def find(self, characters: Characters, pairs: bool = False) -> Iterator[Change]:
        """With `pairs`, the texts are sources and targets in turn."""
        vocabulary = self._vocabulary
        if vocabulary.kind == "characters":  # It refuses what it lacks.
            return
        for number in self._suspects(characters):
            text = characters.texts[number]
            [ids] = vocabulary.encode_targets([text]) if pairs and number % 2 else vocabulary.encode([text])
            [decoded] = vocabulary.decode([ids], keep_special=True)
            special = vocabulary.special_ids.intersection(ids)
            if unknown := sum(ids.count(one) for one in special if vocabulary.tokens[one] not in text):
                yield Change(number, UNKNOWN, decoded, unknown)
            elif special:
                yield Change(number, SPECIAL, decoded, 0)
            elif decoded.strip() != text.strip():
                same_words = "".join(decoded.split()) == "".join(text.split())
                yield Change(number, RESPACED if same_words else CHANGED, decoded, 0)

    def _suspects(self, characters: Characters) -> list[int]:
        codes = characters.codes
        # Comparisons are far quicker than look-ups, so they sort out the characters that most text is made of.
        unusual = (codes < PRINTABLE_ASCII[0]) | (codes > PRINTABLE_ASCII[-1])
        for code in self._changed_ascii:
            unusual |= codes == code
        risky = np.flatnonzero(unusual)
        risky = risky[self._changes(codes[risky])]
        if not self._keeps_spaces:
            spaces = codes == ord(" ")
            risky = np.append(risky, np.flatnonzero(spaces[1:] & spaces[:-1]))
        suspects = set(characters.holders(risky).tolist())
        for sign in self._signs:
            suspects.update(one for one in characters.holding(sign) if self._special.search(characters.texts[one]))
        return sorted(suspects)


_finder_of = functools.lru_cache(maxsize=2)(RoundTrip)


def kinds_of_loss(vocabulary: Vocabulary, texts: Sequence[str]) -> list[list[str]]:
    """For each text, what the vocabulary does to it, as phrases that complete "texts that ..."."""
    kinds: list[list[str]] = [[] for _ in texts]
    for loss in _finder_of(vocabulary).find(Characters(texts)):
        kinds[loss.number].append(loss.kind)
    return kinds
