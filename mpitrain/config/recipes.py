"""Reads, checks and applies changes to settings, whether they come from TOML, flags or Python."""

import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from typing import Any

import tomli_w

from mpitrain.config.marks import Mark, marks_of
from mpitrain.config.settings import Config
from mpitrain.config.toml import checked_value, nearest, read_toml
from mpitrain.errors import InputError

Changes = Mapping[str, Any]
"""New values by "section.key"."""

FIELDS = {
    f"{section.name}.{setting.name}": (section, setting)
    for section in dataclasses.fields(Config)
    for setting in dataclasses.fields(section.type)  # type: ignore[arg-type]
}
LENGTHS = ("train.steps", "train.epochs", "train.total_tokens")
KINDS = {key: setting.type for key, (_, setting) in FIELDS.items()}


def keys_with(mark: Mark) -> set[str]:
    return {key for key, (section, setting) in FIELDS.items() if mark in marks_of(section) | marks_of(setting)}


def kind_of(key: str) -> Any:
    if key not in KINDS:
        same_name = [known for known in KINDS if known.split(".")[1] == key.split(".")[-1]]
        raise InputError(f"there is no setting {key!r}; the nearest is {nearest(key, same_name or KINDS)!r}")
    return KINDS[key]


def checked(changes: Changes) -> dict[str, Any]:
    return {key: checked_value(key, kind_of(key), value) for key, value in changes.items()}


def changed(config: Config, changes: Changes) -> Config:
    sections: dict[str, Any] = {}
    for key, value in checked(changes).items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    replaced = {name: dataclasses.replace(getattr(config, name), **values) for name, values in sections.items()}
    return dataclasses.replace(config, **replaced)


def flattened(tables: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for section, table in tables.items():
        if isinstance(table, Mapping):
            flat |= {f"{section}.{name}": value for name, value in table.items()}
        else:
            flat[section] = table
    return flat


def is_stored(recipe: Changes) -> bool:
    """Whether these settings come from a run's own config.toml, which names them all."""
    return recipe.keys() >= {"train.preset", "train.init", "model.width", "layout.auto"}


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    if os.path.isfile(stored := os.path.join(path, "config.toml")):
        raise InputError(f"{path} is a run, and no recipe; its settings are in {stored}")
    tables = read_toml(path, "the recipe")
    try:
        recipe = checked(flattened(tables))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if recipe.get("train.init") and is_stored(recipe):  # It spells out what it took from a preset.
        recipe["train.preset"] = ""
    return recipe


def over_recipe(recipe: str | os.PathLike[str] | None, changes: Changes) -> dict[str, Any]:
    """The settings that are given: the recipe's, and these over them. None unsets one.

    A length, in whatever unit, replaces the one that lies under it.
    """
    unset = {key for key, value in changes.items() if value is None and kind_of(key)}
    changes = checked({key: value for key, value in changes.items() if key not in unset})
    if sum(bool(changes.get(key)) for key in LENGTHS) > 1:
        raise InputError("give the run's length as --steps, --epochs or --total-tokens, not both")
    merged = read_recipe(recipe) if recipe else {}
    if merged.get("train.epochs") and merged.get("train.total_tokens"):
        raise InputError(f"{recipe}: give train.epochs or train.total_tokens, not both")
    if any(changes.get(key) for key in (*LENGTHS, "train.anneal")):
        unset |= set(LENGTHS) - changes.keys()
    merged |= changes
    unset |= {key for key in keys_with(Mark.ZERO_UNSETS) if merged.get(key) == 0}
    return {key: value for key, value in merged.items() if key not in unset}


def to_changes(config: Config) -> dict[str, Any]:
    return flattened(dataclasses.asdict(config))


def values_with(config: Config, mark: Mark) -> dict[str, Any]:
    """As JSON gives them back."""
    keys = keys_with(mark)
    return json.loads(json.dumps({key: value for key, value in to_changes(config).items() if key in keys}))


def to_toml(config: Config) -> str:
    return tomli_w.dumps(dataclasses.asdict(config))


def differences(old: Config, new: Config) -> dict[str, str]:
    """For each setting that differs, a phrase that says how."""
    before, after = to_changes(old), to_changes(new)
    return {key: f"{key} from {before[key]!r} to {after[key]!r}" for key in before if before[key] != after[key]}


def changes_to(old: Config, new: Config, keys: Collection[str]) -> str:
    """A phrase for the changes to these settings; empty if there is none."""
    return ", ".join(phrase for key, phrase in differences(old, new).items() if key in keys)
