"""The unit of work in `prepare`, and the cleaning that needs no vocabulary."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpitrain.data.tally import Tally, excerpt

CHARACTERS = "characters"
LONG_CHARACTERS = "characters of examples that are too long"
TOKENS = "tokens"
UNKNOWN_TOKENS = "unknown tokens"
NUMBERS = "characters of documents that are only numbers"
PAIRS_IN_STEP = "pairs in stretches whose sides' lengths go together"


@dataclass(frozen=True)
class RecordBlock:
    """Some whole pairs, documents or conversations, or one stretch of a long document."""

    read: Callable[[Tally], list[str]]
    """Gives the sides of all its records in turn."""
    names: Sequence[str]
    """For each side, its file and what that is counted in, such as "train.en, line"."""
    first: int
    """The number of its first record in that file."""
    corpus: int
    """Which of the names on the command line it comes from."""
    record: int = 1
    """As `first`, but titles and headers do not count."""
    file: int = 0
    """Which of the inputs it comes from; the source's, for a pair."""
    holds_ids: bool = False
    holds_prompts: bool = False
    opens: bool = True
    closes: bool = True
    """Whether its text begins, and whether it ends, with a record."""
    repeats: np.ndarray | None = None
    """A packed bit for each record that is not empty: whether it came before."""
    chooses: Callable[[int], np.ndarray] | None = None
    """Which of so many records belong to this split."""
    characters: slice | None = None
    """The part that it keeps, if it lies across the border between training and validation text."""
    is_second_reading: bool = False
    """Whether the other split has counted its faults."""

    @property
    def whole(self) -> bool:
        return self.opens and self.closes


class Records:
    """What a block holds, less what has been dropped."""

    def __init__(self, block: RecordBlock) -> None:
        self.block = block
        self.width = len(block.names)
        self.notes = Tally()
        self.dropped = Tally()
        self.amounts = Counter[tuple[str, int]]()
        """For a measure and a side, how much of it the block has. `refusals.py` judges the sums."""
        self.texts = block.read(self.notes)
        self.numbers = block.first + np.arange(len(self.texts) // self.width)
        if block.whole:
            blank = ~np.fromiter(map(bool, map(str.strip, self.texts)), bool, len(self.texts))
            self.drop("empty", blank.reshape(-1, self.width).max(axis=1))
        if block.repeats is not None:
            self.drop("duplicate", np.unpackbits(block.repeats, count=len(self.numbers)) == 1)
        if block.characters is not None:
            self._cut(block.characters.start, block.characters.stop)
        if block.chooses:
            self._keep(block.chooses(len(self.numbers)))
        if block.is_second_reading:
            self.notes = Tally()
            self.dropped = Tally()

    def place(self, text: int) -> str:
        record, side = divmod(text, self.width)
        return f"{self.block.names[side]} {self.numbers[record]}"

    def noter(self, text: int) -> Callable[[str, str], None]:
        """Takes what is to be noted of this text, and an example."""
        return lambda what, example: self.notes.add(what, f"{self.place(text)}: {example}")

    def example(self, record: int) -> str:
        first = record * self.width
        if self.block.holds_ids:
            return self.place(first)
        return f"{self.place(first)}: {' and '.join(map(excerpt, self.texts[first : first + self.width]))}"

    def drop(self, reason: str, faulty: np.ndarray) -> None:
        """`faulty` is bool [records]."""
        if faulty.any():
            self.dropped.add(reason, self.example(int(faulty.argmax())), int(faulty.sum()))
            self._keep(~faulty)

    def stretch(self, record: int, text: str) -> "Records":
        """A part of one document, whose notes and amounts go to this block."""
        part = copy.copy(self)
        part.block = replace(self.block, closes=False)
        part.texts = [text]
        part.numbers = self.numbers[record : record + 1]
        return part

    def measure(self, what: str, amounts: np.ndarray) -> None:
        """`amounts` has a number for each side of some records."""
        for side, amount in enumerate(amounts.reshape(-1, self.width).sum(axis=0).tolist()):
            self.amounts[what, side] += amount

    def drop_long(self, faulty: np.ndarray) -> None:
        characters = np.fromiter(map(len, self.texts), np.int64, len(self.texts)).reshape(-1, self.width)
        self.measure(CHARACTERS, characters)
        self.measure(LONG_CHARACTERS, characters[faulty])
        self.drop("too_long", faulty)

    def _keep(self, kept: np.ndarray) -> None:
        self.texts = list(itertools.compress(self.texts, kept.repeat(self.width).tolist()))
        self.numbers = self.numbers[kept]

    def _cut(self, start: int, stop: int) -> None:
        befores = itertools.accumulate(map(len, self.texts), initial=0)
        self.texts = [
            text[max(start - before, 0) : max(stop - before, 0)]
            for text, before in zip(self.texts, befores, strict=False)
        ]
        if self.block.whole:
            self._keep(np.array([bool(text) for text in self.texts], bool))
