"""A Hugging Face model as a `SavedModel`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpitrain.config import ModelConfig
from mpitrain.console import Console
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.model import Parameter
from mpitrain.model.parameters import Box
from mpitrain.model.positions import sinusoids
from mpitrain.storage import wait_until_visible
from mpitrain.weights.huggingface.families import family_of
from mpitrain.weights.huggingface.family import Family, Stored
from mpitrain.weights.huggingface.folder import CONFIG, read_config, read_model, reading, weight_files
from mpitrain.weights.huggingface.generation import read_spec
from mpitrain.weights.huggingface.hub import Need, locate, pinned
from mpitrain.weights.huggingface.tensors import Tensors
from mpitrain.weights.huggingface.tokenizer import read_tokenizer
from mpitrain.weights.spec import InferenceSpec

if TYPE_CHECKING:
    from mpitrain.comm import Communicator

HEAD = "lm_head.weight"
BFLOAT16_ROUNDING = 2.0**-8


Places = dict[str, tuple[str, Stored]]
"""For each of our tensors, the name and form of the stored one that holds it."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """What rank 0 finds out about a folder, and tells the others."""

    name: str
    source: str
    folder: Path
    files: list[str]
    prefix: str
    model: ModelConfig
    vocabulary: Vocabulary
    spec: InferenceSpec
    places: Places


class Pretrained:
    step = None

    def __init__(self, contents: Contents) -> None:
        self.description = contents.name
        self.source = contents.source
        self.folder = contents.folder
        self.model = contents.model
        self.vocabulary = contents.vocabulary
        self.spec = contents.spec
        self._places = contents.places
        self._tensors = Tensors(contents.folder, contents.prefix)

    @cached_property
    def digest(self) -> str:
        return self._tensors.digest()

    def read(self, parameter: Parameter, box: Box) -> np.ndarray:
        name, stored = self._places[parameter.name]
        return stored.read(partial(self._tensors.read, name), parameter.name, box)


def find_embedding(family: Family, tensors: Tensors) -> str:
    """A file may hold a tied table under any of its names, or under all."""
    usual = family.names["embedding"] + ".weight"
    copies = [name for name in (usual, *family.embedding_copies) if name in tensors]
    for copy in copies:
        if not tensors.equal(copies[0], copy):
            raise InputError(f"{copy} differs from {copies[0]}; only one shared embedding is supported")
    return copies[0] if copies else HEAD if HEAD in tensors else usual


def as_stored(family: Family, model: ModelConfig, tensors: Tensors, embedding: str) -> ModelConfig:
    """Where the weights say more than config.json, they decide, as they do in Transformers."""
    tied = model.tied_embeddings
    bias = family.names.get("head.bias", "")
    if tied and HEAD in tensors:
        tied = tensors.equal(embedding, HEAD)
    for name in family.sinusoid_tables:
        if name in tensors:
            table = tensors.read(name)
            if not np.allclose(table, sinusoids(len(table), model), rtol=0, atol=BFLOAT16_ROUNDING):
                raise InputError(f"{name} is not the usual table of sinusoids, and no other is supported")
    return dataclasses.replace(
        model, tied_embeddings=tied, head_bias=bias in tensors and bool(tensors.read(bias).any())
    )


def find_places(tensors: Tensors, expected: dict[str, Stored], what: str, unused: Callable[[str], bool]) -> Places:
    """Every expected tensor must be in the files, and every tensor of the files must have a use."""
    for name, stored in expected.items():
        if name not in tensors:
            raise InputError(f"the weights lack {name}, which {what} has")
        if tensors.shape(name) != stored.shape:
            raise InputError(f"{name} has the shape {tensors.shape(name)}, but {what} implies {stored.shape}")
    for name in sorted(tensors.stored.keys() - {name.removeprefix(tensors.prefix) for name in expected}):
        if not unused(name):
            raise InputError(f"the weights hold {name}, which {what} has not")
    return {part: (name, stored) for name, stored in expected.items() for part in stored.parts}


def survey(name: str, folder: Path, console: Console) -> Contents:
    model = read_model(folder)
    config = read_config(folder)
    family = family_of(config)
    tensors = Tensors(folder, family.prefix)
    if model.experts and family.in_memory().module(model, "decoder.0.feed_forward.experts.0.up") in tensors:
        family = family.in_memory()
    usual = family.names["embedding"] + ".weight"
    known = (usual, HEAD, family.names.get("head.bias", ""), *family.embedding_copies, *family.sinusoid_tables)
    checked = {known_name.removeprefix(family.prefix) for known_name in known}

    def unused(stored_name: str) -> bool:
        return stored_name in checked or bool(family.unused and re.search(family.unused, stored_name))

    with reading(folder):
        embedding = find_embedding(family, tensors)
        model = as_stored(family, model, tensors, embedding)
        expected = family.tensors(model)
        if embedding in expected and embedding != usual:
            raise InputError(f"the weights lack {usual}, which a {family.architecture} with its own head has")
        expected[embedding] = expected.pop(usual)
        places = find_places(tensors, expected, f"a {family.architecture} with this {CONFIG}", unused)
    vocabulary = read_tokenizer(folder, model.vocab_size, model.is_encoder_decoder, console)
    return Contents(
        name=name,
        source=pinned(name, folder),
        folder=folder,
        files=weight_files(folder),
        prefix=family.prefix,
        model=model,
        vocabulary=vocabulary,
        spec=read_spec(folder, model, vocabulary),
        places=places,
    )


def fetch(comm: Communicator, name: str, console: Console, need: Need = "weights") -> Path:
    """Collective. Rank 0 finds the folder, or downloads it."""

    def on_root() -> Path:
        with comm.busy(f"fetching {name}"):
            return locate(name, console, need)

    return comm.on_root(on_root)


def open_pretrained(comm: Communicator, name: str, console: Console, folder: Path | None = None) -> Pretrained:
    """Collective. Rank 0 checks the folder; each rank then reads only the boxes that it asks for.

    `folder` is what `fetch` gave for the name, if it has been called.
    """
    contents = comm.ask_root(partial(survey, name, folder or fetch(comm, name, console), console))
    for file in contents.files:
        wait_until_visible(comm, contents.folder / file)
    with comm.together():
        return Pretrained(contents)
