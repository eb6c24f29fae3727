"""Finds out what a MODEL argument names, and opens it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from mpitrain.comm import Communicator
from mpitrain.config import ModelConfig
from mpitrain.console import Console
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.run.files import BASE, FOLDER
from mpitrain.weights.average import open_average
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.choosing import open_checkpoint, split_step
from mpitrain.weights.huggingface import adapters
from mpitrain.weights.huggingface.family import QuantisedError
from mpitrain.weights.huggingface.folder import ADAPTER_CONFIG, CONFIG, has_tokenizer, is_adapter, read_model
from mpitrain.weights.huggingface.pretrained import fetch, open_pretrained
from mpitrain.weights.huggingface.tokenizer import read_tokenizer_alone
from mpitrain.weights.saved import SavedModel
from mpitrain.weights.tuned import Tuned

Name = str | os.PathLike[str]
MOST_BASES = 8
"""A base may have a base of its own, but a longer chain is taken for a circle."""


class BaseRecord(TypedDict):
    """What a checkpoint says of another model that its run needs, such as the one with its frozen weights."""

    source: str
    digest: str


def is_ours(name: Name) -> bool:
    path, _ = split_step(name)
    if not path.exists():
        return path.suffix == ".h5"
    return not any((path / config).exists() for config in (CONFIG, ADAPTER_CONFIG))


def is_run(name: Name) -> bool:
    """Whether the name leaves a choice of checkpoints."""
    return os.path.isdir(name) and is_ours(name)


def open_model(
    comm: Communicator,
    name: Name,
    console: Console,
    average: int | None = None,
    best: bool = False,
    last: bool = False,
    depth: int = 0,
) -> SavedModel:
    """A run, RUN@STEP, a checkpoint file, or the folder or name of a Hugging Face model or an adapter. Collective."""
    if depth > MOST_BASES:
        raise InputError(f"{name} is its own base, or lies more than {MOST_BASES} bases deep")
    flags = [flag for flag, given in (("--best", best), ("--last", last), ("--average", average is not None)) if given]
    if len(flags) > 1:
        raise InputError(f"give {flags[0]} or {flags[1]}, not both")
    if flags and not comm.ask_root(lambda: is_run(name)):
        raise InputError(f"{flags[0]} needs a run folder, and {name} is not one")
    if average is not None:
        mean = open_average(comm, name, average, console)
        newest = mean.checkpoints[-1]
        return Tuned(mean, base_of(comm, newest, console), mean.checkpoints) if is_partial(newest) else mean
    if comm.ask_root(lambda: is_ours(name)):
        checkpoint = open_checkpoint(Path(name), comm, "best" if best else "last" if last else "best if validated")
        if is_partial(checkpoint):
            return Tuned(checkpoint, base_of(comm, checkpoint, console, depth=depth))
        return checkpoint

    name = os.fspath(name)
    folder = fetch(comm, name, console)
    if not comm.ask_root(lambda: is_adapter(folder)):
        return open_pretrained(comm, name, console, folder)
    base_name = comm.ask_root(lambda: adapters.base_name(folder))
    try:
        base = open_model(comm, base_name, console, depth=depth + 1)
    except InputError as error:
        where = f"base_model_name_or_path in {folder / ADAPTER_CONFIG}"
        cure = ". The unquantised original will do: name it there" if isinstance(error, QuantisedError) else ""
        raise InputError(f"the adapter {name} needs its base model {base_name} ({where}): {error}{cure}") from None
    return adapters.open_adapter(comm, name, folder, base, console)


def open_shape(comm: Communicator, name: Name, console: Console) -> ModelConfig:
    """A model's settings. Of a Hugging Face model it needs only config.json. Collective."""
    if comm.ask_root(lambda: is_ours(name)):
        return open_checkpoint(Path(name), comm).model
    folder = fetch(comm, os.fspath(name), console, need="shape")
    if comm.ask_root(lambda: is_adapter(folder)):
        return open_model(comm, name, console).model
    return comm.ask_root(lambda: read_model(folder))


def open_vocabulary(comm: Communicator, name: Name, console: Console) -> tuple[Vocabulary, int | None, bool]:
    """A model's vocabulary and context, and whether it translates. It needs no weights. Collective."""
    if comm.ask_root(lambda: is_ours(name) and not has_tokenizer(Path(name))):
        checkpoint = open_checkpoint(Path(name), comm)
        return checkpoint.vocabulary, checkpoint.model.context, checkpoint.model.is_encoder_decoder
    folder = fetch(comm, os.fspath(name), console, need="tokenizer")
    if comm.ask_root(lambda: is_adapter(folder)):
        adapted = open_model(comm, name, console)
        return adapted.vocabulary, adapted.model.context, adapted.model.is_encoder_decoder
    return comm.ask_root(lambda: read_tokenizer_alone(folder, console))


def is_partial(checkpoint: Checkpoint) -> bool:
    """Whether the run froze weights, and so did not store them."""
    return bool(checkpoint.config.train.lora_rank or checkpoint.config.train.freeze)


def digest_of(comm: Communicator, model: SavedModel) -> str:
    return comm.ask_root(lambda: model.digest)


def base_of(
    comm: Communicator, checkpoint: Checkpoint, console: Console, names: Sequence[str] = (), depth: int = 0
) -> SavedModel | None:
    """The model with a checkpoint's frozen weights: under one of `names`, or by default where it was. Collective."""
    record: BaseRecord | None = checkpoint.progress.get("base")
    if record is None:
        return None
    # The run may keep a link to its base.
    kept = [str(checkpoint.run / BASE)] if checkpoint.run and comm.ask_root((checkpoint.run / BASE).exists) else []
    try:
        return find_again(
            comm, record, names or [*kept, *places_of(comm, record, checkpoint.config.train.init)], console, depth
        )
    except InputError as error:
        raise InputError(
            f"{checkpoint.path} holds only what was trained, and needs its base model {record['source']}: {error}. "
            "Put it back or link to it there; training also takes its new place as --init."
        ) from None


def record_of(comm: Communicator, model: SavedModel) -> BaseRecord:
    return BaseRecord(source=model.source, digest=digest_of(comm, model))


def places_of(comm: Communicator, record: BaseRecord, typed: str) -> list[str]:
    """Collective. Where a model was; and the name as it was typed, which finds one that has moved with the run."""
    if comm.ask_root(lambda: is_run(typed)):  # By now the run may mean another of its checkpoints.
        typed = os.path.join(typed, FOLDER, os.path.basename(record["source"]))
    return [record["source"], typed]


def find_again(
    comm: Communicator, record: BaseRecord, names: Sequence[str], console: Console, depth: int = 0
) -> SavedModel:
    """Collective. The first of these models that has the recorded weights."""
    problems = []
    for name in dict.fromkeys(names):
        try:
            base = open_model(comm, name, console, depth=depth + 1)
        except InputError as error:
            problems.append(str(error))
            continue
        if digest_of(comm, base) == record["digest"]:
            return base
        problems.append(f"{name} has other weights than those that this run began from")
    raise InputError(problems[0])
