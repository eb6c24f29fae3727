"""LoRA adapters in PEFT's format, read and written without PEFT."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.config import Config, ModelConfig, changed
from mpitrain.console import Console
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.model import Parameter, Transformer, lora
from mpitrain.model.parameters import Box
from mpitrain.model.spec import NEW_ROWS
from mpitrain.storage import wait_until_visible
from mpitrain.weights.huggingface.amendments import Amended, Amendments, find_amendments
from mpitrain.weights.huggingface.families import choose_family
from mpitrain.weights.huggingface.family import Json, Stored
from mpitrain.weights.huggingface.folder import (
    ADAPTER_CONFIG,
    GENERATION,
    has_tokenizer,
    read_json,
    reading,
    weight_files,
)
from mpitrain.weights.huggingface.generation import read_spec
from mpitrain.weights.huggingface.hub import pinned, split
from mpitrain.weights.huggingface.pretrained import Places, Pretrained, find_places
from mpitrain.weights.huggingface.tensors import Tensors
from mpitrain.weights.huggingface.tokenizer import read_tokenizer
from mpitrain.weights.saved import SavedModel
from mpitrain.weights.spec import InferenceSpec, template_of
from mpitrain.weights.tuned import Tuned

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

PREFIX = "base_model.model."
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
"""Keys that make PEFT compute something else than W + alpha / r B A, unless they are empty or false."""
EXPERT_KINDS = {lora.GATE_UP: ("gate", "up"), "down": ("down",)}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of init_lora_weights change the base model's weights too."""


def modules_of(model: ModelConfig) -> dict[str, list[str]]:
    """Our projections, by the name of Transformers' module that holds them."""
    family = choose_family(model)
    modules: dict[str, list[str]] = {}
    for name, parameter in Transformer(model).parameters.items():
        if parameter.is_projection and ".experts." not in name:
            projection = name.removesuffix(".weight")
            modules.setdefault(family.module(model, projection), []).append(projection)
    return modules


def expert_modules(model: ModelConfig) -> dict[str, str]:
    """Our name for each layer's experts, by that of Transformers' module."""
    family = choose_family(model).in_memory()
    ours = [f"decoder.{layer}.feed_forward.experts" for layer in range(model.decoder_layers) if model.experts]
    return {family.module(model, name): name for name in ours}


def expert_adapters(model: Transformer) -> Iterator[tuple[str, str, Stored, Stored]]:
    """Transformers' parameter that holds a projection of all experts, the module that PEFT wraps round it, A and B."""
    for module, ours in expert_modules(model.config).items():
        kinds = [kind for kind in EXPERT_KINDS if f"{ours}.0.{kind}.lora_a.weight" in model.parameters]
        experts = range(model.config.experts)
        for kind in kinds:
            a = [f"{ours}.{expert}.{kind}.lora_a.weight" for expert in experts]
            b = [f"{ours}.{expert}.{name}.lora_b.weight" for expert in experts for name in EXPERT_KINDS[kind]]
            a_parts, b_parts = ({name: model.parameters[name].shape for name in names} for names in (a, b))
            wrapper = module if kind == kinds[-1] else f"{module}.base_layer"
            yield f"{module}.{kind}_proj", wrapper, Stored(a_parts), Stored(b_parts, experts=len(a), interleaved=True)


def adapter_tensors(config: Config) -> dict[str, Stored]:
    """By PEFT's names."""
    model = Transformer(config.model, train=config.train)
    factors = lora.factors(model.parameters)
    tensors: dict[str, Stored] = {}
    for _, wrapper, a, b in expert_adapters(model):
        tensors |= {f"{PREFIX}{wrapper}.lora_A.weight": a, f"{PREFIX}{wrapper}.lora_B.weight": b}
    for module, projections in modules_of(config.model).items():
        pairs = [factors[name] for projection in projections if (name := f"{projection}.weight") in factors]
        if not pairs:
            continue
        shared = pairs[0][0]
        if len(pairs) < len(projections) or any(a != shared for a, _ in pairs):
            raise InputError(
                f"PEFT gives {module} one adapter for queries, keys and values. Name c_attn in train.lora_targets "
                "to train that; this run can be exported merged, without --adapter."
            )
        tensors[f"{PREFIX}{module}.lora_A.weight"] = Stored({shared.name: shared.shape})
        tensors[f"{PREFIX}{module}.lora_B.weight"] = Stored({b.name: b.shape for _, b in pairs})
    return tensors


def shortest_names(chosen: Iterable[str], every: Iterable[str]) -> list[str]:
    """The last words of the chosen names if those choose no other, as `q_proj` does; else the whole names."""
    words = {name.rpartition(".")[2] for name in chosen}
    by_words = {name for name in every if name.rpartition(".")[2] in words}
    return sorted(words if by_words == set(chosen) else chosen)


class AdapterWeights:
    """Makes a tuned model's adapter_config.json, and its tensors one at a time."""

    def __init__(self, tuned: Tuned) -> None:
        base = tuned.base
        train = tuned.config.train
        has_new_rows = any(name.endswith(NEW_ROWS) for name in tuned.parameters)
        if base is None or base.model != tuned.model or has_new_rows:
            reason = "did not start from --init" if base is None else "has tokens or sublayers that its base lacks"
            raise InputError(f"{tuned.description} {reason}, so it is no adapter of a model; leave out --adapter")
        if tuned.model.mup_base_width:
            raise InputError(
                "the export of a muP model has rescaled weights, which no adapter fits; leave out --adapter"
            )
        if len(tuned.terms) > 1:
            raise InputError("a mean of adapters is no adapter of their rank; leave out --adapter or --average")
        self.tuned = tuned
        self.stored = adapter_tensors(tuned.config)
        self.shapes = {name: stored.shape for name, stored in self.stored.items()}
        modules = modules_of(tuned.model)
        adapted = [module for module in modules if f"{PREFIX}{module}.lora_A.weight" in self.stored]
        alpha = train.lora_alpha or 2.0 * train.lora_rank
        name, revision = (base.source, None) if Path(base.source).is_absolute() else split(base.source)
        self.config = {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if tuned.model.is_encoder_decoder else "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision,
            "r": train.lora_rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": train.lora_dropout,
            "target_modules": shortest_names(adapted, modules),
            "fan_in_fan_out": choose_family(tuned.model).transposed,
            "bias": "none",
            "inference_mode": True,
        }
        if parameters := [name for name, *_ in expert_adapters(Transformer(tuned.model, train=train))]:
            self.config["target_parameters"] = parameters

    def make(self, name: str) -> np.ndarray:
        parameters = [self.tuned.parameters[part] for part in self.stored[name].parts]
        return self.stored[name].make([self.tuned.read_unmerged(parameter, parameter.box) for parameter in parameters])


def read_adapter_config(folder: Path) -> Json:
    """Refuses, by name, what we would compute differently."""
    config = read_json(folder / ADAPTER_CONFIG)
    refused = [key for key in UNSUPPORTED if config.get(key)]
    with reading(folder / ADAPTER_CONFIG):
        for key, allowed in {"peft_type": ["LORA"], "init_lora_weights": PLAIN_STARTS}.items():
            if config.get(key, allowed[0]) not in allowed:
                refused.insert(0, key)
        if refused:
            raise InputError(f"{refused[0]} = {json.dumps(config[refused[0]])} is not supported, only plain LoRA")
    return config


def base_name(folder: Path) -> str:
    config = read_adapter_config(folder)
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise InputError(f"{folder / ADAPTER_CONFIG} does not name its base model in base_model_name_or_path")
    return f"{name}@{config['revision']}" if config.get("revision") and not Path(name).exists() else name


def survey(folder: Path, model: ModelConfig) -> tuple[Config, Places, Amendments]:
    """The settings that give a model these adapters, and where their tensors lie. The file decides the targets."""
    theirs = read_adapter_config(folder)
    tensors = Tensors(folder, PREFIX)
    adapters = {
        module: projections[0] if len(projections) == 1 else lora.shared_adapter(projections[0])
        for module, projections in modules_of(model).items()
    }
    targets = [ours for module, ours in adapters.items() if f"{module}.lora_A.weight" in tensors]
    with reading(folder):
        named = tuple(f".{name}" for name in theirs.get("target_parameters") or ())
        for (module, ours), (kind, names) in itertools.product(expert_modules(model).items(), EXPERT_KINDS.items()):
            adapters |= {f"{module}.{name}": f"{ours}.*.{name}" for name in names}
            targets += [f"{ours}.*.{name}" for name in names if f".{module}.{kind}_proj".endswith(named)]
        amendments = find_amendments(tensors, model, theirs)
        if not (targets or amendments.factors):
            raise InputError(f"no tensor adapts a projection of the base model; the first is {min(tensors.stored)}")
        rank = theirs.get("r", 8)
        alpha = theirs.get("lora_alpha", 8)
        if not alpha:
            raise InputError("lora_alpha = 0 is not supported: it turns the adapter off")
        settings = {
            "train.lora_rank": rank,
            "train.lora_alpha": alpha * math.sqrt(rank) if theirs.get("use_rslora") else alpha,
            "train.lora_dropout": theirs.get("lora_dropout", 0.0),
            "train.lora_targets": shortest_names(targets, adapters.values()),
        }
        config = changed(Config(model=model), settings)
        what = f"an adapter of this base model with this {ADAPTER_CONFIG}"
        expected = adapter_tensors(config) if targets else {}
        return config, find_places(tensors, expected, what, unused=amendments.names.__contains__), amendments


def use_of(folder: Path, model: ModelConfig, base: SavedModel, console: Console) -> tuple[Vocabulary, InferenceSpec]:
    """An adapter may bring new tokens, a chat template and settings. What it lacks is its base's."""
    vocabulary = base.vocabulary
    if has_tokenizer(folder):
        base_folder = base.folder if isinstance(base, Pretrained) else None
        vocabulary = read_tokenizer(folder, model.vocab_size, model.is_encoder_decoder, console, base_folder)
    spec = read_spec(folder, model, vocabulary) if (folder / GENERATION).exists() else base.spec
    own_template = template_of(vocabulary) if has_tokenizer(folder) else None
    stop_ids = tuple(sorted(vocabulary.stop_ids.union(spec.stop_ids)))
    return vocabulary, dataclasses.replace(spec, template=own_template or base.spec.template, stop_ids=stop_ids)


class PeftAdapter:
    """The trained part of a `Tuned` model. Opening it is collective."""

    step = None

    def __init__(self, comm: Communicator, name: str, folder: Path, base: SavedModel, console: Console) -> None:
        self.config, self.places, self.amendments = comm.ask_root(lambda: survey(folder, base.model))
        self.vocabulary, self.spec = comm.ask_root(lambda: use_of(folder, self.amendments.model, base, console))
        self.source = comm.ask_root(lambda: pinned(name, folder))
        self.description = f"the adapter {name} on {base.description}"
        self.model = base.model
        self.scale = lora.scale_of(self.config.train)
        for file in comm.ask_root(lambda: weight_files(folder)):
            wait_until_visible(comm, folder / file)
        with comm.together():
            self.tensors = Tensors(folder, PREFIX)

    @cached_property
    def digest(self) -> str:
        return self.tensors.digest()

    def read(self, parameter: Parameter, box: Box) -> np.ndarray:
        name, stored = self.places[parameter.name]
        return stored.read(partial(self.tensors.read, name), parameter.name, box)


def open_adapter(comm: Communicator, name: str, folder: Path, base: SavedModel, console: Console) -> SavedModel:
    """Collective."""
    adapter = PeftAdapter(comm, name, folder, base, console)
    adapted = Tuned(adapter, base) if adapter.places else base
    return Amended(adapted, adapter) if adapter.amendments.names else adapted
