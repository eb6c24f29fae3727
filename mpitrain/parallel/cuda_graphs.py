"""Replays a unit's pass as a CUDA graph, when its shapes and addresses repeat."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from mpitrain.model import PackedBatch, Workspace

T = TypeVar("T")


def fingerprint(batch: PackedBatch) -> Hashable:
    """Every shape and bound that the kernels' launches depend on."""
    tables = batch.encoder.segments, batch.decoder.segments, batch.cross
    return tuple((len(each.table), len(each.positions), each.most_queries, each.most_keys) for each in tables)


def replay_pass(name: Hashable, work: Workspace, function: Callable[[], T]) -> T:
    """`name` must tell the pass and the shapes of its batch. A replay takes from `keep` what the pass took."""

    def run() -> tuple[T, int]:
        return function(), work.keep.used

    result, work.keep.used = work.kernels.replay((name, work.keep.mark, work.scratch.mark), run)
    return result


class Replayer:
    run = staticmethod(replay_pass)
