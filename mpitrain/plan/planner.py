"""From a run and a cluster to the best few layouts; or, when none fits, to what would."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from mpitrain.batch import Batch, Lengths
from mpitrain.config import Changes, Config, Layout, Mark, ModelConfig, TrainConfig, keys_with
from mpitrain.config.flags import LAYOUT
from mpitrain.cost.cluster import Cluster, parse_size
from mpitrain.cost.fitting import holds_snapshot
from mpitrain.cost.limits import USABLE
from mpitrain.cost.micro_batches import settled_micro_batches
from mpitrain.cost.peak_memory import memory_of, readable, snapshot_bytes
from mpitrain.cost.workload import Workload
from mpitrain.errors import InputError
from mpitrain.kernels import Kernels
from mpitrain.parallel.bitwise import check_covered
from mpitrain.parallel.mesh import check_layout
from mpitrain.plan.search import Candidate, LayoutSearch
from mpitrain.resolve.setup import Setup

SHOWN = 6
MORE_NODES = (2, 4, 8, 16, 32, 64)
NOT_SEARCHED = {key.removeprefix("layout.") for key in keys_with(Mark.UNSEARCHED)}


@dataclass(frozen=True)
class Scenario:
    """A run that is to be planned."""

    config: Config
    lengths: Lengths
    given: Collection[str]
    """The layout's settings that the user has fixed."""
    read_batch: Callable[[], Batch] | None = None
    """Reads a sample of a step's batch, if there is a corpus."""
    vocabulary_bytes: int = 0
    teacher: ModelConfig | None = None

    @staticmethod
    def of(setup: Setup, changes: Changes) -> Scenario:
        return Scenario(
            config=setup.config,
            lengths=setup.lengths(),
            given=given_in(changes),
            read_batch=partial(setup.batches().sample, setup.config.train.batch_tokens),
            vocabulary_bytes=setup.vocabulary_bytes,
            teacher=setup.teacher.model if setup.teacher else None,
        )

    def workload(self, kernels: Kernels, ranks: int = 1, ranks_per_node: int = 1) -> Workload:
        model, train = self.config.model, self.config.train
        return Workload(
            model,
            train,
            train.batch_tokens,
            self.lengths,
            kernels,
            ranks,
            ranks_per_node,
            vocabulary_bytes=self.vocabulary_bytes,
            teacher=self.teacher,
        )

    def search(self, cluster: Cluster, limit: int) -> LayoutSearch:
        workload = self.workload(cluster.idle_kernels(), cluster.ranks, cluster.ranks_per_node)
        return LayoutSearch(workload, cluster, limit, self.config.layout, self.given)

    def fits(self, cluster: Cluster, limit: int) -> bool:
        search = self.search(cluster, limit)
        return any(map(search.can_fit, search.meshes()))

    def with_free_layout(self) -> Scenario:
        """Without the user's choices of layout, but for the device and precision."""
        layout = Layout(**{name: getattr(self.config.layout, name) for name in NOT_SEARCHED})
        return replace(self, config=replace(self.config, layout=layout), given=())

    def can_run_as_given(self, workload: Workload, limit: int) -> bool:
        """Whether the user's choices work on these ranks, in `limit` bytes each."""
        layout = self.config.layout
        if workload.obstacle(layout):
            return False
        micro_batches = settled_micro_batches(workload, layout, limit)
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
            flag = "--" + name.replace("_", "-")
            words += [flag] if value is True else [flag, str(value)]
        elif name == "cuts":
            words += ["--set", f"layout.cuts={','.join(map(str, value))}"]
        else:
            words += ["--set", f"layout.{name}={str(value).lower() if isinstance(value, bool) else value}"]
    return words


def what_would_fit(scenario: Scenario, search: LayoutSearch) -> str:
    cluster, limit = search.cluster, search.limit
    lean = (each for mesh in search.meshes() for each in search.lean_layouts(mesh))
    least, layout = min(lean, key=lambda pair: pair[0])
    remedies = [f"{readable(least + (1 << 20))} for each rank ({shlex.join(flags_of(layout))})"]
    if scenario.given and scenario.with_free_layout().fits(cluster, limit):
        remedies.append("leaving out the layout's flags")
    if search.memory(layout).runtime < limit:
        larger = (cluster.resized(cluster.nodes * factor, cluster.ranks_per_node).with_links() for factor in MORE_NODES)
        if enough := next((each for each in larger if scenario.fits(each, limit)), None):
            remedies.append(f"{enough.nodes} nodes")
    ranks = "1 rank" if cluster.ranks == 1 else f"{cluster.ranks} ranks"
    return f"no layout fits in {readable(limit)} on {ranks}. It would fit with {', or with '.join(remedies)}"


def saves_midway(train: TrainConfig, step_seconds: float) -> bool:
    """The last save needs no copy, since no training follows it. A validation may bring a best checkpoint."""
    by_steps = any(0 < every < train.steps for every in (train.save_every, train.eval_every, train.keep_every))
    return by_steps or 0 < train.save_minutes * 60 < train.steps * step_seconds


def with_snapshot(scenario: Scenario, search: LayoutSearch, candidate: Candidate) -> Candidate:
    """Adds the memory for saves in the background, or turns them off. No layout is passed over for their sake."""
    layout, time, memory = candidate
    workload, cluster = search.workload, search.cluster
    if not layout.async_save:
        return candidate
    if workload.kernels.on_device:
        host_bytes = parse_size(cluster.offload.host_memory) // cluster.ranks_per_node or sys.maxsize
    else:
        host_bytes = search.limit - memory.neighbours
    if not holds_snapshot(workload, layout, host_bytes):
        return candidate._replace(layout=replace(layout, async_save=False))
    if workload.kernels.on_device or not saves_midway(scenario.config.train, time.seconds):
        return candidate
    return candidate._replace(memory=memory._replace(snapshot=snapshot_bytes(workload, layout)))


def best_layouts(scenario: Scenario, cluster: Cluster, limit: int, count: int = SHOWN) -> list[Candidate]:
    """Fastest first. `limit` is the bytes that a rank may use."""
    search = scenario.search(cluster, limit)
    check_covered(scenario.config.train, scenario.config.layout, search.workload.kernels)
    if not any(search.meshes()):
        check_layout(scenario.config.model, scenario.config.layout, cluster.ranks, scenario.teacher)
        raise InputError(f"no layout on {cluster.ranks} ranks has the settings that were given; leave some out")
    if candidates := search.best(count):
        return [with_snapshot(scenario, search, candidate) for candidate in candidates]
    raise InputError(what_would_fit(scenario, search))
