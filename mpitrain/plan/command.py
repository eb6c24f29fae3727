"""`mpitrain plan`: settles the run and the cluster from whatever is at hand."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpitrain.batch import Lengths
from mpitrain.comm import Communicator, launcher, world
from mpitrain.config import Changes, Config, Layout, changed, preset_named
from mpitrain.config.layout import MOST_RANKS
from mpitrain.config.recipes import over_recipe
from mpitrain.console import Console
from mpitrain.cost.cluster import Cluster, parse_size
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.parallel.devices import choose_kernels
from mpitrain.placement import default_threads
from mpitrain.plan.calibration import calibrate
from mpitrain.plan.cluster_files import read_cluster, to_toml
from mpitrain.plan.planner import Scenario, best_layouts, given_in, usable_memory
from mpitrain.plan.summary import as_record
from mpitrain.resolve.checks import check_fit, check_teacher
from mpitrain.resolve.defaults import Facts, Origin, resolve
from mpitrain.resolve.setup import Setup, facts_of, origin_of, sample_lengths, with_length
from mpitrain.system import outputs
from mpitrain.system.files import write_whole
from mpitrain.weights.huggingface.folder import is_adapter
from mpitrain.weights.opening import is_ours, open_model, open_shape

SENTENCE_TOKENS = 32
FINE_TUNING_STEPS = 1000
"""These two stand in for what only a corpus can tell."""
CALIBRATION = outputs.OutputKind("calibration", lambda path: read_cluster(str(path)).source == "measured")


@dataclass(frozen=True)
class PlanRequest:
    recipe: str | None = None
    cluster: str | None = None
    nodes: int | None = None
    ranks_per_node: int | None = None
    memory: str | None = None
    save_calibration: str | None = None


def planned_origin(changes: Changes, corpora: list[Corpus], comm: Communicator, console: Console) -> Origin:
    """A Hugging Face model needs only its config.json."""
    name = changes["train.init"]
    if comm.ask_root(lambda: is_ours(name) or is_adapter(Path(name))):  # Its adapters may go on training.
        return origin_of(open_model(comm, name, console), changes, corpora)
    model = open_shape(comm, name, console)
    return Origin(model, window=model.context, settings={})


def described_config(changes: Changes, origin: Origin | None) -> Config:
    """With no corpus, the model or the settings must say what it would."""
    if not (origin or changes.get("model.vocab_size")):
        raise InputError(
            "name the corpus with --data or a model with --init, or describe the model with --set model.vocab_size=N"
        )
    if changes.get("train.epochs"):
        raise InputError("--epochs needs the corpus: name it with --data, or give --steps")
    model = origin.model if origin else preset_named(changes.get("train.preset") or "tiny").model
    translates = changes.get("model.encoder_layers", model.encoder_layers) > 0
    length = {"train.steps": FINE_TUNING_STEPS} if origin else {}
    config = resolve({**length, **changes}, Facts(translates, not translates, vocabulary_size=0, origin=origin))
    if tokens := config.train.total_tokens:
        return changed(config, {"train.steps": math.ceil(tokens / config.train.batch_tokens)})
    return config


def assumed_lengths(config: Config) -> Lengths:
    if config.train.samples:
        return sample_lengths(config, SENTENCE_TOKENS, SENTENCE_TOKENS)
    if config.model.is_encoder_decoder:
        return Lengths(SENTENCE_TOKENS, SENTENCE_TOKENS)
    return Lengths(0, config.data.window)


def scenario_of(changes: Changes, comm: Communicator | None, console: Console) -> Scenario:
    """As `train` would settle it, but without reading all of the corpus or any weights."""
    paths = changes.get("data.corpora", ())
    corpora = [Corpus(path, comm) for path in paths]
    origin = planned_origin(changes, corpora, comm or world(), console) if changes.get("train.init") else None
    if corpora:
        config = resolve(changes, facts_of(corpora, origin))
        check_fit(config, corpora)
        scenario = Scenario.of(with_length(comm, Setup(config, corpora, [])), changes)
    else:
        config = described_config(changes, origin)
        scenario = Scenario(config, assumed_lengths(config), given_in(changes))
    if not config.train.teacher:
        return scenario
    teacher = open_shape(comm or world(), config.train.teacher, console)
    check_teacher(config, teacher, corpora)
    return replace(scenario, teacher=teacher)


def measured_here(comm: Communicator, scenario: Scenario, request: PlanRequest, console: Console) -> Cluster:
    """With the threads that a rank will have, if a node like this one is to hold another number of ranks."""
    layout, started = scenario.config.layout, comm.ranks_per_node
    wanted = request.ranks_per_node or started
    threads = layout.threads or max(default_threads(comm) * started // wanted, 1)
    kernels = choose_kernels(comm, replace(layout, threads=threads), console)
    console.say("Measuring the ranks.")
    cluster = calibrate(comm, scenario.workload(kernels), layout, scenario.read_batch)
    rank = replace(cluster.rank, memory=cluster.resized(1, wanted).rank.memory)
    return replace(cluster, ranks_per_node=wanted, rank=rank)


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
    if scenario.read_batch is None and (scenario.lengths.source or scenario.config.train.samples):
        notes.append(f"With no corpus, sentences are assumed to have {SENTENCE_TOKENS} tokens.")
    if scenario.config.train.samples:
        notes.append(
            "Every sample is assumed to reach train.max_new_tokens, and rewards to take no time; `data` is sampling."
        )
    if cluster.rank.device == "cuda":
        notes.append("Predictions for GPUs have never been compared with a run on one.")
    return notes


def plan(request: PlanRequest, changes: Changes) -> dict[str, Any] | None:
    """Collective under a launcher, and then only rank 0 gets the result."""
    comm = None if request.cluster and launcher.launch().size == 1 else world()
    console = Console(comm is None or comm.rank == 0)
    changes = over_recipe(request.recipe, changes)
    if comm and (output := request.save_calibration):
        comm.ask_root(lambda: outputs.check(output, CALIBRATION, filter(None, [request.recipe]), "--save-calibration"))
    asked_limit = None if request.memory is None else parse_size(request.memory)
    scenario = scenario_of(changes, comm, console)
    known = read_cluster(request.cluster) if request.cluster else measured_here(world(), scenario, request, console)
    check_hardware(scenario.config.layout, known)
    cluster = known.resized(request.nodes or known.nodes, request.ranks_per_node or known.ranks_per_node).with_links()
    if cluster.ranks > MOST_RANKS:
        raise InputError(f"{cluster.ranks:,} ranks are more than the {MOST_RANKS:,} that can be planned for")

    def search() -> dict[str, Any]:
        if request.save_calibration:
            write_whole(request.save_calibration, to_toml(known).encode())
        limit = usable_memory(cluster) if asked_limit is None else asked_limit
        candidates = best_layouts(scenario, cluster, limit)
        return as_record(scenario, cluster, limit, candidates, notes=assumptions(scenario, known, cluster))

    result = comm.ask_root(search) if comm else search()
    return result if console.speaks else None
