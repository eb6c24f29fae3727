"""From a job and a cluster to the best few layouts; or, when none fits, to what would."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from mpitrain.config import Changes, Config, Layout
from mpitrain.config.flags import LAYOUT
from mpitrain.cost.cluster import Cluster, parse_size
from mpitrain.cost.limits import USABLE
from mpitrain.cost.memory import default_micro_batches, memory_of, readable
from mpitrain.cost.workload import Workload
from mpitrain.errors import InputError
from mpitrain.kernels import Kernels
from mpitrain.parallel.mesh import check_layout, obstacle
from mpitrain.parallel.partition import Lengths
from mpitrain.plan.search import Candidate, Search
from mpitrain.training.setup import Setup

SHOWN = 6
MORE_NODES = (2, 4, 8, 16, 32, 64)
NOT_SEARCHED = {"device", "precision", "threads", "offload_folder", "auto"}


@dataclass(frozen=True)
class Scenario:
    config: Config
    lengths: Lengths
    given: Collection[str]
    """The layout's settings that the user has fixed."""
    take: Callable[[], Any] | None = None
    """Reads a step's batch, if there is a corpus."""

    @staticmethod
    def of(setup: Setup, changes: Changes) -> Scenario:
        batches, tokens = setup.batches(), setup.config.train.batch_tokens
        return Scenario(setup.config, setup.lengths(), given_in(changes), lambda: batches.take(batches.first, tokens))

    def workload(self, kernels: Kernels, ranks: int = 1, ranks_per_node: int = 1) -> Workload:
        model, train = self.config.model, self.config.train
        return Workload(model, train, train.batch_tokens, self.lengths, kernels, ranks, ranks_per_node)

    def search(self, cluster: Cluster, limit: int) -> Search:
        workload = self.workload(cluster.idle_kernels(), cluster.ranks, cluster.ranks_per_node)
        return Search(workload, cluster, limit, self.config.layout, self.given)

    def fits(self, cluster: Cluster, limit: int) -> bool:
        search = self.search(cluster, limit)
        return any(map(search.can_fit, search.meshes()))

    def with_free_layout(self) -> Scenario:
        """Without the user's choices of layout, but for the device and precision."""
        layout = Layout(**{name: getattr(self.config.layout, name) for name in NOT_SEARCHED})
        return replace(self, config=replace(self.config, layout=layout), given=())

    def can_run_as_given(self, workload: Workload, limit: int) -> bool:
        """Whether the user's choices work on these ranks, in `limit` bytes each.."""
        layout = self.config.layout
        if obstacle(self.config.model, layout, workload.ranks, len(workload.model(Layout()).units)):
            return False
        micro_batches = layout.micro_batches or default_micro_batches(workload, layout, limit)
        return memory_of(workload, replace(layout, micro_batches=micro_batches)).total <= limit


def given_in(changes: Changes) -> set[str]:
    return {key.removeprefix("layout.") for key in changes if key.startswith("layout.")} - NOT_SEARCHED


def usable_memory(cluster: Cluster) -> int:
    return int(USABLE * parse_size(cluster.rank.memory))


def flags_of(layout: Layout) -> list[str]:
    """For `train`, of all that differs from the default."""
    words = []
    for name, value in vars(layout).items():
        if value == getattr(Layout, name) or name == "auto":
            continue
        if name in LAYOUT:
            words += ["--" + name.replace("_", "-"), str(value)][: 1 if value is True else 2]
        else:
            words += ["--set", f"layout.{name}={','.join(map(str, value)) if name == 'cuts' else value}"]
    return words


def what_would_fit(scenario: Scenario, search: Search) -> str:
    cluster, limit = search.cluster, search.limit
    least, layout = min(
        (each for mesh in search.meshes() for each in search.lean_layouts(mesh)), key=lambda pair: pair[0]
    )
    remedies = [f"{readable(least + (1 << 20))} for each rank ({shlex.join(flags_of(layout))})"]
    if scenario.given and scenario.with_free_layout().fits(cluster, limit):
        remedies.append("leaving out the layout's flags")
    if search.memory(layout).runtime < limit:
        larger = (cluster.resized(cluster.nodes * factor, cluster.ranks_per_node).with_links() for factor in MORE_NODES)
        if enough := next((each for each in larger if scenario.fits(each, limit)), None):
            remedies.append(f"{enough.nodes} nodes")
    ranks = f"{cluster.ranks} rank{'s' * (cluster.ranks > 1)}"
    return f"no layout fits in {readable(limit)} on {ranks}. It would fit with {', or with '.join(remedies)}"


def best_layouts(scenario: Scenario, cluster: Cluster, limit: int, count: int = SHOWN) -> list[Candidate]:
    """Fastest first. `limit` is the bytes that a rank may use."""
    search = scenario.search(cluster, limit)
    if not any(search.meshes()):
        check_layout(scenario.config.model, scenario.config.layout, cluster.ranks)
        raise InputError(f"no layout on {cluster.ranks} ranks has the settings that were given; leave some out")
    if options := search.best(count):
        return options
    raise InputError(what_would_fit(scenario, search))
