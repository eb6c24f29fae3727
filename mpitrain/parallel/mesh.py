"""The grid of ranks, and which layouts fit a model."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.config import Layout, ModelConfig
from mpitrain.errors import InputError
from mpitrain.model import Transformer, extensions


def zero_shards(layout: Layout, data_ranks: int) -> int:
    """The size of a shard group, when this many ranks hold the same weights."""
    if not layout.zero:
        return 1
    return layout.zero_group or data_ranks


def expert_shards(layout: Layout, data_ranks: int) -> int:
    """The same for the experts, which only every `ep`-th of those ranks holds."""
    shards = zero_shards(layout, data_ranks)
    return shards // math.gcd(shards, layout.ep)


def expert_obstacle(model: ModelConfig, layout: Layout, data_ranks: int) -> str | None:
    if layout.ep > 1 and not model.experts:
        return f"ep {layout.ep} needs a model with experts"
    if layout.ep > max(model.experts, 1):
        return f"ep {layout.ep} is more than the model's {model.experts} experts"
    if data_ranks % layout.ep:
        return f"ep {layout.ep} does not divide the {data_ranks} rank(s) of dp x cp"
    return None


def obstacle(model: ModelConfig, layout: Layout, ranks: int, units: int) -> str | None:
    """Why a layout cannot work, if it cannot."""
    if ranks % (layout.tp * layout.cp * layout.pp):
        product = f"tp {layout.tp} x cp {layout.cp} x pp {layout.pp}"
        return f"{product} does not divide the {ranks} rank{'s' * (ranks > 1)} that were started"
    data_ranks = ranks // (layout.tp * layout.pp)
    if layout.zero_group and not layout.zero:
        return "layout.zero_group needs --zero 1, 2 or 3"
    if data_ranks % zero_shards(layout, data_ranks):
        return f"layout.zero_group {layout.zero_group} does not divide the {data_ranks} rank(s) of dp x cp"
    if model.key_heads % layout.tp:
        return f"tp {layout.tp} does not divide the model's {model.key_heads} key and value heads"
    if model.delta_layers and (heads := model.delta_shape.key_heads) % (layout.tp * layout.cp):
        return f"tp {layout.tp} x cp {layout.cp} does not divide the delta net's {heads} key heads"
    if reason := expert_obstacle(model, layout, data_ranks):
        return reason
    if layout.tp > min(model.expert_size, model.shared_expert_width or model.expert_size):
        return f"tp {layout.tp} is more than the feed-forward width"
    if layout.tp * layout.tiles > model.vocab_size:
        return f"tp {layout.tp} x {layout.tiles} tiles is more than the vocabulary's {model.vocab_size} tokens"
    if layout.chunks > units:
        return f"the pipeline has {layout.chunks} chunks, but the model has only {units} units"
    edges = [0, *layout.cuts, units]
    if layout.cuts and (len(edges) != layout.chunks + 1 or edges != sorted(set(edges))):
        return f"layout.cuts must be {layout.chunks - 1} rising numbers below {units}"
    return extensions.obstacle(model, layout)


def layout_beside(layout: Layout, model: ModelConfig) -> Layout:
    """For a second model on the same mesh. Its units are not those that the cuts count, and it may have no experts."""
    return dataclasses.replace(layout, cuts=(), ep=layout.ep if model.experts else 1)


def check_layout(model: ModelConfig, layout: Layout, ranks: int, teacher: ModelConfig | None = None) -> None:
    units = len(Transformer(model).units)
    if (reason := obstacle(model, layout, ranks, units)) is None:
        units = len(Transformer(teacher).units) if teacher else 0
        if teacher and (reason := obstacle(teacher, layout_beside(layout, teacher), ranks, units)):
            raise InputError(f"the teacher is sharded as its student is, and for it this layout cannot work: {reason}")
        return
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    if not obstacle(model, dataclasses.replace(layout, ep=1), ranks, units):
        sizes = [str(ep) for ep in divisors if not obstacle(model, dataclasses.replace(layout, ep=ep), ranks, units)]
        raise InputError(f"this layout cannot work: {reason}. --ep may be {', '.join(sizes)}")
    if not obstacle(model, dataclasses.replace(layout, zero_group=0), ranks, units):
        sizes = [str(size) for size in divisors if ranks // (layout.tp * layout.pp) % size == 0]
        advice = f"It may be {', '.join(sizes)}" if layout.zero else "Add one, or leave it out"
        raise InputError(f"this layout cannot work: {reason}. {advice}")
    plain = dataclasses.replace(layout, cuts=(), ep=1, tiles=1, zero_group=0, sequence_parallel=False)
    others = [
        dataclasses.replace(plain, tp=tp, cp=cp, pp=pp)
        for tp, cp, pp in itertools.product(divisors, repeat=3)
        if ranks % (tp * cp * pp) == 0
    ]

    def distance(other: Layout) -> float:
        return sum(abs(math.log(getattr(other, axis) / getattr(layout, axis))) for axis in ("tp", "cp", "pp"))

    nearest = sorted((other for other in others if not obstacle(model, other, ranks, units)), key=distance)[:3]
    flags = "; ".join(f"--tp {other.tp} --cp {other.cp} --pp {other.pp}" for other in nearest)
    raise InputError(f"this layout cannot work: {reason}. The nearest that can: {flags}")


class Holders(NamedTuple):
    """How the ranks that hold the same weights are grouped."""

    shard_group: Communicator
    """The neighbours among them over which ZeRO shards."""
    replicate_group: Communicator
    """Those that hold the same shard."""
    place: tuple[int, int]
    """Which weights those are, apart from a tensor rank's box of them: the stage, and the share of the experts."""


class Mesh:
    """Ranks as a grid [stage, replica, context, tensor]. Tensor groups talk most, so they are neighbours."""

    def __init__(self, world: Communicator, layout: Layout) -> None:
        self.world = world
        self.replicas = world.size // (layout.pp * layout.cp * layout.tp)
        # A launcher may deal ranks round the hosts; the grid takes them host by host.
        by_host = np.argsort(np.unique(world.hosts, return_inverse=True)[1], kind="stable")
        self.index = int(np.flatnonzero(by_host == world.rank)[0])
        shape = (layout.pp, self.replicas, layout.cp, layout.tp)
        stage, self.replica, context, tensor = map(int, np.unravel_index(self.index, shape))
        self.groups: list[Communicator] = []

        alone = self.sharing(self.index)
        self.pipeline = self.sharing(self.replica, context, tensor)
        self.context = self.sharing(stage, self.replica, tensor) if layout.cp > 1 else alone
        self.tensor = self.sharing(stage, self.replica, context) if layout.tp > 1 else alone
        self.loaders = self.sharing(stage, context, tensor) if self.replicas > 1 else alone
        """One rank of each replica. They agree on the next batch here, so that it need not queue behind gradients."""
        self.data = self.sharing(stage, tensor)
        """The dp x cp ranks with the same weights, and different rows."""

        def holders(group: Communicator, shards: int, share: int) -> Holders:
            place = stage, share
            if shards == 1:
                return Holders(alone, group, place)
            if shards == group.size:
                return Holders(group, alone, place)
            shard_group, replicate_group = (self.sharing(*place, tensor, key) for key in divmod(group.rank, shards))
            return Holders(shard_group, replicate_group, place)

        self.holders = [holders(self.data, zero_shards(layout, self.data.size), 0)]
        """Those of most weights; then, under expert parallelism, those of this rank's experts."""
        self.expert = alone
        """The neighbours in `data` that share out the experts."""
        if layout.ep > 1:
            copy, share = divmod(self.data.rank, layout.ep)
            self.expert = self.sharing(stage, tensor, copy)
            same_experts = self.sharing(stage, tensor, share)
            self.holders.append(holders(same_experts, expert_shards(layout, self.data.size), share))

    def sharing(self, *coordinates: int, order: int | None = None) -> Communicator:
        """Collective. The group of the ranks that give the same coordinates, by default in the grid's order."""
        self.groups.append(self.world.split(coordinates, self.index if order is None else order))
        return self.groups[-1]

    def stages(self, members: frozenset[int]) -> Communicator | None:
        """A group of some stages of this pipeline. All stages must call it."""
        group = self.pipeline.split(0 if self.pipeline.rank in members else None, self.pipeline.rank)
        if group is not None:
            self.groups.append(group)
        return group

    def free(self) -> None:
        while self.groups:
            self.groups.pop().free()
