"""What a resumed run takes over from the start before it: its settings, its precision and its corpora."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Mark, changed, changes_to, keys_with, values_with
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError, MpitrainError
from mpitrain.kernels.cuda import gpu_count, has_driver
from mpitrain.resolve.defaults import preset_config
from mpitrain.run.migration import last_start
from mpitrain.weights.checkpoint import Checkpoint

START_ANEW = "Start a new run in another --out, with --init to keep the weights."


def resumed_config(changes: Changes, corpora: list[Corpus], checkpoint: Checkpoint) -> Config:
    """What is not given again stays as it was, but for the layout and the others that belong to one start."""
    old = changed(checkpoint.config, values_with(Config(), Mark.ONE_START))
    if [corpus.digest for corpus in corpora] != checkpoint.progress["corpora"]:
        was = ", ".join(old.data.corpora)
        raise InputError(f"the corpus is not the one that this run was trained on ({was}, as it was). {START_ANEW}")
    config = old
    if (preset := changes.get("train.preset")) and preset != old.train.preset:
        model = preset_config(preset, old.model.is_encoder_decoder).model
        config = dataclasses.replace(old, model=dataclasses.replace(model, vocab_size=old.model.vocab_size))
    config = changed(config, changes)
    fixed = keys_with(Mark.FIXED)
    if not checkpoint.progress.get("base"):  # Where frozen weights come from another model, --init finds it again.
        fixed.add("train.init")
    if refused := changes_to(old, config, fixed):
        raise InputError(f"a resumed run cannot change {refused}. {START_ANEW}")
    return config


def _places(name: str, index: int, run: Path) -> Iterator[str]:
    yield name
    for recorded in last_start(run).get("corpora", [])[index : index + 1]:
        yield recorded["absolute"]
        yield os.path.abspath(run / recorded["from_run"])
    folder = Path(os.path.abspath(run))
    for above in (folder, *folder.parents):
        yield str(above / name)
        yield str(above / Path(name).name)


def _has_digest(path: str, digest: str) -> bool:
    with contextlib.suppress(MpitrainError), contextlib.closing(Corpus(path)) as corpus:
        return corpus.digest == digest
    return False


def locate_corpora(checkpoint: Checkpoint) -> list[str]:
    """Where each corpus is now. A file counts only if it has the digest that the run was trained on."""
    run = checkpoint.path.parent.parent
    found = []
    for index, name in enumerate(checkpoint.config.data.corpora):
        files = [place for place in _places(name, index, run) if os.path.isfile(place)]
        if not files:
            raise InputError(
                f"this run's corpus {name} is neither where it was nor beside the run; name it with --data"
            )
        digest = checkpoint.progress["corpora"][index]
        found.append(next((path for path in files if _has_digest(path, digest)), files[0]))
    return found


def _device_now(comm: Communicator, asked: str, precision: str) -> str:
    """Collective. The kind of device that a start in this precision would choose."""
    if asked != "auto":
        return asked
    if precision == "float64":
        return "cpu"
    has_gpu = has_driver() and gpu_count() > 0
    return "cuda" if comm.all_reduce_object(has_gpu, operator.and_) else "cpu"


def completed(comm: Communicator, changes: Changes, checkpoint: Checkpoint) -> dict[str, Any]:
    """Collective. Adds the corpora's present paths, and a precision that was asked for on this kind of device."""
    result = dict(changes)
    stored = checkpoint.config
    if result.get("data.corpora") in (None, (), stored.data.corpora):
        result["data.corpora"] = comm.ask_root(lambda: locate_corpora(checkpoint))
    precision = stored.layout.precision
    if precision != "auto" and "layout.precision" not in result:
        device_then = checkpoint.progress.get("device") or _device_now(comm, stored.layout.device, precision)
        if device_then == _device_now(comm, result.get("layout.device", "auto"), precision):
            result["layout.precision"] = precision
    return result
