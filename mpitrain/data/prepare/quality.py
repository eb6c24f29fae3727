"""Looks at the examples that are kept, and notes what does not look like language. It drops nothing."""

import operator
import re
from collections.abc import Collection, Sequence

import numpy as np

from mpitrain.data.characters import Characters, CharacterTest, shared_length
from mpitrain.data.formats import ids
from mpitrain.data.prepare.blocks import CHARACTERS, NUMBERS, PAIRS_IN_STEP, UNKNOWN_TOKENS, Records
from mpitrain.data.round_trip import RoundTrip
from mpitrain.data.tally import excerpt
from mpitrain.data.vocabulary import Vocabulary

MARKUP = "texts that hold markup"
CONTROL = "texts that hold terminal codes or zero bytes"
GARBLED = "texts that were once decoded wrongly"
PATTERNS = (
    ("<", MARKUP, re.compile(r"""</?[A-Za-z][\w:-]{0,30}(?:\s+[\w:-]{1,30}=["'\w][^<>]{0,300})?\s?/?>""")),
    ("{", "texts that hold JSON", re.compile(r'\{\s*"[\w -]{1,30}"\s*:')),
    ("Ã", GARBLED, re.compile("Ã[\x80-\x9f\xa1-\xbf]")),
    ("€", GARBLED, re.compile("â€")),
    ("\ufffd", GARBLED, re.compile("\ufffd")),
    ("\x1b", CONTROL, re.compile("\x1b")),
    ("\0", CONTROL, re.compile("\0")),
)
"""A character without which the pattern cannot match, what a match means, and the pattern."""
UNRELATED = "pairs in stretches where the sides' lengths are unrelated"
SHIFTED = "pairs in stretches where the sides are out of step"
STRETCH = 200
"""Over so many pairs, the correlation of unrelated lengths is within 0.2 of 0; that of translations is about 0.9."""
_is_letter = CharacterTest(str.isalpha)


class QualityChecks:
    def __init__(self, vocabulary: Vocabulary, symbols: Collection[str]) -> None:
        self._losses = RoundTrip(vocabulary)
        self._symbols = set(symbols)

    def check(self, records: Records, texts: Sequence[str]) -> None:
        """Adds to the notes and amounts of a block of pairs or documents."""
        characters = Characters(texts)
        self._note_patterns(records, characters)
        if records.block.whole:
            _note_wordless(records, characters)
        if records.width == 1:
            records.amounts[CHARACTERS, 0] += len(characters.codes)
            records.amounts[NUMBERS, 0] += sum(map(len, filter(ids.NUMBERS.fullmatch, texts)))
        if records.width == 2:
            _note_copies(records, texts)
            _note_out_of_step(records, characters.lengths.reshape(-1, 2))
        self.note_losses(records, characters)

    def note_losses(self, records: Records, characters: Characters) -> None:
        for loss in self._losses.find(characters, pairs=records.width == 2):
            what = f"texts that {loss.kind}"
            example = ""
            if what not in records.notes.counts:
                text = characters.texts[loss.number].strip()
                decoded = loss.decoded.strip()
                first = shared_length(text, decoded)
                example = f"{excerpt(text, first)}, which becomes {excerpt(decoded, first)}"
            records.notes.add(what, f"{records.place(loss.number)}: {example}")
            records.amounts[UNKNOWN_TOKENS, loss.number % records.width] += loss.unknown_tokens

    def _note_patterns(self, records: Records, characters: Characters) -> None:
        noted = set()
        for sign, what, pattern in PATTERNS:
            for number in characters.holding(sign):
                text = characters.texts[number]
                found = next((one for one in pattern.finditer(text) if one[0] not in self._symbols), None)
                if found and (what, number) not in noted:
                    noted.add((what, number))
                    records.notes.add(what, f"{records.place(number)}: {excerpt(text, found.start())}")


def _note_wordless(records: Records, characters: Characters) -> None:
    """Texts with no letter; and codes, which have no space, and no more letters than digits."""
    codes = characters.codes
    with_digits = characters.holders(np.flatnonzero((codes >= ord("0")) & (codes <= ord("9"))))
    no_first_letter = np.flatnonzero(~_is_letter(codes[characters.offsets[:-1]]))
    for number in np.union1d(with_digits, no_first_letter).tolist():
        text = characters.texts[number]
        is_code = " " not in text and sum(map(str.isdigit, text)) >= sum(map(str.isalpha, text))
        if is_code or not any(map(str.isalpha, text)):
            records.notes.add("texts of numbers or signs, with no words", f"{records.place(number)}: {excerpt(text)}")


def _note_copies(records: Records, texts: Sequence[str]) -> None:
    copies = list(map(operator.eq, texts[::2], texts[1::2]))
    if any(copies):
        records.notes.add("targets that are a copy of their source", records.example(copies.index(True)), sum(copies))


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Where the lengths hardly vary, they tell nothing, and this gives NaN."""
    one, other = one - one.mean(), other - other.mean()
    variances = one @ one / len(one), other @ other / len(other)
    return float(one @ other / len(one) / np.sqrt(np.prod(variances))) if min(variances) > 0.02 else np.nan


def _shift(sources: np.ndarray, targets: np.ndarray) -> int | None:
    """By how many lines each source's true target stands below it, if the lengths show that."""
    for distance in range(1, max(3, len(sources) // 10) + 1):
        if _correlation(sources[:-distance], targets[distance:]) > 0.75:
            return distance
        if _correlation(sources[distance:], targets[:-distance]) > 0.75:
            return -distance
    return None


def _parting(sources: np.ndarray, targets: np.ndarray, shift: int) -> int:
    """The pair from which the shifted targets fit their sources better than those beside them."""
    sources, targets = sources - sources.mean(), targets - targets.mean()
    gains = np.abs(sources - np.roll(targets, -shift)) - np.abs(sources - targets)
    return int(np.argmax(np.cumsum(np.append(0, gains[:-1]))))


def _note_out_of_step(records: Records, lengths: np.ndarray) -> None:
    """Compares the logarithms of the lengths, as the alignment of Gale and Church (1993) does."""
    if len(lengths) < 20:
        return
    sources, targets = np.log(lengths.T)
    for stretch in np.array_split(np.arange(len(lengths)), max(1, len(lengths) // STRETCH)):
        correlation = _correlation(sources[stretch], targets[stretch])
        if correlation > 0.75:
            records.amounts[PAIRS_IN_STEP, 0] += len(stretch)
        if not correlation < 0.5:
            continue
        if shift := _shift(sources[stretch], targets[stretch]):
            parting = _parting(sources[: stretch[-1]], targets[: stretch[-1]], shift)
            records.notes.add(SHIFTED, f"from about {records.example(parting)}", len(stretch))
        elif correlation < 0.2 and len(stretch) >= STRETCH // 2:
            records.notes.add(UNRELATED, records.example(stretch[len(stretch) // 2]), len(stretch))
