"""LoRA adapters in PEFT's format, read and written without PEFT."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.config import Config, ModelConfig, changed
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.model import Parameter, Transformer, lora
from mpitrain.model.parameters import Box
from mpitrain.model.spec import NEW_ROWS
from mpitrain.storage import wait_until_visible
from mpitrain.weights.huggingface.families import choose_family
from mpitrain.weights.huggingface.family import Json, Stored
from mpitrain.weights.huggingface.folder import ADAPTER_CONFIG, has_tokenizer, read_json, reading, weight_files
from mpitrain.weights.huggingface.hub import pinned, split
from mpitrain.weights.huggingface.pretrained import Places, Pretrained, find_places
from mpitrain.weights.huggingface.tensors import Tensors
from mpitrain.weights.huggingface.tokenizer import read_tokenizer
from mpitrain.weights.saved import SavedModel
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
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
"""Keys that make PEFT compute something else than W + alpha / r B A, unless they are empty or false."""
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of init_lora_weights change the base model's weights too."""


def modules_of(model: ModelConfig) -> dict[str, list[str]]:
    """Our projections, by the name of Transformers' module that holds them."""
    family = choose_family(model)
    modules: dict[str, list[str]] = {}
    for name, parameter in Transformer(model).parameters.items():
        if parameter.is_projection:
            projection = name.removesuffix(".weight")
            modules.setdefault(family.module(model, projection), []).append(projection)
    return modules


def adapter_tensors(config: Config) -> dict[str, Stored]:
    """By PEFT's names."""
    factors = lora.factors(Transformer(config.model, train=config.train).parameters)
    tensors = {}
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

    def make(self, name: str) -> np.ndarray:
        parameters = [self.tuned.parameters[part] for part in self.stored[name].parts]
        return self.stored[name].make([self.tuned.read_unmerged(parameter, parameter.box) for parameter in parameters])


def read_adapter_config(folder: Path) -> Json:
    """Refuses, by name, what we would compute differently."""
    config = read_json(folder / ADAPTER_CONFIG)
    refused = [key for key in UNSUPPORTED if config.get(key)]
    with reading(folder / ADAPTER_CONFIG):
        for key, allowed in {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": PLAIN_STARTS}.items():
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


def survey(folder: Path, model: ModelConfig) -> tuple[Config, Places]:
    """The settings that give a model these adapters, and where their tensors lie. The file decides the targets."""
    theirs = read_adapter_config(folder)
    tensors = Tensors(folder, PREFIX)
    adapters = {
        module: projections[0] if len(projections) == 1 else f"{projections[0].rpartition('.')[0]}.{lora.QKV}"
        for module, projections in modules_of(model).items()
    }
    targets = [ours for module, ours in adapters.items() if f"{module}.lora_A.weight" in tensors]
    with reading(folder):
        if not targets:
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
        what = f"an adapter of this base model's projections with this {ADAPTER_CONFIG}"
        return config, find_places(tensors, adapter_tensors(config), what, unused=lambda name: False)


class PeftAdapter:
    """The trained part of a `Tuned` model. Opening it is collective."""

    step = None

    def __init__(self, comm: Communicator, name: str, folder: Path, base: SavedModel, console: Console) -> None:
        def look() -> tuple:
            vocabulary = base.vocabulary
            if has_tokenizer(folder):  # it may bring a chat template that the base lacks
                base_folder = base.folder if isinstance(base, Pretrained) else None
                vocabulary = read_tokenizer(folder, base.model, console, base_folder)
            return *survey(folder, base.model), vocabulary, pinned(name, folder), weight_files(folder)

        self.config, self._places, self.vocabulary, self.source, files = comm.on_root(look, bounded=True)
        self.description = f"the adapter {name} on {base.description}"
        self.model = base.model
        self.spec = base.spec
        for file in files:
            wait_until_visible(comm, folder / file)
        with comm.together():
            self._tensors = Tensors(folder, PREFIX)

    @cached_property
    def digest(self) -> str:
        return self._tensors.digest()

    def read(self, parameter: Parameter, box: Box) -> np.ndarray:
        name, stored = self._places[parameter.name]
        return stored.read(partial(self._tensors.read, name), parameter.name, box)
