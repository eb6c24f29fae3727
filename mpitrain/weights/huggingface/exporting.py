"""Writes a model as a folder that stock Transformers loads."""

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
from mpitrain.storage import write_whole, writing
from mpitrain.storage.publish import discard, draft_of, publish
from mpitrain.weights.huggingface.families import FAMILIES
from mpitrain.weights.huggingface.family import Family, Json
from mpitrain.weights.huggingface.folder import CONFIG, GENERATION, SMALL_FILES, WEIGHTS, WINDOW, json_bytes
from mpitrain.weights.huggingface.tensors import METADATA, open_safetensors, write_tensors
from mpitrain.weights.huggingface.tokenizer import tokenizer_files
from mpitrain.weights.saved import SavedModel

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

LONGEST_TRANSLATION = 512


def restated(family: Family, model: ModelConfig) -> ModelConfig:
    """The same function in settings nearer to the family's. `Weights` makes the tensors that this adds."""
    lacks = family.lacks(model)
    if lacks.get("biases"):
        model = dataclasses.replace(model, biases=True)
    if lacks.get("positions") == "learned" and model.positions == "sinusoidal":
        model = dataclasses.replace(model, positions="learned")
    if "scale_embeddings" in lacks:
        model = dataclasses.replace(model, scale_embeddings=False, tied_embeddings=False)
    return dataclasses.replace(model, head_bias=model.head_bias or "head.bias" in family.names)


def choose_family(model: ModelConfig) -> Family:
    fitting = (family for family in FAMILIES if family.translates == (model.encoder_layers > 0))
    family = min(fitting, key=lambda family: len(family.lacks(restated(family, model))))
    if lacks := family.lacks(restated(family, model)):
        has = " and ".join(f"model.{key} = {str(getattr(model, key)).lower()}" for key in lacks)
        needs = " and ".join(str(value).lower() for value in lacks.values())
        raise InputError(
            f"no family of Transformers can express this model: it has {has}, where the nearest, "
            f"{family.architecture}, needs {needs}. Train with those settings to export."
        )
    return family


class Weights:
    """Makes the tensors of the file, one at a time."""

    def __init__(self, saved: SavedModel, family: Family, model: ModelConfig) -> None:
        self.saved, self.model = saved, model
        buckets = (bucket for unit in Transformer(saved.model).units for bucket in unit.buckets)
        self.parameters = {parameter.name: parameter for bucket in buckets for parameter in bucket.parameters}
        self.stored = family.tensors(model)
        if not model.tied_embeddings:  # then Transformers does not tie the two stacks' embeddings either
            self.stored |= dict.fromkeys(family.embedding_copies, self.stored[family.names["embedding"] + ".weight"])
        self.shapes = {name: stored.shape for name, stored in self.stored.items()}
        self.shapes |= dict.fromkeys(family.sinusoid_tables, (model.context, model.width))

    def make(self, name: str) -> np.ndarray:
        if name not in self.stored:
            return sinusoids(self.model.context, self.model.width)
        parts = [self._ours(*part) for part in self.stored[name].parts.items()]
        stacked = np.concatenate(parts) if parts[1:] else parts[0]
        return stacked.T if self.stored[name].transposed else stacked

    def _ours(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self.parameters and name != "head.weight":
            return (
                np.zeros(shape)
                if name.endswith(".bias")
                else sinusoids(self.model.context, self.model.width, self.saved.model.sinusoids)
            )
        parameter = self.parameters.get(name, self.parameters["embedding.weight"])
        values = self.saved.read(parameter, parameter.box)
        scaled = name == "embedding.weight" and self.saved.model.scale_embeddings != self.model.scale_embeddings
        return values * self.model.width**0.5 if scaled else values


def small_files(
    saved: SavedModel, family: Family, model: ModelConfig, training: TrainConfig | None
) -> dict[str, bytes]:
    vocabulary = saved.vocabulary
    files, marks = tokenizer_files(vocabulary, model)
    config = family.write_config(model) | marks | {"dtype": "float32"}
    if training:
        config |= {key: getattr(training, setting) for key, setting in family.dropouts.items()}
    generation: Json = {key: value for key, value in marks.items() if value is not None}
    if unwanted := [*vocabulary.banned_ids, *range(vocabulary.size, model.vocab_size)]:
        generation["suppress_tokens"] = unwanted
    if family.translates:
        config |= {"is_encoder_decoder": True, "forced_eos_token_id": None}
        generation["max_length"] = min(model.context, LONGEST_TRANSLATION)
        generation["begin_suppress_tokens"] = [vocabulary.end_id]
    elif saved.window < model.context:
        config[WINDOW] = saved.window
    return files | {CONFIG: json_bytes(config), GENERATION: json_bytes(generation)}


def check_replaceable(out: Path) -> None:
    """Only an empty folder is, or an earlier export that has gained no file and whose weights are still ours."""
    if not out.exists():
        return
    if out.samefile(os.curdir):
        raise InputError(f"{out} is the current folder; name a new one with --out")
    names = set(os.listdir(out))
    with contextlib.suppress(InputError):
        if not names or (names <= {WEIGHTS, *SMALL_FILES} and open_safetensors(out / WEIGHTS).metadata() == METADATA):
            return
    foreign = min(names - {WEIGHTS, *SMALL_FILES} or names & {WEIGHTS} or names)
    raise InputError(f"{out} holds files that export did not write, such as {foreign}; name a new folder with --out")


def write_folder(out: Path, files: dict[str, bytes], weights: Weights) -> None:
    check_replaceable(out)
    draft, earlier = draft_of(out), draft_of(out)
    try:
        draft.mkdir()
        write_tensors(draft / WEIGHTS, weights.shapes, weights.make)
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


def export(
    comm: Communicator, saved: SavedModel, out: str | Path, console: Console, training: TrainConfig | None = None
) -> None:
    """Collective; rank 0 writes. The folder appears whole or not at all. `training` gives the dropout rates."""
    family = choose_family(saved.model)
    model = restated(family, saved.model)
    model = dataclasses.replace(model, context=max(model.context, saved.window))

    def write() -> None:
        files = small_files(saved, family, model, training)
        with comm.busy(f"writing {out}"), writing(out):
            write_folder(Path(os.path.realpath(out)), files, Weights(saved, family, model))

    comm.on_root(write)
    console.say(f"wrote {out}, a {family.architecture}")
