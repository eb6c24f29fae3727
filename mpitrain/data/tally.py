"""Counts of what was dropped, changed or found suspect, each with its first example."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

SHOWN_CHARACTERS = 70


def excerpt(text: str, around: int = 0) -> str:
    """A short part of a user's text. Its `repr` keeps control characters from the terminal."""
    start = max(0, min(around - SHOWN_CHARACTERS // 2, len(text) - SHOWN_CHARACTERS))
    stop = start + SHOWN_CHARACTERS
    before = "..." if start else ""
    after = "..." if stop < len(text) else ""
    return repr(before + text[start:stop] + after)


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, example: str, count: int = 1) -> None:
        """`what` is a plural noun phrase, such as "texts that hold markup"."""
        self.counts[what] += count
        self.examples.setdefault(what, example)

    @classmethod
    def merged(cls, tallies: Iterable[Tally]) -> Tally:
        total = cls()
        for tally in tallies:
            for what, count in tally.counts.items():
                total.add(what, tally.examples[what], count)
        return total

    def summary(self) -> str:
        return ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in self.counts.items()) or "none"

    def report(self) -> list[str]:
        return [f"{what}: {count:,}, such as {self.examples[what]}" for what, count in self.counts.items()]
