"""Looks at the examples that are kept, and notes what does not look like language. It drops nothing."""

import operator
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from mpitrain.data.characters import Characters, CharacterTest, shared_length
from mpitrain.data.losses import LossFinder
from mpitrain.data.prepare.blocks import RecordBlock, Records
from mpitrain.data.prepare.pool import Pool, Sharded
from mpitrain.data.tally import Tally, excerpt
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
OUT_OF_STEP = "pairs in stretches where the sides' lengths are unrelated, as when they are out of step"
STRETCH = 200
"""Over so many pairs, the correlation of unrelated lengths is within 0.2 of 0; that of translations is about 0.9."""
COMPARED_CHARACTERS = 10_000_000
"""Every rank holds so much of the validation data, to look for it in the training data."""
_is_letter = CharacterTest(str.isalpha)


class QualityChecks:
    def __init__(self, vocabulary: Vocabulary, symbols: Collection[str]) -> None:
        self._losses = LossFinder(vocabulary)
        self._symbols = set(symbols)

    def check(self, records: Records, texts: Sequence[str]) -> int:
        """Of pairs or documents. It adds to the records' notes, and gives the number of unknown tokens."""
        characters = Characters(texts)
        self._note_patterns(records, characters)
        if records.block.whole:
            _note_wordless(records, characters)
        if records.width == 2:
            _note_copies(records, texts)
            _note_out_of_step(records, characters.lengths.reshape(-1, 2))
        return self.note_losses(characters, records.notes, records.place, pairs=records.width == 2)

    def note_losses(self, characters: Characters, notes: Tally, place: Callable[[int], str], pairs: bool) -> int:
        unknown_tokens = 0
        for loss in self._losses.find(characters, pairs):
            what = f"texts that {loss.kind}"
            example = ""
            if what not in notes.counts:
                text = characters.texts[loss.number].strip()
                decoded = loss.decoded.strip()
                first = shared_length(text, decoded)
                example = f"{place(loss.number)}: {excerpt(text, first)}, which becomes {excerpt(decoded, first)}"
            notes.add(what, example)
            unknown_tokens += loss.unknown_tokens
        return unknown_tokens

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


def _is_out_of_step(sources: np.ndarray, targets: np.ndarray) -> bool:
    """By the logarithms of the lengths, as in the alignment of Gale and Church (1993)."""
    in_step = _correlation(sources, targets)
    if not in_step < 0.5:
        return False
    if in_step < 0.2 and len(sources) >= STRETCH // 2:
        return True
    shifted = [
        _correlation(one[shift:], other[:-shift])
        for one, other in ((sources, targets), (targets, sources))
        for shift in (1, 2, 3)
    ]
    return any(correlation > 0.75 for correlation in shifted)


def _note_out_of_step(records: Records, lengths: np.ndarray) -> None:
    if len(lengths) < 20:
        return
    sources, targets = np.log(lengths.T)
    for stretch in np.array_split(np.arange(len(lengths)), max(1, len(lengths) // STRETCH)):
        if _is_out_of_step(sources[stretch], targets[stretch]):
            records.notes.add(OUT_OF_STEP, records.example(stretch[len(stretch) // 2]), len(stretch))


class ValidationOverlap:
    """The validation examples that the training data has too: by their source, or their whole text."""

    def __init__(self, pool: Pool, valid: Sharded[RecordBlock]) -> None:
        """Collective."""
        blocks = pool.gather(valid)
        self._examples: dict[str, list[str]] = {}
        self._what = "validation examples that are also in the training data"
        self._texts = frozenset(pool.comm.on_root(lambda: self._read(blocks), bounded=True))

    def _read(self, blocks: Sequence[RecordBlock]) -> list[str]:
        characters = 0
        count = 0
        for block in blocks:
            if characters > COMPARED_CHARACTERS:
                self._what += f", of the first {count:,}"
                break
            records = Records(block)
            for index, text in enumerate(records.texts[:: records.width]):
                self._examples.setdefault(text.strip(), []).append(records.place(index * records.width))
                characters += len(text)
                count += 1
        return list(self._examples)

    def find(self, records: Records) -> frozenset[str]:
        return self._texts and self._texts.intersection(map(str.strip, records.texts[:: records.width]))

    def tally(self, found: Collection[str]) -> Tally:
        """On the root."""
        tally = Tally()
        for text, places in self._examples.items():
            if text in found:
                tally.add(self._what, f"{places[0]}: {excerpt(text)}", len(places))
        return tally
