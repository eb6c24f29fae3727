"""Measures the ranks that are at hand: their kernels, their links and their places to offload to."""

from __future__ import annotations

import contextlib
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mpitrain.batch import Batch
from mpitrain.comm import Communicator, selection
from mpitrain.config import Layout
from mpitrain.cost.cluster import Cluster, KernelRate, Link, Offload, Rank
from mpitrain.cost.collectives import phases
from mpitrain.cost.limits import USABLE, node_bytes, rank_limit
from mpitrain.cost.workload import Workload
from mpitrain.errors import MpitrainError
from mpitrain.kernels import Array, Kernels
from mpitrain.optim.offload import state_arrays
from mpitrain.parallel.loading import PIECE
from mpitrain.parallel.zero import allocate
from mpitrain.plan.kernel_rates import kernel_rates
from mpitrain.training.throughput import matmul_rate

LONG_ENOUGH = 0.08
"""Seconds of a transfer, beyond which a larger one would tell no more."""
SMALLEST, ACTIVATIONS, STATE = 1 << 16, 1 << 20, 1 << 22
"""Elements in the buffers that are timed. A GPU's are 16 times as large."""


def median_seconds(work: Callable[[], object], repeats: int = 3, before: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(repeats + 1):
        before()
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


class LinkProbe:
    """Every rank of `comm` times its own `group` at once, so the groups compete as they will in training."""

    def __init__(self, comm: Communicator, group: Communicator, kernels: Kernels, inside: bool) -> None:
        self.comm, self.group, self.kernels, self.inside = comm, group, kernels, inside
        self.members = comm.all_reduce_object(group.size, max)
        side = 4096 if kernels.on_device else 256
        self.square, self.out = (allocate(None, kernels, side**2, kernels.dtype).reshape(side, side) for _ in range(2))

    def slowest(self, work: Callable[[], object], repeats: int = 3) -> float:
        def finished() -> None:
            work()
            self.kernels.synchronize()

        return self.comm.all_reduce_object(median_seconds(finished, repeats, self.comm.barrier), max)

    def compute(self, matmuls: int) -> None:
        for _ in range(matmuls):
            self.kernels.matmul(self.out, self.square, self.square)

    def rate(self, buffer: Array, latency: float, wait: bool) -> tuple[float, Array, float]:
        """A rank's GB/s, from ever more of the buffer; and the last part, with its seconds."""
        part = buffer[:SMALLEST]

        def exchange() -> None:
            self.group.all_reduce(part, wait=wait).wait()

        while (seconds := self.slowest(exchange)) < LONG_ENOUGH and len(part) < len(buffer):
            part = buffer[: 4 * len(part)]
        sent = selection.least_bytes("all_reduce", part.nbytes, self.members)
        return sent / max(seconds - latency, seconds / 2) / 1e9, part, seconds

    def overlap(self, buffer: Array, seconds: float) -> float:
        matmuls = int(1.5 * seconds / self.slowest(lambda: self.compute(1))) + 1

        def both() -> None:
            pending = self.group.all_reduce(buffer, wait=False)
            self.compute(matmuls)
            pending.wait()

        added = statistics.median(
            self.slowest(both, 1) - self.slowest(lambda: self.compute(matmuls), 1) for _ in range(3)
        )
        return min(max(1 - added / seconds, 0.0), 1.0)

    def link(self, sharers: int) -> Link:
        """As in training, ranks wait for activations, while state travels in the background. The paths differ."""
        kernels, scale = self.kernels, 16 if self.kernels.on_device else 1
        plain = allocate(None, kernels, scale * ACTIVATIONS, kernels.sum_dtype)
        latency = self.slowest(lambda: self.group.all_reduce(plain[:16]), 20)
        rate = self.rate(plain, latency, wait=True)[0]
        state = allocate(self.group, kernels, scale * STATE, kernels.sum_dtype)
        state_rate, part, seconds = self.rate(state, latency, wait=False)
        return Link(
            gb_per_s=rate * sharers,
            microseconds=1e6 * latency / self.hops(plain[:16].nbytes),
            overlap=self.overlap(part, seconds),
            state_gb_per_s=state_rate * sharers,
        )

    def hops(self, nbytes: int) -> int:
        """Counted for a blocking all-reduce, as the time model will count them."""
        parts = phases(
            "all_reduce",
            nbytes,
            nodes=1 if self.inside else self.members,
            ranks_per_node=self.members if self.inside else 1,
            blocking=True,
            path="nccl" if self.kernels.on_device else "host",
        )
        return sum(part.hops for part in parts)


def measured_link(comm: Communicator, kernels: Kernels, inside: bool) -> Link | None:
    """Among the ranks of each node, or among the n-th ranks of all nodes."""
    group = comm.split_by_node() if inside else comm.split(comm.local_rank)
    probe = LinkProbe(comm, group, kernels, inside)
    link = probe.link(1 if inside else min(Counter(comm.hosts).values())) if probe.members > 1 else None
    group.free()
    return link


def offload_rate(kernels: Kernels, layout: Layout) -> float:
    """This rank's GB/s, both ways together; 0 if the place cannot be used."""
    with (
        contextlib.suppress(MpitrainError, OSError),
        contextlib.closing(state_arrays(kernels, layout, 1, PIECE)) as state,
    ):

        def round_trip() -> None:
            with state.open(0, PIECE, True):
                kernels.synchronize()

        return 2 * PIECE * kernels.sum_dtype.itemsize / median_seconds(round_trip) / 1e9
    return 0.0


def measured_offload(comm: Communicator, kernels: Kernels, layout: Layout) -> Offload:
    host = offload_rate(kernels, replace(layout, offload="host")) if kernels.on_device else 0.0
    disk = offload_rate(kernels, replace(layout, offload="disk"))
    space = shutil.disk_usage(layout.offload_folder or tempfile.gettempdir()).free if disk else 0
    return Offload(
        host_memory=f"{comm.all_reduce_object(int(USABLE * node_bytes()), min) >> 20}MiB",
        host_gb_per_s=comm.all_reduce_object(host, min) * comm.ranks_per_node,
        disk_space=f"{comm.all_reduce_object(space, min) >> 20}MiB",
        disk_gb_per_s=comm.all_reduce_object(disk, min) * comm.ranks_per_node,
    )


def calibrate(
    comm: Communicator, workload: Workload, layout: Layout, read_batch: Callable[[], Batch] | None
) -> Cluster:
    """Collective, with the same result on every rank."""
    kernels = workload.kernels
    limit = rank_limit(comm, kernels)
    rates = kernel_rates(comm, workload, limit)
    if read_batch:
        batch = read_batch()
        seconds = comm.all_reduce_object(median_seconds(read_batch), max)
        rates["take"] = KernelRate(call=0.0, flop=0.0, byte=seconds / (len(batch.source) + len(batch.labels)))
    simple = rates["residual"]  # It stands for any kernel that this model does not call.
    # A small model's fit says little about large matmuls, so a CPU is held against the rate that `train` measures.
    peak = 1 / rates["matmul"].flop if kernels.on_device else comm.all_reduce_object(matmul_rate(kernels), min)
    facts: Any = {"device": "cuda" if kernels.on_device else "cpu", "precision": kernels.precision}
    rank = Rank(
        **facts,
        memory=f"{int(limit / USABLE) >> 20}MiB",
        teraflops=1e-12 * peak,
        efficiency=1.0,
        memory_gb_per_s=1e-9 / max(simple.byte, 1e-13),
        call_microseconds=1e6 * simple.call,
    )
    return Cluster(
        name=f"{comm.hosts[0]}{' and others' if comm.node_count > 1 else ''} ({kernels.description})",
        source="measured",
        nodes=comm.node_count,
        ranks_per_node=comm.ranks_per_node,
        rank=rank,
        inside_node=measured_link(comm, kernels, inside=True),
        between_nodes=measured_link(comm, kernels, inside=False),
        offload=measured_offload(comm, kernels, layout),
        kernels=rates,
    )
