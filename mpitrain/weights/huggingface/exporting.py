"""Writes a model as a folder that stock Transformers loads, or its adapters as one that PEFT loads."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.model.positions import sinusoids
from mpitrain.system.files import discard, draft_of, publish, write_whole, writing
from mpitrain.weights.huggingface.adapters import AdapterWeights
from mpitrain.weights.huggingface.families import choose_family, restated
from mpitrain.weights.huggingface.family import Family
from mpitrain.weights.huggingface.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    SMALL_FILES,
    WEIGHTS,
    json_bytes,
)
from mpitrain.weights.huggingface.generation import generation_config, own_keys
from mpitrain.weights.huggingface.pretrained import Pretrained
from mpitrain.weights.huggingface.tensors import METADATA, open_safetensors, write_tensors
from mpitrain.weights.huggingface.tokenizer import tokenizer_files
from mpitrain.weights.saved import SavedModel
from mpitrain.weights.tuned import Tuned

if TYPE_CHECKING:
    from mpitrain.comm import Communicator


class Weights:
    """Makes the tensors of the file, one at a time."""

    def __init__(self, saved: SavedModel, family: Family, model: ModelConfig) -> None:
        self.saved = saved
        self.model = model
        self.parameters = Transformer(saved.model).parameters
        self.stored = family.tensors(model)
        if not model.tied_embeddings:  # then Transformers does not tie the two stacks' embeddings either
            self.stored |= dict.fromkeys(family.embedding_copies, self.stored[family.names["embedding"] + ".weight"])
        self.shapes = {name: stored.shape for name, stored in self.stored.items()}
        self.shapes |= dict.fromkeys(family.sinusoid_tables, (model.context, model.width))

    def make(self, name: str) -> np.ndarray:
        if name not in self.stored:
            return sinusoids(self.model.context, self.model)
        stored = self.stored[name]
        return stored.make([self._ours(part, shape) for part, shape in stored.parts.items()])

    def _ours(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """One of our tensors, or one that `restated` has added."""
        if name not in self.parameters and name.endswith(".bias"):
            return np.zeros(shape)
        if name not in self.parameters and name.endswith(".positions.weight"):
            return sinusoids(self.model.context, self.model)
        parameter = self.parameters.get(name, self.parameters["embedding.weight"])
        values = self.saved.read(parameter, parameter.box)
        scaled = name == "embedding.weight" and self.saved.model.scale_embeddings != self.model.scale_embeddings
        return values * self.model.width**0.5 if scaled else values


def small_files(
    saved: SavedModel, family: Family, model: ModelConfig, training: TrainConfig | None
) -> dict[str, bytes]:
    files, marks = tokenizer_files(saved.vocabulary, model)
    config = family.write_config(model)
    if config.get("pad_token_id", marks["pad_token_id"]) != marks["pad_token_id"]:
        raise InputError(f"{family.architecture} needs model.first_sinusoid to be the padding token's id + 1")
    config |= marks | {"dtype": "float32"}
    if training:
        config |= {key: getattr(training, setting) for key, setting in family.dropouts.items()}
    if family.translates:
        config |= {"is_encoder_decoder": True, "forced_eos_token_id": None}
    generation = generation_config(saved.spec, saved.vocabulary, model, marks)
    return files | {CONFIG: json_bytes(config | own_keys(saved.spec, model)), GENERATION: json_bytes(generation)}


def check_replaceable(out: Path) -> None:
    """Only an empty folder is, or an earlier export that has gained no file and whose weights are still ours."""
    if not out.exists():
        return
    if out.samefile(os.curdir):
        raise InputError(f"{out} is the current folder; name a new one with --out")
    names = set(os.listdir(out))
    weights = names & {WEIGHTS, ADAPTER_WEIGHTS}
    foreign = names - weights - set(SMALL_FILES)
    with contextlib.suppress(InputError):
        ours = weights and not foreign and all(open_safetensors(out / name).metadata() == METADATA for name in weights)
        if ours or not names:
            return
    example = min(foreign or weights or names)
    raise InputError(f"{out} holds files that export did not write, such as {example}; name a new folder with --out")


def write_folder(out: Path, files: dict[str, bytes], weights_file: str, weights: Weights | AdapterWeights) -> None:
    check_replaceable(out)
    draft = draft_of(out)
    earlier = draft_of(out)
    try:
        draft.mkdir()
        write_tensors(draft / weights_file, weights.shapes, weights.make)
        for name, data in files.items():
            write_whole(draft / name, data)
        check_replaceable(out)
        if out.exists():
            out.rename(earlier)
        publish(draft, out)
    finally:
        if earlier.exists() and not out.exists():
            earlier.rename(out)
        discard(draft)
        discard(earlier)


def refuse_base(saved: SavedModel, out: str | Path) -> None:
    if isinstance(saved, Tuned) and saved.base and os.path.realpath(saved.base.source) == os.path.realpath(out):
        raise InputError(f"{out} is the base model, which {saved.description} needs; name a new folder with --out")


def export(
    comm: Communicator, saved: SavedModel, out: str | Path, console: Console, training: TrainConfig | None = None
) -> None:
    """Collective; rank 0 writes. The folder appears whole or not at all. `training` gives the dropout rates."""
    family = choose_family(saved.model)
    model = restated(family, saved.model)
    model = dataclasses.replace(model, context=max(model.context, saved.spec.window))

    def write() -> None:
        refuse_base(saved, out)
        files = small_files(saved, family, model, training)
        with writing(out):
            write_folder(Path(os.path.realpath(out)), files, WEIGHTS, Weights(saved, family, model))

    comm.on_root(write, bounded=True)
    console.say(f"wrote {out}, a {family.architecture}")


def export_adapter(comm: Communicator, saved: SavedModel, out: str | Path, console: Console) -> None:
    """Collective. Writes a LoRA run's adapters alone, as PEFT does."""
    if not isinstance(saved, Tuned) or not saved.factors:
        raise InputError(f"--adapter needs a model that was trained with --lora, and {saved.description} was not")
    weights = AdapterWeights(saved)

    def write() -> None:
        refuse_base(saved, out)
        files, marks = tokenizer_files(saved.vocabulary, saved.model)
        files[GENERATION] = json_bytes(generation_config(saved.spec, saved.vocabulary, saved.model, marks))
        files[ADAPTER_CONFIG] = json_bytes(weights.config)
        with writing(out):
            write_folder(Path(os.path.realpath(out)), files, ADAPTER_WEIGHTS, weights)

    comm.on_root(write, bounded=True)
    console.say(f"wrote {out}, a PEFT adapter for {weights.config['base_model_name_or_path']}")
    if not isinstance(saved.base, Pretrained):
        console.say("Transformers cannot read that base model: export it too, and give its folder to PEFT.")
