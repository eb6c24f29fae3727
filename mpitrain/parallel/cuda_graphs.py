"""Lets a device replay a unit's pass as a recorded graph, when shapes and addresses repeat."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from mpitrain.model import PackedBatch, Workspace

MOST_RECORDINGS = 8192


def fingerprint(rows: PackedBatch) -> Hashable:
    """Every shape and bound that the kernels' launches depend on."""
    tables = rows.encoder.segments, rows.decoder.segments, rows.cross
    return tuple((len(each.table), len(each.positions), each.most_queries, each.most_keys) for each in tables)


@dataclasses.dataclass(eq=False)
class Recording:
    """What the Python side of a pass left behind, since a replay skips it."""

    result: Any = None
    kept: int = 0


class Replayer:
    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}

    def run(self, name: Hashable, work: Workspace, function: Callable[[], Any]) -> Any:
        """`name` must tell the pass, and the shapes and place of its rows."""
        if len(self.recordings) >= MOST_RECORDINGS:
            self.recordings.clear()
        recording = self.recordings.setdefault((name, work.keep.mark, work.scratch.mark), Recording())

        def record() -> None:
            recording.result, recording.kept = function(), work.keep.used

        work.kernels.replay(recording, record)
        work.keep.used = recording.kept
        return recording.result
