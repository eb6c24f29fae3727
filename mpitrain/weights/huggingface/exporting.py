"""Writes a model as a folder that stock Transformers loads, or its adapters as one that PEFT loads."""

from __future__ import annotations

import dataclasses
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.config import ModelConfig, TrainConfig
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.model import Transformer, mup
from mpitrain.model.positions import sinusoids
from mpitrain.system import outputs
from mpitrain.system.files import discard, draft_of, publish, write_whole, writing
from mpitrain.weights.average import Averaged
from mpitrain.weights.huggingface.adapters import AdapterWeights
from mpitrain.weights.huggingface.amendments import Amended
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
from mpitrain.weights.huggingface.tensors import METADATA, number_type, open_safetensors, write_tensors
from mpitrain.weights.huggingface.tokenizer import tokenizer_files
from mpitrain.weights.saved import SavedModel
from mpitrain.weights.tuned import Tuned

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

EXACT = "float32"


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
        values = self.saved.read(parameter, parameter.box) * mup.folded_factor(self.saved.model, name)
        scaled = name == "embedding.weight" and self.saved.model.scale_embeddings != self.model.scale_embeddings
        return values * self.model.width**0.5 if scaled else values


class Rounding:
    """Rounds tensors as they are written, and measures the error against what training changed."""

    def __init__(self, weights: Weights | AdapterWeights, dtype: str, start: Weights | None) -> None:
        self.weights = weights
        self.dtype = dtype
        self.start = start
        self.error = 0.0
        self.change = 0.0
        """Both are sums of squares."""

    def make(self, name: str) -> np.ndarray:
        values = self.weights.make(name)
        if self.dtype == EXACT:
            return values
        with np.errstate(over="ignore"):
            rounded = values.astype(number_type(self.dtype))
        error = float(np.square(rounded.astype(np.float64) - values).sum())
        if not math.isfinite(error):
            raise InputError(f"{name} has values too large for {self.dtype}; take another --dtype")
        if self.start is None or self.start.shapes.get(name) == self.weights.shapes[name]:
            self.error += error
            self.change += float(np.square(values - (self.start.make(name) if self.start else 0.0)).sum())
        return rounded

    def __str__(self) -> str:
        share = f"{100 * math.sqrt(self.error / self.change):.3g}%" if self.change else "all"
        lost = "the change from the starting model" if self.start else "the weights"
        return f"Rounding to {self.dtype} lost {share} of {lost}, by norm."


def small_files(
    saved: SavedModel, family: Family, model: ModelConfig, training: TrainConfig | None, dtype: str
) -> dict[str, bytes]:
    files, marks = tokenizer_files(saved.vocabulary, saved.spec, model)
    config = family.write_config(model)
    if config.get("pad_token_id", marks["pad_token_id"]) != marks["pad_token_id"]:
        raise InputError(f"{family.architecture} needs model.first_sinusoid to be the padding token's id + 1")
    config |= marks | {"dtype": dtype}
    if training:
        config |= {key: getattr(training, setting) for key, setting in family.dropouts.items()}
    if family.translates:
        config |= {"is_encoder_decoder": True, "forced_eos_token_id": None}
    generation = generation_config(saved.spec, saved.vocabulary, model, marks)
    return files | {CONFIG: json_bytes(config | own_keys(saved.spec, model)), GENERATION: json_bytes(generation)}


def sources_of(saved: SavedModel) -> list[str]:
    """The names of all that a model is read from."""
    if isinstance(saved, Tuned):
        return [*(term.source for term in saved.terms), *(sources_of(saved.base) if saved.base else ())]
    if isinstance(saved, Amended):
        return [saved.source, *sources_of(saved.under)]
    return [one.source for one in saved.checkpoints] if isinstance(saved, Averaged) else [saved.source]


def exported_digest(out: Path) -> str | None:
    """None unless the folder is an export that has gained no file, and whose weights are still ours."""
    names = set(os.listdir(out)) - set(SMALL_FILES)
    if names not in ({WEIGHTS}, {ADAPTER_WEIGHTS}):
        return None
    metadata = open_safetensors(out / names.pop()).metadata() or {}
    return metadata.get("model", "") if metadata.items() >= METADATA.items() else None


EXPORT = outputs.OutputKind("export as mpitrain wrote it", lambda out: exported_digest(out) is not None, is_folder=True)


@dataclasses.dataclass(frozen=True)
class Draft:
    """All of an export, before it is written."""

    sources: list[str]
    files: dict[str, bytes]
    weights_file: str
    rounding: Rounding
    digest: str

    def check(self, out: Path, overwrite: bool) -> int:
        """Returns the permissions to withhold."""
        if any(os.path.realpath(source) == os.path.realpath(out) for source in self.sources):
            raise InputError(f"{out} is the model itself, or the base model that it needs; give another --out")
        if out.exists() and out.samefile(os.curdir):
            raise InputError(f"{out} is the current folder; name a new one with --out")
        withheld = outputs.check(out, EXPORT, [*self.sources, out])
        if out.exists() and os.listdir(out) and not (overwrite or self.is_in(out)):
            raise InputError(f"{out} holds another export. Give another --out, or --overwrite to replace it.")
        return withheld

    def is_in(self, out: Path) -> bool:
        files = {name: (out / name).read_bytes() for name in os.listdir(out) if name in SMALL_FILES}
        return (exported_digest(out), files) == (self.digest, self.files)

    def write(self, out: Path, overwrite: bool) -> None:
        """The folder appears whole or not at all."""
        with writing(out), outputs.withholding(withheld := self.check(out, overwrite)):
            final = Path(os.path.realpath(out))
            draft = draft_of(final)
            earlier = draft_of(final)
            try:
                draft.mkdir()
                if final.exists():
                    draft.chmod(final.stat().st_mode & ~withheld)
                shapes = self.rounding.weights.shapes
                write_tensors(draft / self.weights_file, shapes, self.rounding.make, self.rounding.dtype, self.digest)
                for name, data in self.files.items():
                    write_whole(draft / name, data)
                self.check(out, overwrite)  # Something else may have taken the name by now.
                if final.exists():
                    final.rename(earlier)
                publish(draft, final)
            finally:
                if earlier.exists() and not final.exists():
                    earlier.rename(final)
                discard(draft)
                discard(earlier)


def advice(saved: SavedModel) -> str | None:
    """What Transformers cannot do by itself."""
    if len(saved.spec.directions) > 1:
        return f"It was trained in {len(saved.spec.directions)} directions, so in Transformers each call must name one."
    direction = saved.spec.only_direction
    code = f"{direction.target_lang} " if saved.vocabulary.kind == "marian" and direction.target_lang else ""
    return f"In Transformers, begin each source with {code + direction.prefix!r}." if code or direction.prefix else None


def write_export(
    saved: SavedModel, out: Path, files: dict[str, bytes], rounding: Rounding, overwrite: bool, console: Console
) -> None:
    weights_file = WEIGHTS if isinstance(rounding.weights, Weights) else ADAPTER_WEIGHTS
    Draft(sources_of(saved), files, weights_file, rounding, f"{saved.digest} {rounding.dtype}").write(out, overwrite)
    if rounding.error:
        console.say(str(rounding))
    if words := advice(saved):
        console.say(words)


def export(
    comm: Communicator,
    saved: SavedModel,
    out: str | Path,
    console: Console,
    training: TrainConfig | None = None,
    *,
    dtype: str = EXACT,
    start: SavedModel | None = None,
    overwrite: bool = False,
) -> None:
    """Collective; rank 0 writes. `training` gives the dropout rates, and `start` is what the training began from."""
    model = dataclasses.replace(saved.model, mup_base_width=0)  # `Weights` folds its factors in.
    family = choose_family(model)
    model = restated(family, model)
    model = dataclasses.replace(model, context=max(model.context, saved.spec.window))

    def write() -> None:
        before = None
        if start:
            before = Weights(start, family, dataclasses.replace(model, vocab_size=start.model.vocab_size))
        rounding = Rounding(Weights(saved, family, model), dtype, before)
        write_export(saved, Path(out), small_files(saved, family, model, training, dtype), rounding, overwrite, console)

    comm.ask_root(write)
    console.say(f"wrote {out}, a {family.architecture}")


def export_adapter(
    comm: Communicator,
    saved: SavedModel,
    out: str | Path,
    console: Console,
    *,
    dtype: str = EXACT,
    overwrite: bool = False,
) -> None:
    """Collective. Writes a LoRA run's adapters alone, as PEFT does."""
    if not isinstance(saved, Tuned) or not saved.factors:
        raise InputError(f"--adapter needs a model that was trained with --lora, and {saved.description} was not")
    weights = AdapterWeights(saved)

    def write() -> None:
        files, marks = tokenizer_files(saved.vocabulary, saved.spec, saved.model)
        generation = generation_config(saved.spec, saved.vocabulary, saved.model, marks)
        files[GENERATION] = json_bytes(generation | own_keys(saved.spec, saved.model))
        files[ADAPTER_CONFIG] = json_bytes(weights.config)
        write_export(saved, Path(out), files, Rounding(weights, dtype, None), overwrite, console)

    comm.ask_root(write)
    console.say(f"wrote {out}, a PEFT adapter for {weights.config['base_model_name_or_path']}")
    if not isinstance(saved.base, Pretrained):
        console.say("Transformers cannot read that base model: export it too, and give its folder to PEFT.")
