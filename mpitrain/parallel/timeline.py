"""Spans of time on this rank, kept only while a profile is being taken."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple


class Span(NamedTuple):
    name: str
    start: float
    seconds: float
    communication: float
    """The part spent waiting in collectives."""
    bubble: float
    """The part spent waiting for another stage."""


class Timeline:
    def __init__(self, synchronize: Callable[[], None], waits: Callable[[], tuple[float, float]]) -> None:
        self.synchronize = synchronize
        self.waits = waits
        """Gives the seconds waited so far in collectives, and for other stages."""
        self.recording = False
        self.spans: list[Span] = []

    def span(self, name: str) -> AbstractContextManager[None]:
        return self._record(name) if self.recording else nullcontext()

    @contextmanager
    def _record(self, name: str) -> Iterator[None]:
        communication_before, bubble_before = self.waits()
        start = time.perf_counter()
        yield
        self.synchronize()
        seconds = time.perf_counter() - start
        communication, bubble = self.waits()
        self.spans.append(Span(name, start, seconds, communication - communication_before, bubble - bubble_before))
