"""The models that a loss reads beside the one that trains: a teacher, and the reference. All is collective."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mpitrain.comm import Communicator
from mpitrain.config import Config
from mpitrain.console import Console
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.losses import loss_of
from mpitrain.resolve.checks import check_teacher
from mpitrain.run.files import BASE, kept_model
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.opening import BaseRecord, find_again, open_model, places_of, record_of
from mpitrain.weights.saved import SavedModel

DRAWN = BaseRecord(source="", digest="")
"""The reference of a run without --init."""


def places(comm: Communicator, record: BaseRecord, typed: str, run: Path | None) -> list[str]:
    """Where a model was, and then where this run may have kept it."""
    kept = [kept_model(run, record["digest"]), run / BASE] if run else []
    return [*places_of(comm, record, typed), *map(str, kept)]


def open_teacher(
    comm: Communicator, config: Config, corpora: Sequence[Corpus], checkpoint: Checkpoint | None, console: Console
) -> SavedModel | None:
    """A resumed run keeps the very weights that it had, unless --teacher names another model."""
    name = config.train.teacher
    if not name:
        return None
    if checkpoint and checkpoint.config.train.teacher == name:
        record = checkpoint.progress["teacher"]
        try:
            teacher = find_again(comm, record, places(comm, record, name, checkpoint.run), console)
        except InputError as error:
            raise InputError(f"this run needs its teacher: {error}. Put it back, or name another --teacher.") from None
    else:
        teacher = open_model(comm, name, console)
    for corpus in corpora:
        if not teacher.vocabulary.fits(corpus.vocabulary):
            raise InputError(f"{corpus.path} has another vocabulary than the teacher; prepare it with --vocab {name}")
    check_teacher(config, teacher.model, corpora)
    return teacher


def reference_record(
    comm: Communicator, config: Config, origin: SavedModel | None, checkpoint: Checkpoint | None
) -> BaseRecord | None:
    """`origin` is the model that a new run starts from."""
    needs_reference = loss_of(config.model, config.train).needs_reference
    if checkpoint is None:
        return (record_of(comm, origin) if origin else DRAWN) if needs_reference else None
    record = checkpoint.progress.get("reference")
    if needs_reference and not record:
        raise InputError(
            f"this run began without a reference model, which the loss {config.train.loss} now needs. "
            "Start a new run from it with --init."
        )
    return record


def open_reference(
    comm: Communicator, config: Config, record: BaseRecord, run: Path, console: Console
) -> SavedModel | None:
    """None stands for the weights that the seed draws."""
    if record == DRAWN:
        return None
    try:
        return find_again(comm, record, places(comm, record, config.train.init, run), console)
    except InputError as error:
        raise InputError(
            f"this run needs its reference, the model that it started from: {error}. Put it back."
        ) from None
