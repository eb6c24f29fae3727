"""The long work that this rank's threads have declared."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Block:
    what: str
    bounded: bool
    thread: int
    since: float
    """When it began, or a block inside it last ended."""
    brief: bool = False
    """Whether its bound is that of a wait."""


class BusyBlocks:
    def __init__(self, on_change: Callable[[Block | None], None]) -> None:
        """`on_change` gets the block for which the other ranks should now wait."""
        self._on_change = on_change
        self._blocks: list[Block] = []
        self._lock = threading.RLock()

    @contextmanager
    def enter(self, what: str, bounded: bool, brief: bool) -> Iterator[None]:
        block = Block(what[:200], bounded, threading.get_ident(), time.monotonic(), brief)
        with self._lock:
            self._blocks.append(block)
            self._on_change(self.most_patient())
        try:
            yield
        finally:
            with self._lock:
                self._blocks.remove(block)
                for outer in self._blocks:
                    if outer.thread == block.thread:
                        outer.since = time.monotonic()
                self._on_change(self.most_patient())

    def innermost(self) -> list[Block]:
        """One for each thread that is busy."""
        return list({block.thread: block for block in self._blocks.copy()}.values())

    def most_patient(self) -> Block | None:
        return max(self.innermost(), key=lambda block: (not block.bounded, block.since), default=None)
