"""What Muon adds to a step: each whole matrix goes to one owner, which orthogonalizes it and sends it back."""

from __future__ import annotations

import math

from mpitrain.config import Layout, TrainConfig
from mpitrain.cost.workload import Stage, Workload
from mpitrain.kernels.work import KernelCall
from mpitrain.model.parameter_groups import MUON, group_of
from mpitrain.optim.muon import NEWTON_SCHULZ_STEPS
from mpitrain.parallel.tracing import Collective

WORKING_COPIES = 5
"""So many copies of the largest matrix exist at one time."""


def _matrices(workload: Workload, stage: Stage) -> list[tuple[int, ...]]:
    """Their logical shapes, dearest first; none under another optimizer."""
    buckets = (bucket for flat in stage.trained for bucket in flat.offsets)
    train = workload.train or TrainConfig()
    shapes = (p.shape for bucket in buckets for p in bucket.parameters if group_of(train, p) == MUON)
    return sorted(shapes, key=lambda shape: math.prod(shape) * min(shape), reverse=True)


def kernel_calls(workload: Workload, layout: Layout, stage: Stage) -> list[KernelCall]:
    """The stage's first rank owns the dearest matrix of each round. Every rank clears and cuts each one."""
    matrices = _matrices(workload, stage)
    calls = [KernelCall("copy", 0, 3 * math.prod(shape) * workload.sum_size) for shape in matrices]
    for shape in matrices[:: workload.ranks // layout.pp]:
        size, side = math.prod(shape), min(shape)
        with_the_matrix = KernelCall("matmul", 2.0 * size * side, (2 * size + side**2) * workload.weight_size)
        gram_squared = KernelCall("matmul", 2.0 * side**3, 3 * side**2 * workload.weight_size)
        scaling = KernelCall("copy", 0, 4 * (size + side**2) * workload.weight_size)
        calls += NEWTON_SCHULZ_STEPS * [with_the_matrix, gram_squared, with_the_matrix, scaling]
    return calls


def collectives(workload: Workload, layout: Layout, stage: Stage) -> list[Collective]:
    """The reduce to an owner, in the owner's copy of the model, is priced as a reduce-scatter."""
    found = []
    for index, shape in enumerate(_matrices(workload, stage)):
        nbytes = math.prod(shape) * workload.sum_size
        if index % (workload.ranks // layout.pp) < layout.tp * workload.shards(layout):
            found.append(Collective("copy", "reduce_scatter", nbytes))
        found.append(Collective("stage", "broadcast", nbytes))
    return found


def working_bytes(workload: Workload, stage: Stage) -> int:
    return WORKING_COPIES * workload.sum_size * max(map(math.prod, _matrices(workload, stage)), default=0)
