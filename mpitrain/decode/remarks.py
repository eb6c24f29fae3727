"""Counts what inference cut or changed, so that each kind is said once, with its first line."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mpitrain.console import Console


class Remarked(Protocol):
    @property
    def remarks(self) -> Sequence[str]:
        """Each completes the sentence "3 of 100 lines ..."."""


@dataclass
class RemarkCounts:
    lines: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    first_lines: dict[str, int] = field(default_factory=dict)

    def add(self, results: Iterable[Remarked]) -> RemarkCounts:
        for result in results:
            self.lines += 1
            for remark in result.remarks:
                self.counts[remark] = self.counts.get(remark, 0) + 1
                self.first_lines.setdefault(remark, self.lines)
        return self

    def say(self, console: Console) -> None:
        for remark, count in self.counts.items():
            console.say(f"{count:,} of {self.lines:,} line(s), first line {self.first_lines[remark]:,}, {remark}.")
