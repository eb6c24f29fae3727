"""The time of a step: prices the traced passes, and runs the trainer's own schedule through the simulator."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np

from mpitrain.batch import Lengths
from mpitrain.config import Layout
from mpitrain.cost import muon
from mpitrain.cost.cluster import Cluster
from mpitrain.cost.network import CommTime, Network, Topology
from mpitrain.cost.peak_memory import optimizer_bytes
from mpitrain.cost.sampling import SECONDS_A_LOGIT, sampling_of
from mpitrain.cost.traffic import after_the_passes, gradient_sync
from mpitrain.cost.workload import Stage, Workload, elements, seen_by_units
from mpitrain.kernels.work import KernelCall
from mpitrain.model import Bucket
from mpitrain.parallel.dry_run import PASSES, UnitTrace
from mpitrain.parallel.flat_buffers import FlatBuffer
from mpitrain.parallel.loading import PIECE
from mpitrain.parallel.mesh import layout_beside
from mpitrain.parallel.schedules import Action, actions_of, last_kind
from mpitrain.parallel.simulator import simulate
from mpitrain.parallel.tracing import Collective, Part, PassTrace

FORWARD, BACKWARD = PASSES.index("forward"), PASSES.index("backward")


class StepTime(NamedTuple):
    """Seconds, on the stage with most to do."""

    compute: float
    communication: float
    """What computing does not hide."""
    bubble: float
    """Waiting for other stages, and for their activations to arrive."""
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
    unit_ends: dict[int, float]
    """When each of its units, by index, has added the last to its gradients."""


class StepTimeModel:
    """Times the layouts of one workload on one cluster. `floor`, `at_best` and `at_least` are ever closer bounds."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self.workload = workload
        self.cluster = cluster

    def network(self, layout: Layout) -> Network:
        key = self, "network", layout.tp, layout.cp, layout.ep, layout.pp, self.workload.shards(layout)
        return self.workload.cached(key, lambda: Network(self.cluster, Topology(self.workload, layout)))

    def _kernel_seconds(self, name: str, nbytes: float, calls: int = 1) -> float:
        return calls * self.cluster.seconds(KernelCall(name, 0, nbytes / calls)) if calls else 0.0

    def _comm_time(self, layout: Layout, collectives: Iterable[Collective]) -> CommTime:
        network, total = self.network(layout), CommTime()
        for collective, count in Counter(collectives).items():
            total = total.plus(network.time(collective), count)
        return total

    def _sharding(self, layout: Layout) -> object:
        """All of ZeRO that shows in the passes."""
        zero = self.workload.zero(layout)
        return zero >= 2 and (zero, self.workload.shards(layout))

    # One micro-batch

    def _whole_model(self, layout: Layout) -> Stage:
        """As one stage, with this layout's shards. Cuts hardly change how buckets are fused."""
        uncut = dataclasses.replace(layout, pp=1, cuts=(), zero_group=self.workload.shards(layout))
        return self.workload.stages(uncut)[0]

    def _unshard_time(self, layout: Layout, bucket: Bucket, part: Part) -> tuple[CommTime, float]:
        """A bucket's part in the all-gather or reduce-scatter of its buffer; and the seconds of copying for that."""
        workload, stage = self.workload, self._whole_model(layout)
        flat_of = workload.cached((stage, "flats"), lambda: {b: flat for flat in stage.flats for b in flat.offsets})
        if (flat := flat_of[bucket]).shards == 1:
            return CommTime(), 0.0
        name, size = (
            ("all_gather", workload.weight_size)
            if part == "weights"
            else ("reduce_scatter", workload.accumulator.itemsize)
        )
        nbytes = flat.size * size
        copying = self._kernel_seconds("copy", 2 * nbytes / flat.shards)
        if part == "gradients":
            copying += self._kernel_seconds("copy", nbytes)
        share = bucket.size / flat.filled
        travelling = self.network(layout).time(Collective("shard", name, nbytes, False, flat.is_spread))
        return CommTime().plus(travelling, share), share * copying

    def _pass_seconds(self, layout: Layout, unit_trace: UnitTrace, name: str) -> tuple[float, float]:
        """The time of computing, and that of the communication which it does not hide."""
        trace: PassTrace = getattr(unit_trace, name)
        compute = self.workload.cached((self, trace), lambda: sum(map(self.cluster.seconds, trace.calls)))
        waited = self._comm_time(layout, trace.collectives).seconds
        zero, unit = self.workload.zero(layout), unit_trace.unit
        if zero < 2 or (name == "weights" and last_kind(layout) != "weights"):
            return compute, waited
        # A unit's own buffers travel while a neighbour computes, which takes about as long as it does itself.
        hidden = CommTime()
        for bucket in unit.own_buckets:
            parts: list[Part] = ["weights"] if zero == 3 and name != "weights" else []
            parts += ["gradients"] if name != "forward" and not bucket.frozen else []
            for part in parts:
                travelling, copying = self._unshard_time(layout, bucket, part)
                hidden = hidden.plus(travelling)
                waited += copying
        for part, bucket, enters in trace.uses:
            if enters and bucket in unit.shared and (part == "gradients" or zero == 3):
                travelling, copying = self._unshard_time(layout, bucket, part)
                waited += travelling.seconds + copying
        return compute, waited + hidden.exposed(compute)

    def unit_seconds(self, layout: Layout, examples: int) -> Annotated[np.ndarray, "units passes 2"]:
        """The time of computing and that of communication, for a micro-batch of this many examples."""

        def price() -> np.ndarray:
            traces = self.workload.kind_traces(layout, examples)
            of_kinds = np.array([[self._pass_seconds(layout, trace, name) for name in PASSES] for trace in traces])
            return of_kinds[self.workload.model(layout).kinds[1]]

        return self.workload.cached((self, seen_by_units(layout), self._sharding(layout), examples), price)

    def _chunk_seconds(
        self, layout: Layout, sizes: Iterable[int]
    ) -> dict[int, Annotated[np.ndarray, "chunks passes 2"]]:
        """For each size of micro-batch."""
        starts = [0, *self.workload.cuts(layout)]
        return {size: np.add.reduceat(self.unit_seconds(layout, size), starts) for size in set(sizes)}

    # The schedule

    def _stage_times(self, layout: Layout) -> list[StageTime]:
        workload, network = self.workload, self.network(layout)
        chunks, sizes = workload.chunks(layout), workload.micro_batch_sizes(layout)
        chunk_seconds = self._chunk_seconds(layout, sizes)
        totals = {size: table.sum(axis=2).tolist() for size, table in chunk_seconds.items()}

        def action_seconds(action: Action) -> float:
            return totals[sizes[action.micro]][action.chunk][PASSES.index(action.kind)]

        traces = workload.traces(layout, max(sizes))
        fullness = sum(sizes) / len(sizes) / max(sizes)
        transfers = [0.0]
        for number, chunk in enumerate(chunks[1:], 1):
            nbytes = fullness * traces[chunk.start].input_bytes
            transfers.append(network.transfer_seconds((number - 1) % layout.pp, number % layout.pp, nbytes))
        schedule = [actions_of(stage, layout, len(sizes)) for stage in range(layout.pp)]
        spans, ends = simulate(schedule, action_seconds, transfers.__getitem__)

        busy = np.sum([count * chunk_seconds[size].sum(axis=1) for size, count in Counter(sizes).items()], axis=0)
        last_pass = self.unit_seconds(layout, sizes[-1])[:, PASSES.index(last_kind(layout))].sum(axis=1).tolist()
        times = []
        for stage in range(layout.pp):
            unit_ends = {}
            for number in range(stage, layout.chunks, layout.pp):
                moment, _ = spans[schedule[stage][-1]._replace(chunk=number)]
                for at in reversed(chunks[number]):
                    moment += last_pass[at]
                    unit_ends[at] = moment
            compute, communication = busy[stage :: layout.pp].sum(axis=0).tolist()
            times.append(StageTime(compute, communication, ends[stage], unit_ends))
        return times

    def _sync_queue(self, layout: Layout, stage: Stage) -> list[tuple[int, CommTime]]:
        """For each trained buffer, the unit that completes its gradient, and the time of its sync."""

        def price() -> list[tuple[int, CommTime]]:
            units = self.workload.model(layout).units
            first_user = {
                b: at for chunk in reversed(stage.chunks) for at in reversed(chunk) for b in units[at].buckets
            }

            def entry(flat: FlatBuffer) -> tuple[int, CommTime]:
                time = self._comm_time(layout, gradient_sync(self.workload, layout, flat))
                return min(first_user[bucket] for bucket in flat.offsets), time

            return sorted(map(entry, stage.trained), reverse=True)

        return self.workload.cached((self, "sync", stage, layout.cp, layout.zero), price)

    def _sync_seconds(self, layout: Layout, stage: Stage, time: StageTime) -> float:
        """What the gradient sync adds to a stage: buffers queue for the link, each as soon as it is complete."""
        link_free, total = 0.0, CommTime()
        for unit, sync in self._sync_queue(layout, stage):
            link_free = max(link_free, time.unit_ends[unit]) + sync.seconds
            total = total.plus(sync)
        return total.exposed(total.seconds - max(link_free - time.end, 0))

    # Around the schedule

    def _update_seconds(self, layout: Layout, stage: Stage) -> float:
        """Clearing the gradients, their norm, and the optimizer's step with its offloading."""
        workload, offload = self.workload, self.cluster.offload
        whole = sum(flat.size for flat in stage.trained)
        owned = elements(stage.trained, sharded=True)
        buckets = sum(len(flat.offsets) for flat in stage.trained)
        calls = max(buckets // workload.shards(layout), len(stage.trained))
        is_mixed = workload.weight_size != workload.sum_size
        touched = 4 * workload.sum_size + (workload.weight_size if is_mixed else 0)
        seconds = self._kernel_seconds("adamw", owned * touched, max(calls, owned // PIECE))
        summed = workload.accumulator.itemsize
        if workload.pieces:
            seconds += self._kernel_seconds(
                "from_fixed_point", owned * (summed + workload.sum_size), len(stage.trained)
            )
        else:
            counted = sum(flat.size / workload.copies(layout, flat) for flat in stage.trained)
            seconds += self._kernel_seconds("sum_squares", counted * summed, calls)
        seconds += self._kernel_seconds("copy", (owned if workload.zero(layout) >= 2 else whole) * summed)
        seconds += sum(map(self.cluster.seconds, muon.kernel_calls(workload, layout, stage)))
        moved_gb = 2 * optimizer_bytes(workload, layout, stage) * self.cluster.ranks_per_node / 1e9
        if layout.offload != "none" and workload.kernels.on_device and offload.host_gb_per_s:
            seconds += moved_gb / offload.host_gb_per_s
        if layout.offload == "disk" and offload.disk_gb_per_s:
            seconds += moved_gb / offload.disk_gb_per_s
        return seconds

    def _forward_seconds(self, layout: Layout, lengths: Lengths, examples: int, with_head: bool) -> float:
        """One pass of decoding, in which the stages take turns and context ranks are replicas."""
        workload = self.workload

        def model() -> StepTimeModel:
            return StepTimeModel(dataclasses.replace(workload, lengths=lengths), self.cluster)

        plain = dataclasses.replace(layout, cp=1, sequence_parallel=False, recompute=False, schedule="1f1b", cuts=())
        seconds = workload.cached((self, "decoding", lengths), model).unit_seconds(plain, examples).sum(axis=2)
        # The head makes its logits in the backward pass, as one of its two or three matmuls.
        matmuls = 2 if all(bucket.frozen for bucket in workload.model(layout).head.buckets) else 3
        return seconds[:, FORWARD].sum() + (seconds[-1, BACKWARD] / matmuls if with_head else 0)

    def _sampling_seconds(self, layout: Layout) -> float:
        workload, lengths = self.workload, self.workload.lengths
        if not (sampling := sampling_of(workload, layout)):
            return 0.0
        prompts = Lengths(lengths.source, max(lengths.target - sampling.tokens + 1, 1))
        reading = self._forward_seconds(layout, prompts, sampling.prompts, with_head=False)
        step = self._forward_seconds(layout, Lengths(0, 1), sampling.at_once, with_head=True)
        message = sampling.at_once * workload.config.width * workload.weight_size
        step += sum(self.network(layout).transfer_seconds(stage - 1, stage, message) for stage in range(1, layout.pp))
        tokens = sampling.samples * sampling.tokens
        # The mean token reads a state that is halfway between the prompt's and the last token's.
        values = sampling.values - workload.model(layout).decode_size.per_token * sampling.tokens / 2
        attending = self._kernel_seconds("copy", tokens * values * workload.weight_size / layout.tp)
        return reading + sampling.steps * step + attending + tokens * sampling.host_logits * SECONDS_A_LOGIT

    def _outside_the_schedule(self, layout: Layout) -> StepTime:
        workload, stages = self.workload, self.workload.stages(layout)

        def of_stage(stage: Stage) -> tuple[float, float]:
            communication = self._comm_time(layout, after_the_passes(workload, layout, stage)).seconds
            return communication, self._update_seconds(layout, stage)

        key = self, "outside", stages[0], layout.cp, layout.zero, layout.offload
        communication, update = workload.cached(key, lambda: max(map(of_stage, stages), key=sum))
        rows = workload.replica_examples(layout) * (workload.lengths.source + workload.lengths.target)
        data = self._kernel_seconds("take", rows) + self._kernel_seconds("pack", rows, layout.micro_batches)
        data += self._sampling_seconds(layout)
        compute, waited, bubble = self._companion_seconds(layout)
        return StepTime(compute, communication + waited, bubble, update, data)

    def _companion_seconds(self, layout: Layout) -> tuple[float, float, float]:
        """A teacher's or a reference's forward pass: computing, communication, and filling the pipeline."""
        if not (companion := self.workload.companion):
            return 0.0, 0.0, 0.0
        model = self.workload.cached((self, "companion"), lambda: StepTimeModel(companion, self.cluster))
        sizes = self.workload.micro_batch_sizes(layout)
        chunk_seconds = model._chunk_seconds(layout_beside(layout, companion.config), sizes)
        of_chunks = np.sum([count * chunk_seconds[size][:, FORWARD] for size, count in Counter(sizes).items()], axis=0)
        compute, communication = max(of_chunks.reshape(-1, layout.pp, 2).sum(axis=0).tolist(), key=sum)
        return compute, communication, chunk_seconds[sizes[0]][: layout.pp - 1, FORWARD].sum()

    def step_time(self, layout: Layout) -> StepTime:
        """The layout must name its micro-batches."""
        workload = self.workload
        pipeline = layout.pp, layout.chunks, layout.cuts, layout.schedule, layout.micro_batches
        key = self, "stage times", seen_by_units(layout), self._sharding(layout), pipeline
        times = workload.cached(key, lambda: self._stage_times(layout))
        stages = workload.stages(layout)
        end = max(time.end for time in times)
        synced = max(
            time.end + self._sync_seconds(layout, stage, time) for stage, time in zip(stages, times, strict=True)
        )
        busiest = max(times, key=lambda time: time.compute + time.communication)
        outside = self._outside_the_schedule(layout)
        return outside._replace(
            compute=busiest.compute + outside.compute,
            communication=busiest.communication + synced - end + outside.communication,
            bubble=outside.bubble + max(end - busiest.compute - busiest.communication, 0.0) if layout.pp > 1 else 0.0,
        )

    # Bounds, by which a search prunes

    def _with_least_traffic(self, layout: Layout, passes: float) -> float:
        """Adds to these seconds of passes the least that weights and gradients need, under any ZeRO stage."""
        workload = self.workload
        if workload.zero(layout) >= 2 or layout.ep > 1:  # The passes hold it, or the most of it.
            return passes

        def least() -> CommTime:
            sharded = dataclasses.replace(layout, zero=1, zero_group=0)
            elements = workload.model(layout).trained_parameter_count / (layout.tp * layout.pp)
            nbytes = int(elements * (workload.sum_size + workload.weight_size))
            return self.network(sharded).time(Collective("shard", "all_gather", nbytes, blocking=False))

        return passes + workload.cached((self, "least traffic", layout.tp, layout.pp), least).exposed(passes)

    def floor(self, layout: Layout) -> float:
        """No smaller micro-batches on this mesh are faster than these would be, if they filled every stage."""
        examples = self.workload.largest_micro_batch(layout)
        of_an_example = self.unit_seconds(layout, examples).sum(axis=2) / examples
        of_units = of_an_example.sum(axis=1) * self.workload.replica_examples(layout)
        filling = of_an_example[:, FORWARD].sum() * (layout.pp - 1)
        passes = max((of_units.sum() + filling) / layout.pp, of_units.max())
        return self._with_least_traffic(layout, passes) + self._sampling_seconds(layout)

    def at_best(self, layout: Layout) -> float:
        """Errs low: even stages, free transfers and no update."""
        smaller, larger_count = divmod(self.workload.replica_examples(layout), layout.micro_batches)
        counts = {smaller: layout.micro_batches - larger_count, smaller + 1: larger_count}
        totals = {size: self.unit_seconds(layout, size).sum(axis=(0, 2)) for size, count in counts.items() if count}
        work = sum(counts[size] * seconds.sum() for size, seconds in totals.items())
        forward, backward, weights = totals[smaller]
        filling = max(forward, forward + backward - weights) * (layout.pp - 1) / layout.chunks
        passes = max(work / layout.pp + filling, forward + backward)
        return self._with_least_traffic(layout, passes) + self._sampling_seconds(layout)

    def at_least(self, layout: Layout) -> float:
        """Close, without a simulation: a stage waits for its first activations, and then never again."""
        sizes = self.workload.micro_batch_sizes(layout)
        chunk_seconds = self._chunk_seconds(layout, sizes)
        of_chunks = sum(count * chunk_seconds[size].sum(axis=(1, 2)) for size, count in Counter(sizes).items())
        busy = np.reshape(of_chunks, (-1, layout.pp)).sum(axis=0)
        delay = chunk_seconds[sizes[0]][: layout.pp, FORWARD].sum(axis=1)
        if last_kind(layout) == "backward":  # Its last gradient has yet to pass the stages before it.
            delay = delay + chunk_seconds[sizes[-1]][: layout.pp, BACKWARD].sum(axis=1)
        passes = float((delay.cumsum() - delay + busy).max())
        return max(passes + self._outside_the_schedule(layout).seconds, self.at_best(layout))
