"""`train --profile`: a timeline of all ranks for Perfetto, and where their time went."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mpitrain.console import Console
from mpitrain.parallel.engine import Engine
from mpitrain.parallel.timeline import Span
from mpitrain.system.files import replacing

WARM_UP, STEPS = 2, 10
SLOW = 1.15
"""A rank is called slow if it computes this many times as long as the median of the others."""


class RankProfile(NamedTuple):
    host: str
    stage: int
    spans: list[Span]


def split(spans: list[Span]) -> dict[str, float]:
    steps = [span for span in spans if span.name == "step"]
    waits = {
        "communication": sum(span.communication for span in steps),
        "bubble": sum(span.bubble for span in steps),
        "data": sum(span.seconds for span in spans if span.name == "data"),
    }
    parts = {"compute": sum(span.seconds for span in steps) - sum(waits.values())} | waits
    return {name: seconds / len(steps) for name, seconds in parts.items()}


def verdict(ranks: list[RankProfile], compute: list[float], uneven: str | None) -> str:
    """A rank is compared with those of its own pipeline stage, since other stages have other work."""
    by_stage: dict[int, list[int]] = {}
    for rank, profile in enumerate(ranks):
        by_stage.setdefault(profile.stage, []).append(rank)
    ratios = {}
    for members in by_stage.values():
        *others, slowest = sorted(members, key=compute.__getitem__)
        if others:
            ratios[slowest] = compute[slowest] / statistics.median(compute[rank] for rank in others)
    if ratios and max(ratios.values()) > SLOW:
        slowest = max(ratios, key=ratios.__getitem__)
        times = f"it computes {ratios[slowest]:.2f} times as long as the others"
        if uneven:
            return f"Rank {slowest} has more work, so {times}: {uneven}"
        return f"Rank {slowest} on {ranks[slowest].host} is slow: {times}."
    stages = {stage: statistics.median(compute[rank] for rank in members) for stage, members in by_stage.items()}
    *other_stages, longest = sorted(stages, key=stages.__getitem__)
    if other_stages and (ratio := stages[longest] / statistics.median(stages[s] for s in other_stages)) > SLOW:
        return (
            f"Pipeline stage {longest} computes {ratio:.2f} times as long as the others. Either it has more work, "
            f"which layout.cuts can move, or {ranks[by_stage[longest][0]].host} is slow."
        )
    return "No rank is slow."


def summary(ranks: list[RankProfile], uneven: str | None = None) -> str:
    """`uneven` is the reason why replicas have unequal work, if they have."""

    def line(label: str, parts: dict[str, float]) -> str:
        total = sum(parts.values())
        shares = ", ".join(f"{name} {seconds / total:.1%}" for name, seconds in parts.items())
        return f"{label}: {total * 1000:.1f} ms a step; {shares}"

    splits = [split(profile.spans) for profile in ranks]
    lines = [line("all ranks", {name: statistics.mean(parts[name] for parts in splits) for name in splits[0]})]
    if 1 < len(ranks) <= 8:
        lines += [line(f"rank {rank}", parts) for rank, parts in enumerate(splits)]
    if len(ranks) > 1:
        lines.append(verdict(ranks, [parts["compute"] for parts in splits], uneven))
    return "\n".join(lines)


def trace_events(ranks: list[RankProfile]) -> Iterator[dict[str, Any]]:
    """In the Trace Event format, whose times are microseconds."""
    for rank, profile in enumerate(ranks):
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank} on {profile.host}"}}
        for span in profile.spans:
            waits = {"communication_ms": span.communication * 1e3, "bubble_ms": span.bubble * 1e3}
            times = {"ts": round(span.start * 1e6, 3), "dur": round(span.seconds * 1e6, 3)}
            yield {"ph": "X", "name": span.name, "pid": rank, "tid": 0, "args": waits} | times


def write_trace(path: Path, ranks: list[RankProfile]) -> None:
    """An event at a time: thousands of ranks make millions."""
    with replacing(path) as file:
        separator = b'{"traceEvents": [\n'
        for event in trace_events(ranks):
            file.write(separator + json.dumps(event).encode())
            separator = b",\n"
        file.write(b"\n]}\n")


class Profiler:
    """Records a few of the `steps` steps that are to come, after the first have warmed the caches."""

    def __init__(self, engine: Engine, run: Path, steps: int, console: Console, uneven: str | None) -> None:
        self.comm = engine.comm
        self.timeline = engine.timeline
        self.stage = engine.mesh.pipeline.rank
        self.console = console
        self.uneven = uneven
        self.path = run / "profile.json"
        self.recorded = range(steps)[WARM_UP if steps > WARM_UP else 0 :][:STEPS]
        self.seen = 0
        self.origin = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        self.timeline.recording = self.seen in self.recorded
        if self.seen in self.recorded[:1]:
            self.comm.barrier()  # hosts' clocks differ, so each rank counts from here
            self.origin = time.perf_counter()
        with self.timeline.span("step"):
            yield
        self.timeline.recording = False
        if self.seen in self.recorded[-1:]:
            self.report()
        self.seen += 1

    def report(self) -> None:
        spans = [span._replace(start=span.start - self.origin) for span in self.timeline.spans]
        ranks = self.comm.gather_to_root(RankProfile(self.comm.hosts[self.comm.rank], self.stage, spans)) or []

        def write_the_profile() -> None:
            write_trace(self.path, ranks)
            self.console.say(*summary(ranks, self.uneven).splitlines())
            self.console.say(f"Open {self.path} in Perfetto for the timeline of {len(self.recorded)} steps.")

        self.comm.ask_root(write_the_profile)
