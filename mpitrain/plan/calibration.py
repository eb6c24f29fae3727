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

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.config import Layout
from mpitrain.cost.cluster import Cluster, KernelRate, Link, Offload, Rank
from mpitrain.cost.limits import USABLE, node_bytes, rank_limit
from mpitrain.cost.workload import Workload
from mpitrain.errors import MpitrainError
from mpitrain.kernels import Array, Kernels
from mpitrain.optim.offload import state_arrays
from mpitrain.parallel.engine import PIECE
from mpitrain.parallel.zero import allocate
from mpitrain.plan.kernel_rates import kernel_rates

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

    def __init__(self, comm: Communicator, group: Communicator, kernels: Kernels) -> None:
        self.comm, self.group, self.kernels = comm, group, kernels
        self.members = max(comm.gather_objects(group.size))
        side = 4096 if kernels.on_device else 256
        self.square, self.out = (allocate(None, kernels, side**2, kernels.dtype).reshape(side, side) for _ in range(2))

    def slowest(self, work: Callable[[], object], repeats: int = 3) -> float:
        def finished() -> None:
            work()
            self.kernels.synchronize()

        return max(self.comm.gather_objects(median_seconds(finished, repeats, self.comm.barrier)))

    def compute(self, products: int) -> None:
        for _ in range(products):
            self.kernels.matmul(self.out, self.square, self.square)

    def rate(self, buffer: Array, latency: float, wait: bool) -> tuple[float, Array, float]:
        """A rank's GB/s, from ever more of the buffer; and the last part, with its seconds."""
        part = buffer[:SMALLEST]

        def exchange() -> None:
            self.group.all_reduce(part, wait=wait).wait()

        while (seconds := self.slowest(exchange)) < LONG_ENOUGH and len(part) < len(buffer):
            part = buffer[: 4 * len(part)]
        sent = 2 * part.nbytes * (self.members - 1) / self.members
        return sent / max(seconds - latency, seconds / 2) / 1e9, part, seconds

    def overlap(self, buffer: Array, seconds: float) -> float:
        products = int(1.5 * seconds / self.slowest(lambda: self.compute(1))) + 1

        def both() -> None:
            pending = self.group.all_reduce(buffer, wait=False)
            self.compute(products)
            pending.wait()

        added = statistics.median(
            self.slowest(both, 1) - self.slowest(lambda: self.compute(products), 1) for _ in range(3)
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
        hop = latency / 2 / (self.members - 1) * 1e6
        return Link(rate * sharers, hop, self.overlap(part, seconds), state_rate * sharers)


def measured_link(comm: Communicator, kernels: Kernels, inside: bool) -> Link | None:
    """Among the ranks of each node, or among the n-th ranks of all nodes."""
    group = comm.split(comm.hosts[comm.rank] if inside else comm.local_rank)
    probe = LinkProbe(comm, group, kernels)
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


def measured_offload(comm: Communicator, kernels: Kernels, layout: Layout, per_node: int) -> Offload:
    host = offload_rate(kernels, replace(layout, offload="host")) if kernels.on_device else 0.0
    disk = offload_rate(kernels, replace(layout, offload="disk"))
    space = shutil.disk_usage(layout.offload_folder or tempfile.gettempdir()).free if disk else 0
    own = int(USABLE * node_bytes()), host * per_node, space, disk * per_node
    memory, host, space, disk = map(min, zip(*comm.gather_objects(own), strict=True))
    return Offload(f"{memory >> 20}MiB", host, f"{space >> 20}MiB", disk)


def calibrate(comm: Communicator, workload: Workload, layout: Layout, take: Callable[[], object] | None) -> Cluster:
    """Collective, with the same result on every rank. `take` reads one step's batch."""
    kernels, nodes, limit = workload.kernels, Counter(comm.hosts), rank_limit(comm, workload.kernels)
    rates = kernel_rates(comm, workload, limit)
    if take:
        seconds = max(comm.gather_objects(median_seconds(take)))
        rates["take"] = KernelRate(0.0, 0.0, seconds / workload.examples / sum(workload.lengths))
    simple = rates["residual"]  # stands for any kernel that this model does not call
    facts: Any = {"device": "cuda" if kernels.on_device else "cpu", "precision": np.dtype(kernels.dtype).name}
    rank = Rank(
        **facts,
        memory=f"{int(limit / USABLE) >> 20}MiB",
        teraflops=1e-12 / rates["matmul"].flop,
        efficiency=1.0,
        memory_gb_per_s=1e-9 / max(simple.byte, 1e-13),
        call_microseconds=1e6 * simple.call,
    )
    return Cluster(
        name=f"{comm.hosts[0]}{' and others' * (len(nodes) > 1)} ({kernels.description})",
        source="measured",
        nodes=len(nodes),
        ranks_per_node=max(nodes.values()),
        rank=rank,
        inside_node=measured_link(comm, kernels, inside=True),
        between_nodes=measured_link(comm, kernels, inside=False),
        offload=measured_offload(comm, kernels, layout, max(nodes.values())),
        kernels=rates,
    )
