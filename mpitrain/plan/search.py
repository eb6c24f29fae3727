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
from mpitrain.cost.micro_batches import efficient_micro_batches
from mpitrain.cost.peak_memory import Memory, least_bytes, memory_of
from mpitrain.cost.step_time import StepTime, StepTimeModel
from mpitrain.cost.workload import Workload
from mpitrain.parallel.bitwise import uncovered
from mpitrain.parallel.partition import balanced_cuts

THRIFT = 0.02
"""A layout that needs twice the memory of another must be 1.4% faster to win."""
FEWEST_TOKENS, MOST_TOKENS = 64, 1 << 17
"""In the micro-batches that are tried, apart from those of one example."""
TILES = 8
GROUP_NODES = (1, 4, 16, 64)
"""The sizes of shard group that are tried for hybrid sharding, in nodes."""
POLISH_ACTIONS = 40_000
"""How many actions may be simulated to move one layout's cuts."""


class Candidate(NamedTuple):
    layout: Layout
    time: StepTime
    memory: Memory


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def is_data_parallel(layout: Layout) -> bool:
    return layout.tp == layout.cp == layout.ep == layout.pp == 1


def family(layout: Layout) -> Hashable:
    """Each has one place in the result: a mesh, or a ZeRO stage of plain data parallelism."""
    return layout.tp, layout.cp, layout.ep, layout.pp, layout.zero if is_data_parallel(layout) else None


class Leaderboard:
    """The best candidate of each of the few fastest families."""

    def __init__(self, places: int) -> None:
        self.places = places
        self.leaders: list[Candidate] = []
        self.of_family: dict[Hashable, Candidate] = {}

    def add(self, candidate: Candidate) -> None:
        if self.may_win_family(candidate.layout, candidate.time.seconds, candidate.memory):
            self.of_family[family(candidate.layout)] = candidate
            self.leaders = sorted(self.of_family.values(), key=lambda each: each.time.seconds)[: self.places]

    def may_win_family(self, layout: Layout, seconds: float, memory: Memory) -> bool:
        rival = self.of_family.get(family(layout))
        return rival is None or seconds * (memory.resident / rival.memory.resident) ** THRIFT < rival.time.seconds

    def may_admit(self, layout: Layout, at_best: float) -> bool:
        for leader in self.leaders:
            if family(leader.layout) == family(layout):
                return at_best <= (1 + THRIFT) * leader.time.seconds
        return len(self.leaders) < self.places or at_best < self.leaders[-1].time.seconds


class LayoutSearch:
    """`base` has the settings that are not searched; `given` names those that the user has fixed."""

    def __init__(self, workload: Workload, cluster: Cluster, limit: int, base: Layout, given: Collection[str]) -> None:
        self.workload = workload
        self.cluster = cluster
        self.limit = limit
        self.given = {name for name in given if name not in ("cuts", "micro_batches") or getattr(base, name)}
        if workload.pieces:
            self.given.discard("micro_batches")
        self.base = replace(base, zero=1) if base.zero_group and "zero" not in given else base
        self.time_model = StepTimeModel(workload, cluster)

    # The choices

    def varied(self, layout: Layout, **choices: Sequence[Any]) -> Iterator[Layout]:
        """Every combination of these choices, apart from those that the user has fixed."""
        free = {name: values for name, values in choices.items() if name not in self.given}
        for values in itertools.product(*free.values()):
            yield replace(layout, **dict(zip(free, values, strict=True)))

    def works(self, layout: Layout) -> bool:
        if uncovered(self.workload.train, layout, self.workload.kernels):
            return False
        return self.workload.obstacle(layout) is None

    def meshes(self) -> Iterator[Layout]:
        ranks, longest = self.cluster.ranks, max(self.workload.lengths)
        tensor_sizes = [size for size in divisors(ranks) if self.workload.config.key_heads % size == 0]
        context_sizes = [size for size in divisors(ranks) if size == 1 or 2 * size <= longest]
        for layout in self.varied(self.base, tp=tensor_sizes, cp=context_sizes):
            for staged in self.varied(layout, pp=divisors(ranks // (layout.tp * layout.cp))):
                for mesh in self.varied(staged, ep=self.expert_sizes(staged)):
                    if any(self.schedules(mesh)):
                        yield mesh

    def expert_sizes(self, layout: Layout) -> list[int]:
        """None, a node's ranks, and the most that can share out the experts."""
        sizes = [size for size in divisors(self.workload.data_ranks(layout)) if size <= self.workload.config.experts]
        in_a_node = [size for size in sizes if size * layout.tp <= self.cluster.ranks_per_node]
        return sorted({1, *in_a_node[-1:], *sizes[-1:]})

    def schedules(self, mesh: Layout) -> Iterator[Layout]:
        """GPipe is never faster than 1F1B and needs more memory, so it is timed only when it is asked for."""
        for layout in self.varied(mesh, schedule=["1f1b", "zero-bubble", "interleaved"] if mesh.pp > 1 else ["1f1b"]):
            interleaves = [2, 3, 4] if layout.chunks > layout.pp else [layout.interleave]
            yield from filter(self.works, self.varied(layout, interleave=interleaves))

    def micro_batch_counts(self, mesh: Layout) -> list[int]:
        """About two for each doubling."""
        if self.workload.pieces:
            return [self.workload.replica_pieces(mesh)]
        examples, length = self.workload.replica_examples(mesh), self.workload.lengths.target
        steps = {factor << power for factor in (1, 3) for power in range(examples.bit_length())}
        if length >= FEWEST_TOKENS:  # With few examples in each, what counts is that they divide evenly.
            counts = {-(-examples // size) for size in steps}
        else:
            counts = {count for count in steps if count <= examples}
        counts |= {1, efficient_micro_batches(self.workload, mesh)}
        fewest = min(FEWEST_TOKENS, examples * length / (4 * mesh.pp))
        return sorted({examples} | {count for count in counts if fewest <= examples / count * length <= MOST_TOKENS})

    def outlines(self, mesh: Layout) -> Iterator[Layout]:
        """All choices but the cuts, the sharding, and those that only save memory."""
        counts = self.micro_batch_counts(mesh)
        sequence_parallel = [False, True] if mesh.tp > 1 else [False]
        for layout in self.schedules(mesh):
            yield from self.varied(layout, sequence_parallel=sequence_parallel, micro_batches=counts)

    def shardings(self, layout: Layout) -> list[Layout]:
        """Each ZeRO stage, over groups of whole nodes and over all ranks. The last needs least memory."""
        data_ranks = self.workload.data_ranks(layout)
        on_node = max(self.cluster.ranks_per_node // layout.tp, 1)
        groups = [size for nodes in GROUP_NODES if 1 < (size := nodes * on_node) < data_ranks]
        stages = range(4) if data_ranks > 1 else [layout.zero]
        return list(filter(self.works, self.varied(layout, zero=stages, zero_group=[*groups, 0])))

    def cuttings(self, layout: Layout) -> Iterator[Layout]:
        """Chunks of equal time; then, for when memory is short, of equal weights."""
        if layout.chunks == 1 or "cuts" in self.given:
            yield layout
            return

        def by_time() -> tuple[int, ...]:
            seconds = self.time_model.unit_seconds(layout, self.workload.largest_micro_batch(layout))
            return balanced_cuts(seconds.sum(axis=(1, 2)).tolist(), layout.chunks)

        def by_weights() -> tuple[int, ...]:
            units = self.workload.model(layout).units
            return balanced_cuts([sum(bucket.size for bucket in unit.buckets) for unit in units], layout.chunks)

        for balance in (by_time, by_weights):  # The other choices hardly move them, and `polished` follows.
            key = balance.__name__, layout.tp, layout.cp > 1, layout.ep, layout.chunks, layout.recompute
            yield replace(layout, cuts=self.workload.cached(key, balance))

    def savings(self, layout: Layout) -> list[Layout]:
        """Offloading and tiles only cost time, so they come in the order in which they are worth trying."""
        places = ["none"]
        if self.workload.kernels.on_device and self.cluster.offload.host_gb_per_s:
            places.append("host")
        if self.cluster.offload.disk_gb_per_s:
            places.append("disk")
        tiles_help = layout.zero >= 2 and self.works(replace(layout, tiles=TILES))
        return list(self.varied(layout, offload=places, tiles=[1, TILES] if tiles_help else [1]))

    # Memory

    def memory(self, layout: Layout) -> Memory:
        return memory_of(self.workload, layout)

    def can_offload(self, layout: Layout, memory: Memory) -> bool:
        space = self.cluster.offload.host_memory if layout.offload == "host" else self.cluster.offload.disk_space
        return "offload" in self.given or memory.offloaded * self.cluster.ranks_per_node <= parse_size(space)

    def fits(self, layout: Layout) -> bool:
        memory = self.memory(layout)
        return memory.resident <= self.limit and self.can_offload(layout, memory)

    def lean_layouts(self, mesh: Layout) -> Iterator[tuple[int, Layout]]:
        """Those that may need the least memory on a mesh, the likeliest first, each with its bytes."""
        (lean,) = self.varied(
            next(self.schedules(mesh)),
            recompute=[True],
            sequence_parallel=[mesh.tp > 1],
            micro_batches=self.micro_batch_counts(mesh)[-1:],
        )
        for cut in self.cuttings(lean):
            for sharded in reversed([each for each in self.shardings(cut) if each.zero_group == cut.zero_group]):
                for layout in reversed(self.savings(sharded)):
                    memory = self.memory(layout)
                    if self.can_offload(layout, memory):
                        yield memory.resident, layout

    def can_fit(self, mesh: Layout) -> bool:
        return any(size <= self.limit for size, _ in self.lean_layouts(mesh))

    def may_fit(self, layout: Layout) -> bool:
        """Judged by the parts that neither offloading nor tiles touch."""
        if least_bytes(self.workload, layout) > self.limit:
            return False
        memory = self.memory(layout)
        return memory.weights + memory.gradients + memory.activations <= self.limit

    def fitted(self, layout: Layout) -> Layout | None:
        """With the first cuts and savings under which it fits."""
        for cut in filter(self.may_fit, self.cuttings(layout)):
            if fitting := next(filter(self.fits, self.savings(cut)), None):
                return fitting
        return None

    # Time

    def candidate(self, layout: Layout) -> Candidate:
        return Candidate(layout, self.time_model.step_time(layout), self.memory(layout))

    def polished(self, best: Candidate) -> Candidate:
        """Moves one cut by one unit for as long as that helps."""
        if "cuts" in self.given:
            return best
        tries = POLISH_ACTIONS // (best.layout.chunks * max(best.layout.micro_batches, 100))
        moves = list(itertools.product(range(len(best.layout.cuts)), (-1, 1)))
        failures = 0
        for index, shift in itertools.islice(itertools.cycle(moves), tries):
            cuts = list(best.layout.cuts)
            cuts[index] += shift
            moved = replace(best.layout, cuts=tuple(cuts))
            hopeful = self.works(moved) and self.time_model.at_least(moved) < best.time.seconds and self.fits(moved)
            if hopeful and (other := self.candidate(moved)).time.seconds < best.time.seconds:
                best = other
                failures = 0
            elif (failures := failures + 1) == len(moves):
                break
        by_default = replace(best.layout, cuts=())
        return best._replace(layout=by_default) if best.layout.cuts == self.workload.cuts(by_default) else best

    def best(self, count: int) -> list[Candidate]:
        """Fastest first; empty if nothing fits. A mesh opens into outlines, and those into whole layouts."""
        board, order, model = Leaderboard(count), itertools.count(), self.time_model
        queue: list[tuple[float, int, Callable[[Layout, float], None], Layout]] = []

        def later(step: Callable[[Layout, float], None], layout: Layout, seconds: float) -> None:
            heapq.heappush(queue, (seconds, next(order), step, layout))

        def hopeful(layout: Layout, seconds: float) -> list[Layout]:
            """Its shardings whose families could still use a time of `seconds`."""
            if not is_data_parallel(layout) and not board.may_admit(layout, seconds):
                return []  # They are all of one family.
            return [each for each in self.shardings(layout) if board.may_admit(each, seconds)]

        def open_mesh(mesh: Layout, seconds: float) -> None:
            if hopeful(next(self.schedules(mesh)), seconds) and self.can_fit(mesh):
                for outline in self.outlines(mesh):
                    later(open_outline, outline, model.at_best(outline))

        def open_outline(outline: Layout, seconds: float) -> None:
            is_cramped = False
            for sharded in hopeful(outline, seconds):
                if board.may_admit(sharded, model.at_best(sharded)):
                    layout = self.fitted(sharded)
                    is_cramped |= layout is None or layout.offload != outline.offload
                    if layout:
                        later(simulate, layout, model.at_least(layout))
            if is_cramped and not outline.recompute and "recompute" not in self.given:
                recomputed = replace(outline, recompute=True)
                later(open_outline, recomputed, model.at_best(recomputed))

        def simulate(layout: Layout, seconds: float) -> None:
            if board.may_admit(layout, seconds) and board.may_win_family(layout, seconds, self.memory(layout)):
                board.add(self.candidate(layout))

        for mesh in self.meshes():
            (coarsest,) = self.varied(mesh, micro_batches=self.micro_batch_counts(mesh)[:1])
            later(open_mesh, mesh, model.floor(coarsest))
        while queue:
            seconds, _, step, layout = heapq.heappop(queue)
            step(layout, seconds)
        return sorted(map(self.polished, board.leaders), key=lambda candidate: candidate.time.seconds)
