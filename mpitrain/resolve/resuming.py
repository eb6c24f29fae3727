"""What a resumed run takes over from the start before it: its settings, its precision and its corpora."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Mark, changed, changes_to, keys_with, values_with
from mpitrain.config.recipes import LENGTHS
from mpitrain.config.settings import steps_in
from mpitrain.data.corpus import Corpus, corpus_among
from mpitrain.errors import InputError
from mpitrain.kernels.cuda import gpu_count, has_driver
from mpitrain.resolve.checks import suits
from mpitrain.resolve.defaults import check_shapes, gives_length, loss_asked, preset_config, with_samples
from mpitrain.resolve.places import stored_places
from mpitrain.run import whereabouts
from mpitrain.run.migration import last_start
from mpitrain.weights.checkpoint import Checkpoint

START_ANEW = "Start a new run in another --out, with --init to keep the weights, or --branch to keep all."


def check_corpora(changes: Changes, corpora: list[Corpus], checkpoint: Checkpoint, is_branch: bool) -> None:
    """Corpora may come and go. But one that was rebuilt, or a wholly different list, is more likely a slip."""
    old = checkpoint.config.data
    digests = [corpus.digest for corpus in corpora]
    if digests == checkpoint.progress["corpora"]:
        return
    known = {key.partition("/")[0] for key in stored_places(checkpoint.progress, checkpoint.config)}
    is_rebuilt = any(str(corpus.path) in old.corpora and corpus.digest not in known for corpus in corpora)
    if not is_branch and (is_rebuilt or known.isdisjoint(digests)):
        was = ", ".join(old.corpora)
        raise InputError(f"the corpus is not the one that this run was trained on ({was}, as it was). {START_ANEW}")
    for corpus in corpora:
        if not suits(checkpoint.config.train.loss, corpus):
            raise InputError(
                f"{corpus.path} holds {corpus.kind}, which needs another loss; start a new run with --init"
            )
        if not checkpoint.vocabulary.fits(corpus.vocabulary) or corpus.vocabulary.size > checkpoint.vocabulary.size:
            raise InputError(f"{corpus.path} has another vocabulary than the run; prepare it with --vocab RUN")
    if old.weights and "data.weights" not in changes:
        raise InputError(f"the corpora have changed, so give data.weights anew; they were {list(old.weights)}")


def with_length(changes: Changes, checkpoint: Checkpoint) -> dict[str, Any]:
    """A new length replaces the old one in any unit, and an old anneal with it. An anneal alone is the next steps."""
    old = checkpoint.config.train
    no_length = {"train.epochs": 0, "train.total_tokens": 0}
    if gives_length(changes):
        is_same = all(changes.get(key, 0) in (0, getattr(old, key.removeprefix("train."))) for key in LENGTHS)
        return {**no_length, **({} if is_same else {"train.anneal": 0}), **changes}
    if changes.get("train.anneal") and changes["train.anneal"] != old.anneal:
        return {**no_length, "train.steps": checkpoint.step + changes["train.anneal"], **changes}
    return dict(changes)


def with_skipped_steps(changes: Changes, checkpoint: Checkpoint) -> dict[str, Any]:
    old = checkpoint.config.train.skip_steps
    new = [steps for steps in changes.get("train.skip_steps", ()) if steps not in old]
    if late := next((steps for steps in new if steps_in(steps).start <= checkpoint.step), None):
        raise InputError(
            f"--skip-steps {late}: the run is at step {checkpoint.step:,} already. "
            "Go back with --branch RUN@STEP, from a checkpoint before them."
        )
    return {**changes, "train.skip_steps": (*old, *new)}


def resumed_config(changes: Changes, corpora: list[Corpus], checkpoint: Checkpoint, is_branch: bool) -> Config:
    """What is not given again stays as it was, but for the layout and the others that belong to one start."""
    check_corpora(changes, corpora, checkpoint, is_branch)
    old = changed(checkpoint.config, values_with(Config(), Mark.ONE_START))
    if is_branch:  # An anneal that is asked of a branch begins there, even if the trunk had one as long.
        asks_anneal = changes.get("train.anneal") and not gives_length(changes)
        changes = {**changes, "train.steps": checkpoint.step + changes["train.anneal"]} if asks_anneal else changes
    changes = with_skipped_steps(with_length(changes, checkpoint), checkpoint)
    if loss := loss_asked(changes):
        changes = {"train.teacher": old.train.teacher if loss == "distill" else "", **changes, "train.loss": loss}
    config = old
    if (preset := changes.get("train.preset")) and preset != old.train.preset:
        model = preset_config(preset, old.model.is_encoder_decoder).model
        config = dataclasses.replace(old, model=dataclasses.replace(model, vocab_size=old.model.vocab_size))
    config = changed(config, changes)

    fixed = keys_with(Mark.FIXED)
    if not checkpoint.progress.get("base"):  # Where frozen weights come from another model, --init finds it again.
        fixed.add("train.init")
    if is_branch:
        check_shapes(old.model, config.model, "--branch", may_grow=False)
        fixed = {key for key in fixed if not key.startswith("model.")} - {"data.window"}
    elif old.train.branch.rpartition("@")[0] == config.train.branch:  # The command that made the branch, again.
        config = changed(config, {"train.branch": old.train.branch})
    else:
        fixed.add("train.branch")
    if not old.data.window:  # The first corpus of text brings a window.
        fixed.discard("data.window")
        if not config.data.window and any(corpus.traits.is_stream for corpus in corpora):
            config = changed(config, {"data.window": min(checkpoint.spec.window, config.train.batch_tokens)})
    if refused := changes_to(old, config, fixed):
        raise InputError(f"{'a branch' if is_branch else 'a resumed run'} cannot change {refused}. {START_ANEW}")
    return with_samples(config)


def locate_corpus(name: str, digest: str, run: Path, recorded: Sequence[Mapping[str, str]]) -> Corpus:
    """Where a run's corpus is now. A file counts only if it has the digest that the run was trained on."""
    files = whereabouts.candidates(name, run, recorded)
    if not files:
        raise InputError(f"this run's corpus {name} is neither where it was nor beside the run; name it with --data")
    if corpus := corpus_among(files, digest):
        return corpus
    Corpus(files[0]).close()  # One that is damaged says so.
    raise InputError(f"the corpus is not the one that this run was trained on ({name}, as it was). {START_ANEW}")


def locate_corpora(checkpoint: Checkpoint) -> list[str]:
    run = checkpoint.path.parent.parent
    recorded = last_start(run).get("corpora", [])
    paths = []
    for number, name in enumerate(checkpoint.config.data.corpora):
        digest = checkpoint.progress["corpora"][number]
        with contextlib.closing(locate_corpus(name, digest, run, recorded[number : number + 1])) as corpus:
            paths.append(name if corpus.path == Path(name) else str(corpus.path))
    return paths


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
    given = result.get("data.corpora")
    # A name that is a file here means that file. The run's own names may be from another folder, or have moved.
    if not given or (given == stored.data.corpora and not comm.ask_root(lambda: any(map(os.path.exists, given)))):
        result["data.corpora"] = comm.ask_root(lambda: locate_corpora(checkpoint))
    precision = stored.layout.precision
    if precision != "auto" and "layout.precision" not in result:
        device_then = checkpoint.progress.get("device") or _device_now(comm, stored.layout.device, precision)
        if device_then == _device_now(comm, result.get("layout.device", "auto"), precision):
            result["layout.precision"] = precision
    return result
