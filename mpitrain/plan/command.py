"""`mpitrain plan`: settles the job and the cluster from whatever is at hand."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator, launcher, world
from mpitrain.config import PRESETS, Changes, Layout, changed, checked, read_recipe
from mpitrain.console import Console
from mpitrain.cost.cluster import Cluster, parse_size
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.parallel.partition import Lengths
from mpitrain.placement import default_threads
from mpitrain.plan.calibration import calibrate
from mpitrain.plan.cluster_files import read_cluster, to_toml
from mpitrain.plan.planner import Scenario, best_layouts, given_in, usable_memory
from mpitrain.plan.summary import as_record
from mpitrain.system.files import write_whole
from mpitrain.training.setup import Setup, check_fit, new_config, settle

SENTENCE_TOKENS = 32
MOST_RANKS = 1 << 20


@dataclass(frozen=True)
class Request:
    recipe: str | None = None
    cluster: str | None = None
    nodes: int | None = None
    ranks_per_node: int | None = None
    memory: str | None = None
    save_calibration: str | None = None


def described_scenario(changes: Changes) -> Scenario:
    """With no corpus: the settings must say what it would."""
    if not changes.get("model.vocab_size") or changes.get("train.init"):
        raise InputError("name the corpus with --data, or describe the model with --set model.vocab_size=N")
    name = changes.get("train.preset") or ("gpt2" if changes.get("model.encoder_layers") == 0 else "tiny")
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    config = changed(PRESETS[name], changes)
    window = config.data.window or min(config.model.context, config.train.batch_tokens)
    lengths = Lengths(SENTENCE_TOKENS, SENTENCE_TOKENS) if config.model.is_encoder_decoder else Lengths(0, window)
    return Scenario(config, lengths, given_in(changes))


def scenario_of(changes: Changes, comm: Communicator | None, console: Console) -> Scenario:
    """As `train` would settle it, but without reading the whole corpus to check it."""
    if not (paths := changes.get("data.corpora")):
        return described_scenario(changes)
    if changes.get("train.init"):  # opening a model takes MPI
        return Scenario.of(settle(comm or world(), changes, None, console), changes)
    with comm.together() if comm else contextlib.nullcontext():
        corpora = [Corpus(path) for path in paths]
        config = new_config(changes, corpora[0], None)
        check_fit(config, corpora)
        return Scenario.of(Setup(config, corpora, []), changes)


def measured_here(comm: Communicator, scenario: Scenario, request: Request, console: Console) -> Cluster:
    """With the threads that a rank will have, if a node like this one is to hold another number of ranks."""
    layout, started = scenario.config.layout, comm.ranks_per_node
    wanted = request.ranks_per_node or started
    threads = layout.threads or max(default_threads(comm) * started // wanted, 1)
    kernels = choose_kernels(comm, dataclasses.replace(layout, threads=threads), console)
    console.say("Measuring the ranks.")
    cluster = calibrate(comm, scenario.workload(kernels), layout, scenario.read_batch)
    rank = dataclasses.replace(cluster.rank, memory=cluster.resized(1, wanted).rank.memory)
    return dataclasses.replace(cluster, ranks_per_node=wanted, rank=rank)


def check_hardware(layout: Layout, cluster: Cluster) -> None:
    rank, halves = cluster.rank, {"bfloat16", "float16"}
    alike = layout.precision in ("auto", rank.precision) or {layout.precision, rank.precision} == halves
    if layout.device not in ("auto", rank.device) or not alike:
        raise InputError(
            f"the cluster's rates are for --device {rank.device} --precision {rank.precision}; "
            "leave those flags out, or calibrate with them"
        )


def assumptions(scenario: Scenario, known: Cluster, cluster: Cluster) -> list[str]:
    notes = []
    if cluster.source != "measured":
        rank = cluster.rank
        notes.append(
            f"Matmuls are assumed to reach {rank.efficiency:.0%} of the peak, and attention "
            f"{rank.attention_efficiency:.0%}; the links' latencies and overlaps are assumed too."
        )
    for place, name in (("inside_node", "inside a node"), ("between_nodes", "between nodes")):
        if (link := getattr(cluster, place)) and not getattr(known, place):
            notes.append(f"The link {name} is assumed to carry {link.gb_per_s:.3g} GB/s; plan on it to measure it.")
    if cluster.source == "measured" and cluster.nodes > known.nodes > 1:
        notes.append(f"The network is assumed to be as fast on {cluster.nodes:,} nodes as it was on {known.nodes:,}.")
    if scenario.read_batch is None and scenario.lengths.source:
        notes.append(f"With no corpus, sentences are assumed to have {SENTENCE_TOKENS} tokens.")
    if cluster.rank.device == "cuda":
        notes.append("Predictions for GPUs have never been compared with a run on one.")
    return notes


def plan(request: Request, changes: Changes) -> dict[str, Any] | None:
    """Collective under a launcher, and then only rank 0 gets the result."""
    comm = None if request.cluster and launcher.launch().size == 1 else world()
    console = Console(comm is None or comm.rank == 0)
    changes = checked({**(read_recipe(request.recipe) if request.recipe else {}), **changes})
    asked_limit = None if request.memory is None else parse_size(request.memory)
    scenario = scenario_of(changes, comm, console)
    known = read_cluster(request.cluster) if request.cluster else measured_here(world(), scenario, request, console)
    check_hardware(scenario.config.layout, known)
    cluster = known.resized(request.nodes or known.nodes, request.ranks_per_node or known.ranks_per_node).with_links()
    if cluster.ranks > MOST_RANKS:
        raise InputError(f"{cluster.ranks:,} ranks are more than the {MOST_RANKS:,} that can be planned for")

    def search() -> dict[str, Any]:
        if request.save_calibration:
            write_whole(Path(request.save_calibration), to_toml(known).encode())
        limit = usable_memory(cluster) if asked_limit is None else asked_limit
        return as_record(
            scenario, cluster, limit, best_layouts(scenario, cluster, limit), assumptions(scenario, known, cluster)
        )

    result = comm.on_root(search, bounded=True) if comm else search()
    return result if console.speaks else None
