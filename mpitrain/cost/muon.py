"""What Muon adds to a step: each whole matrix goes to one owner, which orthogonalizes it and sends it back."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mpitrain.config import Layout
from mpitrain.cost.workload import Stage, Workload
from mpitrain.kernels.work import KernelCall
from mpitrain.model.parameter_groups import MUON, group_of
from mpitrain.optim.muon import NEWTON_SCHULZ_STEPS
from mpitrain.parallel.tracing import Collective

WORKING_COPIES = 5
"""So many copies of the largest matrix exist at one time."""


def _matrices(workload: Workload, stage: Stage, is_spread: bool) -> list[tuple[int, ...]]:
    """The logical shapes of a rank's share of the experts, or of the rest, dearest first."""
    train = workload.train
    if train is None or train.optimizer != "muon":
        return []
    buckets = (bucket for flat in stage.trained if flat.is_spread == is_spread for bucket in flat.offsets)
    shapes = (p.shape for bucket in buckets for p in bucket.parameters if group_of(train, p) == MUON)
    return sorted(shapes, key=lambda shape: math.prod(shape) * min(shape), reverse=True)


def _turns(workload: Workload, layout: Layout, stage: Stage) -> Iterator[tuple[tuple[int, ...], int, bool]]:
    """Each matrix, its owner, and whether it is in a share of the experts."""
    for is_spread in False, True:
        owners = workload.ranks // layout.pp // (layout.ep if is_spread else 1)
        for index, shape in enumerate(_matrices(workload, stage, is_spread)):
            yield shape, index % owners, is_spread


def kernel_calls(workload: Workload, layout: Layout, stage: Stage) -> list[KernelCall]:
    """The first owner has the dearest matrix of each round. Every rank clears and cuts each one."""
    calls = []
    for shape, owner, _ in _turns(workload, layout, stage):
        size, side = math.prod(shape), min(shape)
        calls.append(KernelCall("copy", 0, 3 * size * workload.sum_size))
        if owner == 0:
            with_the_matrix = KernelCall("matmul", 2.0 * size * side, (2 * size + side**2) * workload.weight_size)
            gram_squared = KernelCall("matmul", 2.0 * side**3, 3 * side**2 * workload.weight_size)
            scaling = KernelCall("copy", 0, 4 * (size + side**2) * workload.weight_size)
            calls += NEWTON_SCHULZ_STEPS * [with_the_matrix, gram_squared, with_the_matrix, scaling]
    return calls


def collectives(workload: Workload, layout: Layout, stage: Stage) -> list[Collective]:
    """The reduce to an owner, in the owner's copy of the model, is priced as a reduce-scatter."""
    found = []
    for shape, owner, is_spread in _turns(workload, layout, stage):
        nbytes = math.prod(shape) * workload.sum_size
        if owner < layout.tp * (workload.expert_shards(layout) if is_spread else workload.shards(layout)):
            found.append(Collective("copy", "reduce_scatter", nbytes, is_spread=is_spread))
        found.append(Collective("stage", "broadcast", nbytes, is_spread=is_spread))
    return found


def working_bytes(workload: Workload, stage: Stage) -> int:
    shapes = _matrices(workload, stage, is_spread=False) + _matrices(workload, stage, is_spread=True)
    return WORKING_COPIES * workload.sum_size * max(map(math.prod, shapes), default=0)
