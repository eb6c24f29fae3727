"""How many micro-batches a layout takes, unless the user says."""

import bisect
from dataclasses import replace

from mpitrain.config import Layout
from mpitrain.cost.peak_memory import memory_of
from mpitrain.cost.workload import Workload

HOST_TOKENS, DEVICE_TOKENS = 1100, 32768
"""Target tokens in a micro-batch that keep the matmuls efficient; on a host, for each thread."""


def efficient_micro_batches(workload: Workload, layout: Layout) -> int:
    if workload.pieces:
        return workload.replica_pieces(layout)
    tokens = int(workload.examples * workload.lengths.target / workload.data_ranks(layout))
    most = DEVICE_TOKENS if workload.kernels.on_device else HOST_TOKENS * workload.kernels.threads
    count = max(-(-tokens // most), 1)
    if layout.pp > 1:  # More micro-batches shrink the bubble, while they are large enough for their matmuls.
        count = max(count, min(max(5 * tokens // most, 4 * layout.pp), 8 * layout.pp))
    return min(count, workload.replica_examples(layout))


def settled_micro_batches(workload: Workload, layout: Layout, limit: int) -> int:
    return workload.replica_pieces(layout) or layout.micro_batches or default_micro_batches(workload, layout, limit)


def default_micro_batches(workload: Workload, layout: Layout, limit: int) -> int:
    """The efficient number, or the fewest above it that fit. If none does, as many as still save memory."""

    def need(micro_batches: int) -> int:
        return memory_of(workload, replace(layout, micro_batches=micro_batches)).total

    counts = range(efficient_micro_batches(workload, layout), workload.replica_examples(layout) + 1)
    if workload.pieces or need(counts[0]) <= limit:
        return counts[0]
    least = min(need(counts[0]), need(counts[-1]))
    enough = limit if least <= limit else 1.02 * least
    if need(counts[0]) <= enough:
        return counts[0]
    return counts[bisect.bisect_left(counts, True, key=lambda count: need(count) <= enough)]
