"""Whether the corpus that is there already is the one that is asked for."""

import os
from pathlib import Path
from typing import Any

from mpitrain.comm import Communicator
from mpitrain.data.corpus import VERSION
from mpitrain.errors import InputError
from mpitrain.storage import open_file

Recipe = dict[str, Any]
"""What a corpus is made from: its `inputs` and `options`."""


def recipe_of(out: Path) -> Recipe | None:
    """That of the corpus at `out`, with its other attributes, if there is one. Any other file there is refused."""
    if not os.path.exists(out):
        return None
    try:
        with open_file(out, "corpus", VERSION) as file:
            return file.attributes
    except InputError as error:
        raise InputError(f"{error}. It is left as it is: remove it, or give another --out.") from error


def changes(old: Recipe, new: Recipe, vocabulary_size: int | None) -> list[str]:
    """Judged by content: a file may be renamed, touched or compressed without a rebuild."""
    found = [
        "the vocabulary changed" if key == "vocab" else f"--{key.replace('_', '-')} changed from {was!r} to {value!r}"
        for key, value in new["options"].items()
        if (was := old["options"].get(key)) != value
    ]
    if not found and vocabulary_size not in (None, old["vocabulary"]["size"]):  # Its digest omits added tokens.
        found.append("the vocabulary changed")
    old_roles, new_roles = ([(one["split"], one["role"]) for one in recipe["inputs"]] for recipe in (old, new))
    if old_roles != new_roles:
        return [*found, "the list of input files changed"]
    changed = [
        now["name"]
        for then, now in zip(old["inputs"], new["inputs"], strict=True)
        if then["digest"] != now["digest"] or bool(then["read_as"]) != bool(now["read_as"])
    ]
    return found + [f"{name} changed" for name in changed[:8]]


def damage(comm: Communicator, out: Path) -> list[str]:
    """Collective."""
    try:
        with open_file(out, comm=comm) as file:
            file.verify(comm)
    except InputError as error:
        return [str(error)]
    return []
