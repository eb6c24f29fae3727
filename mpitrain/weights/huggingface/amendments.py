"""What a PEFT adapter may hold beside the factors of projections: whole tensors, and changes to the two tables."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from mpitrain.config import ModelConfig
from mpitrain.errors import InputError
from mpitrain.model import Parameter
from mpitrain.model.parameters import Box
from mpitrain.weights.huggingface.families import choose_family
from mpitrain.weights.huggingface.family import Json, Stored
from mpitrain.weights.huggingface.pretrained import Places
from mpitrain.weights.huggingface.tensors import Tensors
from mpitrain.weights.saved import SavedModel

EMBEDDING = "embedding.weight"
HEAD = "head.weight"
WRAPPERS = re.compile(r"\.(token_adapter|base_layer)(?=\.)")
"""PEFT's names for a module inside its own."""
INNER = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
"""The two halves of a saved module, which PEFT writes beside it if the vocabulary has grown."""


@dataclass(frozen=True)
class Amendments:
    """Each mapping is by our tensor's name, and gives names in the adapter's file."""

    model: ModelConfig
    """The base's, with any more rows, and untied if the adapter treats the two tables apart."""
    whole: Places
    factors: dict[str, tuple[str, str]]
    """A table's A and B. Those of the embedding are transposed."""
    rows: dict[str, tuple[list[int], str]]
    """The tokens whose rows are replaced, and those rows."""
    copies: frozenset[str]
    """Tensors that repeat another, as tied ones do."""

    @property
    def names(self) -> set[str]:
        """All that it accounts for in the file."""
        pairs = (name for pair in self.factors.values() for name in pair)
        wholes = (name for name, _ in self.whole.values())
        return {*pairs, *wholes, *(name for _, name in self.rows.values()), *self.copies}


def check_shape(tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
    if tensors.shape(name) != shape:
        raise InputError(f"{name} has the shape {tensors.shape(name)}, but the base model implies {shape}")


def find_amendments(tensors: Tensors, base: ModelConfig, config: Json) -> Amendments:
    family = choose_family(base)
    modules = {EMBEDDING: family.names["embedding"], HEAD: family.names["head"]}
    saved = {WRAPPERS.sub("", name): name for name in tensors.stored}
    table = saved.get(f"{modules[EMBEDDING]}.weight")
    model = dataclasses.replace(base, vocab_size=tensors.shape(table)[0] if table else base.vocab_size)

    rank = config.get("r", 8)
    factors = {}
    rows = {}
    for ours, module in modules.items():
        if ours == EMBEDDING:
            shapes = {"lora_embedding_A": (rank, model.vocab_size), "lora_embedding_B": (model.width, rank)}
        else:
            shapes = {"lora_A.weight": (rank, model.width), "lora_B.weight": (model.vocab_size, rank)}
        a, b = (f"{module}.{name}" for name in shapes)
        if a in tensors and b in tensors:
            factors[ours] = a, b
            for name, shape in zip((a, b), shapes.values(), strict=True):
                check_shape(tensors, name, shape)
        if delta := saved.get(f"{module}.trainable_tokens_delta"):
            tokens = config["trainable_token_indices"]
            if isinstance(tokens, dict):
                own = [ids for key, ids in tokens.items() if module.endswith(key)]
                tokens = (own or list(tokens.values()))[0]  # A tied head has the embedding's.
            check_shape(tensors, delta, (len(tokens), model.width))
            rows[ours] = tokens, delta

    copied = {ours for ours, module in modules.items() if module.endswith(tuple(config.get("modules_to_save") or ()))}
    if family.translates and EMBEDDING in {*copied, *factors, *rows}:
        raise InputError(f"it adapts {modules[EMBEDDING]} apart from its copies; only one embedding is supported")
    if (copied or factors) and not config.get("ensure_weight_tying"):
        model = dataclasses.replace(model, tied_embeddings=False)

    expected = family.tensors(dataclasses.replace(model, tied_embeddings=False))
    whole: Places = {}
    for theirs, stored in expected.items():
        if theirs in saved:
            check_shape(tensors, saved[theirs], stored.shape)
            whole |= dict.fromkeys(stored.parts, (saved[theirs], stored))
    copies = {saved[name] for name in family.embedding_copies if table and name in saved}
    if table and HEAD not in whole and base.tied_embeddings and EMBEDDING not in copied:
        whole[HEAD] = table, Stored({HEAD: tensors.shape(table)})
    if base.tied_embeddings and EMBEDDING in rows and HEAD not in copied:
        rows.setdefault(HEAD, rows[EMBEDDING])
    if model.vocab_size != base.vocab_size and not model.tied_embeddings and HEAD not in whole:
        raise InputError(f"{table} has more rows than the base model's, but the head for them is missing")
    same = frozenset(copy for copy in copies if table and tensors.equal(table, copy))
    repeated = {name for name in tensors.stored if INNER.search(name) and INNER.sub("", name) in saved}
    return Amendments(model, whole, factors, rows, same | repeated)


class AmendingAdapter(SavedModel, Protocol):
    tensors: Tensors
    amendments: Amendments
    scale: float


class Amended:
    """A model with an adapter's amendments. It counts as a whole model, so a fine-tune puts new adapters on it."""

    step = None

    def __init__(self, under: SavedModel, adapter: AmendingAdapter) -> None:
        """`under` is the base, with any adapted projections."""
        self.under = under
        self.adapter = adapter
        self.model = adapter.amendments.model
        self.vocabulary = adapter.vocabulary
        self.spec = adapter.spec
        self.description = adapter.description
        self.source = adapter.source

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.under.digest} {self.adapter.digest} {self.adapter.scale}".encode()).hexdigest()

    def read(self, parameter: Parameter, box: Box) -> np.ndarray:
        name = parameter.name
        amendments = self.adapter.amendments
        read = self.adapter.tensors.read
        if name in amendments.whole:
            theirs, stored = amendments.whole[name]
            values = stored.read(partial(read, theirs), name, box)
        elif name == HEAD and self.under.model.tied_embeddings:
            values = self.under.read(dataclasses.replace(parameter, name=EMBEDDING), box)
        else:
            values = self.under.read(parameter, box)
        if name in amendments.rows:
            tokens, theirs = amendments.rows[name]
            values = values.copy()
            for token, row in zip(tokens, read(theirs), strict=True):
                if box[0].start <= token < box[0].stop:
                    values[token - box[0].start] = row[box[1]]
        if name in amendments.factors:
            a, b = (read(theirs).astype(np.float64) for theirs in amendments.factors[name])
            left, right = (a.T, b.T) if name == EMBEDDING else (b, a)
            values = values + self.adapter.scale * left[box[0]] @ right[:, box[1]]
        return values
