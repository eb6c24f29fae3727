"""The time of a step: prices the rehearsed passes, and runs the trainer's schedule through the simulator."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from mpitrain.config import Layout
from mpitrain.cost.cluster import Cluster
from mpitrain.cost.dry_run import KernelCall, PassTrace, UnitTrace, kind_of
from mpitrain.cost.network import Cost, Network
from mpitrain.cost.simulator import simulate
from mpitrain.cost.workload import Stage, Workload, shape_of
from mpitrain.model import Bucket
from mpitrain.parallel.data_parallel import padded_size
from mpitrain.parallel.engine import PIECE
from mpitrain.parallel.schedules import actions_of, last_kind

PASSES = {"forward": 0, "backward": 1, "weights": 2}


class StepTime(NamedTuple):
    """Seconds of a step, on the stage with most to do."""

    compute: float
    communication: float
    """What computing does not hide."""
    bubble: float
    """Waiting for other stages, and for their carries to arrive."""
    update: float
    data: float

    @property
    def seconds(self) -> float:
        return sum(self)


class StageTime(NamedTuple):
    """One stage's way through the schedule."""

    compute: float
    communication: float
    end: float
    finished: dict[Bucket, float]
    """When each gradient is complete."""


class StepTimeModel:
    """Times the layouts of one workload on one cluster."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self.workload, self.cluster = workload, cluster
        self.weight_size, self.sum_size = workload.kernels.dtype.itemsize, workload.kernels.sum_dtype.itemsize

    def network(self, layout: Layout) -> Network:
        return self.workload.once((self, layout.tp, layout.cp, layout.pp), lambda: Network(self.cluster, layout))

    def kernel(self, name: str, size: float, calls: int = 1) -> float:
        return calls * self.cluster.seconds(KernelCall(name, 0, size / calls))

    def _pass_seconds(self, layout: Layout, turn: UnitTrace, one: PassTrace) -> tuple[float, float]:
        """Computing, and communication that it does not hide."""
        network, zero, shards = self.network(layout), self.workload.zero(layout), self.workload.shards(layout)
        compute = self.workload.once((self, id(one)), lambda: sum(map(self.cluster.seconds, one.calls)))
        waited = sum(network.collective(*exchange).seconds for exchange in one.exchanges)
        beside = [Cost()]
        for of, bucket, begins in one.uses if zero >= 2 else ():
            if not begins or (of == "weights" and zero < 3):
                continue
            size = padded_size(bucket, shards) * (self.weight_size if of == "weights" else self.sum_size)
            cost = network.collective("data", "all_gather" if of == "weights" else "reduce_scatter", size)
            waited += self.kernel("copy", 2 * size / shards) + self.kernel("copy", size) * (of == "gradients")
            if bucket == turn.unit.bucket:  # it travels while a neighbour computes, which takes about as long
                beside.append(cost)
            else:
                waited += cost.seconds
        return compute, waited + Cost(*map(sum, zip(*beside, strict=True))).beside(compute)

    def unit_seconds(self, layout: Layout, examples: int) -> np.ndarray:
        """[units, passes, computing and communication] for a micro-batch of this many examples."""

        def price() -> np.ndarray:
            rehearsed = self.workload.traces(layout, examples)
            kinds = list(rehearsed)
            index = self.workload.once("kind index", lambda: [kinds.index(kind_of(unit)) for unit in units])
            table = [
                [self._pass_seconds(layout, turn, getattr(turn, name)) for name in PASSES]
                for turn in rehearsed.values()
            ]
            return np.array(table)[index]

        units, zero = self.workload.model(layout).units, max(self.workload.zero(layout), 1)
        return self.workload.once((self, shape_of(layout), zero > 1 and (zero, layout.pp), examples), price)

    def micro_batches(self, layout: Layout) -> list[int]:
        """The examples in each."""
        share, micros = self.workload.share(layout), layout.micro_batches
        return np.diff(np.rint(np.arange(micros + 1) * share / micros)).astype(int).tolist()

    def with_state(self, layout: Layout, passes: float) -> float:
        """Adds to these seconds of passes the least that a step needs besides, under any ZeRO stage."""

        def traffic() -> Cost:
            buckets = {bucket for unit in self.workload.model(layout).units for bucket in unit.buckets}
            mean, network = sum(bucket.size for bucket in buckets) / len(buckets), self.network(layout)
            both = [network.collective("data", "all_gather", mean * size) for size in (self.sum_size, self.weight_size)]
            return Cost(*(sum(parts) * len(buckets) / layout.pp for parts in zip(*both, strict=True)))

        if self.workload.zero(layout) < 2:  # from there on, the passes hold it
            passes += self.workload.once((self, "traffic", layout.tp, layout.pp), traffic).beside(passes)
        return passes + self.kernel("take", self.workload.examples * sum(self.workload.lengths))

    def at_best(self, layout: Layout) -> float:
        """A quick estimate that errs low: even stages, free transfers and no update."""
        share = self.workload.share(layout)
        fewer, larger = divmod(share, layout.micro_batches)
        counts = {fewer: layout.micro_batches - larger, fewer + 1: larger}
        totals = {size: self.unit_seconds(layout, size).sum((0, 2)) for size, count in counts.items() if count}
        work = sum(counts[size] * seconds.sum() for size, seconds in totals.items())
        forward, backward, weights = totals[fewer]
        filling = max(forward, forward + backward - weights) * (layout.pp - 1) / layout.chunks
        return self.with_state(layout, max(work / layout.pp + filling, forward + backward))

    def _chunk_seconds(self, layout: Layout) -> dict[int, np.ndarray]:
        """`unit_seconds` summed over each chunk, for each size of micro-batch."""
        starts, sizes = [0, *self.workload.cuts(layout)], set(self.micro_batches(layout))
        return {size: np.add.reduceat(self.unit_seconds(layout, size), starts) for size in sizes}

    def _passages(self, layout: Layout) -> list[StageTime]:
        workload, network, sizes = self.workload, self.network(layout), self.micro_batches(layout)
        units, starts = workload.model(layout).units, [0, *workload.cuts(layout)]
        chunks = self._chunk_seconds(layout)
        seconds = {size: table.sum(2).tolist() for size, table in chunks.items()}
        carries = workload.traces(layout, max(sizes))
        fullness = sum(sizes) / len(sizes) / max(sizes)
        transfers = [0.0] + [
            network.transfer(
                chunk % layout.pp, (chunk + 1) % layout.pp, fullness * carries[kind_of(units[at])].entering
            )
            for chunk, at in enumerate(starts[1:])
        ]
        schedule = [actions_of(stage, layout, len(sizes)) for stage in range(layout.pp)]
        spans, ends = simulate(
            schedule, lambda a: seconds[sizes[a.micro]][a.chunk][PASSES[a.kind]], transfers.__getitem__
        )
        busy = np.sum([count * chunks[size].sum(1) for size, count in Counter(sizes).items()], axis=0)
        last = self.unit_seconds(layout, sizes[-1])[:, PASSES[last_kind(layout)]].sum(1).tolist()
        edges, passages = list(itertools.pairwise([*starts, len(units)])), []
        for stage in range(layout.pp):
            finished: dict[Bucket, float] = {}
            for chunk in reversed(range(stage, layout.chunks, layout.pp)):
                moment = spans[schedule[stage][-1]._replace(chunk=chunk)][0]
                for index in reversed(range(*edges[chunk])):
                    moment += last[index]
                    finished |= dict.fromkeys(units[index].buckets, moment)
            compute, communication = busy[stage :: layout.pp].sum(0).tolist()
            passages.append(StageTime(compute, communication, ends[stage], finished))
        return passages

    def _reduction(self, layout: Layout, passage: StageTime) -> float:
        """What summing whole gradients adds to a stage: they queue for the link, each as soon as it is complete."""
        zero, shards, network = self.workload.zero(layout), self.workload.shards(layout), self.network(layout)
        if zero >= 2 or shards == 1:
            return 0.0
        free = seconds = hideable = 0.0
        for bucket, moment in sorted(passage.finished.items(), key=lambda item: item[1]):
            size = padded_size(bucket, shards) * self.sum_size
            cost = network.collective("data", "reduce_scatter" if zero else "all_reduce", size)
            free, seconds, hideable = max(free, moment) + cost.seconds, seconds + cost.seconds, hideable + cost.hideable
        return Cost(seconds, hideable).beside(seconds - max(free - passage.end, 0))

    def _settling(self, layout: Layout, stage: Stage) -> tuple[float, float]:
        """From summed gradients to new weights: seconds of communication, and of the update."""
        zero, shards, network = self.workload.zero(layout), self.workload.shards(layout), self.network(layout)
        talk, pieces, whole = network.agreement(), 0, 0
        for bucket, holders in stage.buckets.items():
            size = padded_size(bucket, shards)
            owned = size // (shards if zero else 1)
            whole, pieces = whole + size, pieces + -(-owned // PIECE)
            if layout.tp > 1:
                talk += network.collective("tensor", "all_reduce", bucket.replicated_until * self.sum_size).seconds
            if len(holders) > 1:
                talk += network.collective("tie", "all_reduce", owned * self.sum_size).seconds
            if zero in (1, 2):
                talk += network.collective("data", "all_gather", size * self.weight_size).seconds
        owned, mixed = whole // (shards if zero else 1), self.weight_size != self.sum_size
        update = self.kernel("adamw", owned * (4 * self.sum_size + mixed * self.weight_size), pieces)
        update += self.kernel("sum_squares", whole / shards * self.sum_size, len(stage.buckets))
        update += self.kernel("copy", whole / (shards if zero >= 2 else 1) * self.sum_size)
        moved = 2 * owned * (2 + mixed) * self.sum_size * self.cluster.ranks_per_node / 1e9
        offload = self.cluster.offload
        if layout.offload != "none" and self.workload.kernels.on_device and offload.host_gb_per_s:
            update += moved / offload.host_gb_per_s
        if layout.offload == "disk" and offload.disk_gb_per_s:
            update += moved / offload.disk_gb_per_s
        return talk, update

    def _around(self, layout: Layout) -> tuple[float, float, float]:
        """The seconds outside the schedule: of communication, the update and the data."""
        workload, stages, rows = self.workload, self.workload.stages(layout), sum(self.workload.lengths)
        key = self, "settling", id(stages), layout.zero, layout.offload
        talk, update = workload.once(key, lambda: max((self._settling(layout, stage) for stage in stages), key=sum))
        packing = self.kernel("pack", workload.share(layout) * rows, layout.micro_batches)
        return talk, update, self.kernel("take", workload.examples * rows) + packing

    def at_least(self, layout: Layout) -> float:
        """A close bound without a simulation: a stage waits for its first carry, and then never again."""
        sizes, chunks = self.micro_batches(layout), self._chunk_seconds(layout)
        busy = sum(count * chunks[size].sum((1, 2)) for size, count in Counter(sizes).items())
        way = chunks[sizes[0]][: layout.pp, PASSES["forward"]].sum(1)
        if last_kind(layout) == "backward":  # and its last gradient has yet to pass the stages before it
            way = way + chunks[sizes[-1]][: layout.pp, PASSES["backward"]].sum(1)
        passes = float((way.cumsum() - way + np.reshape(busy, (-1, layout.pp)).sum(0)).max())
        return max(passes + sum(self._around(layout)), self.at_best(layout))

    def timing(self, layout: Layout) -> StepTime:
        workload, stages = self.workload, self.workload.stages(layout)
        plan = id(stages), layout.schedule, layout.micro_batches, max(workload.zero(layout), 1)
        passages = workload.once((self, "passages", shape_of(layout), plan), lambda: self._passages(layout))
        summed = max(passage.end + self._reduction(layout, passage) for passage in passages)
        busiest = max(passages, key=lambda passage: passage.compute + passage.communication)
        end, (talk, update, data) = max(passage.end for passage in passages), self._around(layout)
        bubble = max(end - busiest.compute - busiest.communication, 0.0) if layout.pp > 1 else 0.0
        return StepTime(busiest.compute, busiest.communication + summed - end + talk, bubble, update, data)
