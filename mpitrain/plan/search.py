"""Searches the layouts for the fastest that fit: best first by a quick estimate, which prunes the rest."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mpitrain.config import Layout
from mpitrain.cost.cluster import Cluster, parse_size
from mpitrain.cost.memory import Memory, efficient_micro_batches, memory_of
from mpitrain.cost.step_time import StepTime, StepTimeModel
from mpitrain.cost.workload import Workload
from mpitrain.parallel.mesh import obstacle
from mpitrain.parallel.partition import balanced_cuts

THRIFT = 0.02
"""Of two layouts, one with twice the memory must be 1.4% faster to win."""
FEWEST_TOKENS, MOST_TOKENS = 64, 1 << 17
"""In the micro-batches that are tried, apart from those of one example."""
TILES = 8
POLISH_ACTIONS = 40_000
"""How many actions may be simulated to move one layout's cuts."""


class Candidate(NamedTuple):
    layout: Layout
    timing: StepTime
    memory: Memory


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def family(layout: Layout) -> Hashable:
    """Each has one place in the result: a mesh, or a ZeRO stage of plain data parallelism."""
    return layout.tp, layout.cp, layout.pp, layout.zero if layout.tp == layout.cp == layout.pp == 1 else None


class Leaderboard:
    """The best option of each of the few fastest families."""

    def __init__(self, count: int) -> None:
        self.count, self.options = count, list[Candidate]()
        self.of_family: dict[Hashable, Candidate] = {}

    def add(self, option: Candidate) -> None:
        if self.may_win(option.layout, option.timing.seconds, option.memory):
            self.of_family[family(option.layout)] = option
            self.options = sorted(self.of_family.values(), key=lambda each: each.timing.seconds)[: self.count]

    def may_win(self, layout: Layout, seconds: float, memory: Memory) -> bool:
        """Within its family."""
        rival = self.of_family.get(family(layout))
        return rival is None or seconds * (memory.resident / rival.memory.resident) ** THRIFT < rival.timing.seconds

    def may_admit(self, layout: Layout, at_best: float) -> bool:
        for option in self.options:
            if family(option.layout) == family(layout):
                return at_best <= (1 + THRIFT) * option.timing.seconds
        return len(self.options) < self.count or at_best < self.options[-1].timing.seconds


class Search:
    """`base` has the settings that are not searched; `given` names those that the user has fixed."""

    def __init__(self, workload: Workload, cluster: Cluster, limit: int, base: Layout, given: Collection[str]) -> None:
        self.workload, self.cluster, self.limit, self.base = workload, cluster, limit, base
        self.given = {name for name in given if name not in ("cuts", "micro_batches") or getattr(base, name)}
        self.time_model, self.ranks = StepTimeModel(workload, cluster), cluster.ranks
        self.units = len(workload.model(Layout()).units)

    def varied(self, layout: Layout, **choices: Sequence[Any]) -> Iterator[Layout]:
        free = {name: values for name, values in choices.items() if name not in self.given}
        for values in itertools.product(*free.values()):
            yield replace(layout, **dict(zip(free, values, strict=True)))

    def works(self, layout: Layout) -> bool:
        return obstacle(self.workload.config, layout, self.ranks, self.units) is None

    def meshes(self) -> Iterator[Layout]:
        degrees, longest = divisors(self.ranks), max(self.workload.lengths)
        for tensor in self.varied(self.base, tp=[n for n in degrees if self.workload.config.key_heads % n == 0]):
            for context in self.varied(tensor, cp=[n for n in degrees if n == 1 or 2 * n <= longest]):
                stages = divisors(self.ranks // (context.tp * context.cp))
                yield from (mesh for mesh in self.varied(context, pp=stages) if any(self.schedules(mesh)))

    def schedules(self, mesh: Layout) -> Iterator[Layout]:
        """GPipe is never faster than 1F1B and needs more memory, so it is timed only when it is asked for."""
        for layout in self.varied(mesh, schedule=["1f1b", "zero-bubble", "interleaved"][: 3 if mesh.pp > 1 else 1]):
            interleaves = [2, 3, 4] if layout.chunks > layout.pp else [layout.interleave]
            yield from filter(self.works, self.varied(layout, interleave=interleaves))

    def micro_counts(self, mesh: Layout) -> list[int]:
        """About two for each doubling."""
        share, length = self.workload.share(mesh), self.workload.lengths.target
        sizes = {n << power for n in (1, 3) for power in range(share.bit_length())}
        counts = {-(-share // size) for size in sizes} if length >= FEWEST_TOKENS else {n for n in sizes if n <= share}
        counts |= {1, efficient_micro_batches(self.workload, mesh)}
        fewest = min(FEWEST_TOKENS, share * length / (4 * mesh.pp))
        return sorted({share} | {count for count in counts if fewest <= share / count * length <= MOST_TOKENS})

    def floor(self, mesh: Layout) -> float:
        """No layout on this mesh is faster than its largest micro-batches would be, if they filled every stage."""
        (layout,) = self.varied(mesh, micro_batches=self.micro_counts(mesh)[:1])
        examples = self.workload.largest_micro_batch(layout)
        seconds = self.time_model.unit_seconds(layout, examples).sum(2) / examples
        work = seconds.sum(1) * self.workload.share(mesh)
        passes = max((work.sum() + seconds[:, 0].sum() * (mesh.pp - 1)) / mesh.pp, work.max())
        return self.time_model.with_state(layout, passes)

    def outlines(self, mesh: Layout) -> Iterator[Layout]:
        """All choices but the cuts, and those that only save memory."""
        counts = self.micro_counts(mesh)
        for layout in self.schedules(mesh):
            yield from self.varied(layout, sequence_parallel=[False, True][: mesh.tp], micro_batches=counts)

    def cuttings(self, layout: Layout) -> Iterator[Layout]:
        """Chunks of equal time; then, for when memory is short, of equal weights."""
        if layout.chunks == 1 or "cuts" in self.given:
            yield layout
            return

        def by_time() -> tuple[int, ...]:
            seconds = self.time_model.unit_seconds(layout, self.workload.largest_micro_batch(layout))
            return balanced_cuts(seconds.sum((1, 2)).tolist(), layout.chunks)

        def by_weights() -> tuple[int, ...]:
            units = self.workload.model(layout).units
            return balanced_cuts([sum(bucket.size for bucket in unit.buckets) for unit in units], layout.chunks)

        for balance in (by_time, by_weights):  # the other choices hardly move them, and `polished` follows
            key = balance.__name__, layout.tp, layout.cp > 1, layout.chunks, layout.recompute
            yield replace(layout, cuts=self.workload.once(key, balance))

    def savings(self, layout: Layout) -> list[Layout]:
        """Offloading and tiles only cost time, so they come in the order in which they are worth trying."""
        offload, on_device = self.cluster.offload, self.workload.kernels.on_device
        rates = {"none": math.inf, "host": on_device * offload.host_gb_per_s, "disk": offload.disk_gb_per_s}
        places = [place for place, rate in rates.items() if rate]
        tiled = layout.zero >= 2 and layout.tp * TILES <= self.workload.config.vocab_size
        return list(self.varied(layout, offload=places, tiles=[1, TILES][: 1 + tiled]))

    def stages_of_zero(self, layout: Layout) -> list[Layout]:
        return list(self.varied(layout, zero=range(4 if self.workload.shards(layout) > 1 else 1)))

    def memory(self, layout: Layout) -> Memory:
        return memory_of(self.workload, layout)

    def has_room(self, layout: Layout, memory: Memory) -> bool:
        """For what it offloads."""
        room = self.cluster.offload.host_memory if layout.offload == "host" else self.cluster.offload.disk_space
        return "offload" in self.given or memory.offloaded * self.cluster.ranks_per_node <= parse_size(room)

    def fits(self, layout: Layout) -> bool:
        memory = self.memory(layout)
        return memory.resident <= self.limit and self.has_room(layout, memory)

    def option(self, layout: Layout) -> Candidate:
        return Candidate(layout, self.time_model.timing(layout), self.memory(layout))

    def lean_layouts(self, mesh: Layout) -> Iterator[tuple[int, Layout]]:
        """Those that may need the least memory on a mesh, the likeliest first, each with its bytes."""
        share, layout = self.workload.share(mesh), next(self.schedules(mesh))
        (lean,) = self.varied(layout, recompute=[True], sequence_parallel=[mesh.tp > 1], micro_batches=[share])
        for cut in self.cuttings(lean):
            for each in (each for zero in self.stages_of_zero(cut)[::-1] for each in self.savings(zero)[::-1]):
                if self.has_room(each, memory := self.memory(each)):
                    yield memory.resident, each

    def can_fit(self, mesh: Layout) -> bool:
        return any(size <= self.limit for size, _ in self.lean_layouts(mesh))

    def polished(self, option: Candidate) -> Candidate:
        """Moves one cut by one unit for as long as that helps."""
        tries = POLISH_ACTIONS // (option.layout.chunks * max(option.layout.micro_batches, 100))
        moves = [] if "cuts" in self.given else list(itertools.product(range(len(option.layout.cuts)), (-1, 1)))
        failures = 0
        for index, by in itertools.islice(itertools.cycle(moves), tries):
            cuts = tuple(cut + by * (at == index) for at, cut in enumerate(option.layout.cuts))
            moved = replace(option.layout, cuts=cuts)
            hopeful = self.works(moved) and self.time_model.at_least(moved) < option.timing.seconds and self.fits(moved)
            if hopeful and (other := self.option(moved)).timing.seconds < option.timing.seconds:
                option, failures = other, 0
            elif (failures := failures + 1) == len(moves):
                break
        if "cuts" not in self.given and option.layout.cuts == self.workload.cuts(replace(option.layout, cuts=())):
            return option._replace(layout=replace(option.layout, cuts=()))
        return option

    def placed(self, layout: Layout) -> Layout | None:
        """With the first cuts and savings under which it fits."""
        for cut in self.cuttings(layout):
            memory = self.memory(cut)
            if memory.weights + memory.gradients + memory.activations > self.limit:
                continue  # no saving touches these
            if fitting := next(filter(self.fits, self.savings(cut)), None):
                return fitting
        return None

    def best(self, count: int) -> list[Candidate]:
        """Fastest first; empty if nothing fits. A mesh opens into outlines, and those into whole layouts."""
        leaders, order = Leaderboard(count), itertools.count()
        queue: list[tuple[float, int, Callable[[Layout, float], None], Layout]] = []

        def later(step: Callable[[Layout, float], None], layout: Layout, seconds: float) -> None:
            heapq.heappush(queue, (seconds, next(order), step, layout))

        def open_mesh(mesh: Layout, seconds: float) -> None:
            if any(leaders.may_admit(each, seconds) for each in self.stages_of_zero(mesh)) and self.can_fit(mesh):
                for outline in self.outlines(mesh):
                    later(open_outline, outline, self.time_model.at_best(outline))

        def open_outline(outline: Layout, seconds: float) -> None:
            hopeful = (each for each in self.stages_of_zero(outline) if leaders.may_admit(each, seconds))
            layouts = [self.placed(each) for each in hopeful if leaders.may_admit(each, self.time_model.at_best(each))]
            for layout in filter(None, layouts):
                later(simulate, layout, self.time_model.at_least(layout))
            cramped = any(layout is None or layout.offload != outline.offload for layout in layouts)
            if cramped and not outline.recompute and "recompute" not in self.given:
                later(open_outline, again := replace(outline, recompute=True), self.time_model.at_best(again))

        def simulate(layout: Layout, seconds: float) -> None:
            if leaders.may_admit(layout, seconds) and leaders.may_win(layout, seconds, self.memory(layout)):
                leaders.add(self.option(layout))

        for mesh in self.meshes():
            later(open_mesh, mesh, self.floor(mesh))
        while queue:
            seconds, _, step, layout = heapq.heappop(queue)
            step(layout, seconds)
        return sorted(map(self.polished, leaders.options), key=lambda option: option.timing.seconds)
