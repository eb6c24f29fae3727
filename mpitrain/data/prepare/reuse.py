"""Whether the corpus that is there already is kept, rebuilt, or in the way."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from mpitrain import storage
from mpitrain.comm import Communicator
from mpitrain.data.corpus import VERSION, Corpus
from mpitrain.errors import InputError
from mpitrain.system.outputs import OutputKind

Recipe = dict[str, Any]
"""What a corpus is made from: its `inputs` and `options`."""


def _is_corpus(path: Path) -> bool:
    storage.open(path, kind="corpus", newest_version=VERSION).close()
    return True


CORPUS = OutputKind("corpus that this mpitrain reads", _is_corpus)


class Previous(NamedTuple):
    changes: list[str]
    notes: list[str]


def compare(out: Path, recipe: Recipe, vocabulary_size: int | None, overwrite: bool) -> Previous | None:
    """Without `overwrite`, a corpus gives way only to its own files once edited, and only if no run needs it."""
    if not os.path.exists(out) or not os.path.getsize(out):
        return None
    with contextlib.closing(Corpus(out)) as corpus:
        old = corpus.attributes
        of_options = _changed_options(old, recipe, vocabulary_size)
        changes = of_options + _changed_inputs(old, recipe)
        if overwrite and corpus.file.version < VERSION:
            changes.append("an earlier release made it")
        if changes and not overwrite:
            old_names, new_names = ([one["name"] for one in each["inputs"]] for each in (old, recipe))
            is_edited = not of_options and old_names == new_names and "-" not in new_names
            if not is_edited or corpus.may_be_used:
                raise InputError(
                    f"{out} is a different corpus ({'; '.join(changes)}), which a run may need in order to resume. "
                    "Give another --out, or --overwrite to replace it."
                )
        return Previous(changes, old["notes"])


def _changed_options(old: Recipe, new: Recipe, vocabulary_size: int | None) -> list[str]:
    found = [
        "the vocabulary changed" if key == "vocab" else f"--{key.replace('_', '-')} changed from {was!r} to {value!r}"
        for key, value in new["options"].items()
        if (was := old["options"].get(key)) != value
    ]
    if not found and vocabulary_size not in (None, old["vocabulary"]["size"]):  # Its digest omits added tokens.
        found.append("the vocabulary changed")
    return found


def _changed_inputs(old: Recipe, new: Recipe) -> list[str]:
    """Judged by content: a file may be renamed, touched or compressed without a rebuild."""
    old_roles, new_roles = ([(one["split"], one["role"]) for one in recipe["inputs"]] for recipe in (old, new))
    if old_roles != new_roles:
        return ["the list of input files changed"]
    changed = [
        now["name"]
        for then, now in zip(old["inputs"], new["inputs"], strict=True)
        if then["digest"] != now["digest"] or bool(then["read_as"]) != bool(now["read_as"])
    ]
    return [f"{name} changed" for name in changed[:8]]


def damage(comm: Communicator, out: Path) -> list[str]:
    """Collective."""
    try:
        with storage.open(out, comm) as file:
            file.verify(comm)
    except InputError as error:
        return [str(error)]
    return []
