"""The cache of CUDA graphs."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from mpitrain.kernels.cuda.device import Device
from mpitrain.kernels.interface import Array, T

MOST_LAUNCHES = 100_000
"""Over all graphs, since the driver's memory for one grows with its launches."""


@dataclass
class Graph:
    steps: list[Callable[[], object]] = field(default_factory=list)
    """CUDA graphs, and the host's calls between them."""
    captured: bool = False
    """False for a key that has been seen only once."""
    result: Any = None
    """What the work returned when it was captured. A replay runs no Python, so it returns the same."""
    launches: int = 1
    arrays: list[Array] = field(default_factory=list)
    """Memory that nothing else keeps alive for it."""


class GraphCache:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.by_key: OrderedDict[Hashable, Graph] = OrderedDict()
        """The least recently used comes first."""
        self.launches = 0
        self.capturing: Graph | None = None
        self.step_is_empty = True

    def replay(self, key: Hashable, work: Callable[[], T]) -> T:
        """A key's first run compiles and plans, and may be its only one, so it leaves nothing behind but the key."""
        if self.capturing:
            return work()
        graph = self.by_key.get(key)
        if graph is None:
            result = work()
            self._remember(key, Graph())
            return result
        if not graph.captured:
            graph = self._capture(work)
        self._remember(key, graph)
        for step in graph.steps:
            step()
        return graph.result

    def between(self, call: Callable[[], object]) -> None:
        if self.capturing:
            self._end_step(self.capturing)
            self.capturing.steps.append(call)
            self.device.begin_capture()
        else:
            call()

    def clear(self) -> None:
        self.by_key.clear()
        self.launches = 0

    def count_launch(self) -> None:
        if self.capturing:
            self.capturing.launches += 1
            self.step_is_empty = False

    def keep_alive(self, array: Array) -> None:
        if self.capturing:
            self.capturing.arrays.append(array)

    def refuse_in_capture(self, action: str) -> None:
        if self.capturing:
            raise RuntimeError(f"{action} cannot be replayed: keep it out of the work given to `replay`")

    def _capture(self, work: Callable[[], Any]) -> Graph:
        self.device.begin_capture()
        self.capturing = graph = Graph(captured=True)
        try:
            graph.result = work()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The first error says more.
                self._end_step(graph)
            raise
        finally:
            self.capturing = None
        self._end_step(graph)
        return graph

    def _end_step(self, graph: Graph) -> None:
        step = self.device.end_capture()
        if not self.step_is_empty:
            graph.steps.append(step)
        self.step_is_empty = True

    def _remember(self, key: Hashable, graph: Graph) -> None:
        if earlier := self.by_key.pop(key, None):
            self.launches -= earlier.launches
        self.by_key[key] = graph
        self.launches += graph.launches
        while self.launches > MOST_LAUNCHES:
            _, oldest = self.by_key.popitem(last=False)
            self.launches -= oldest.launches
