"""Reads the TOML files that users write, recipes and clusters alike, into checked dataclasses."""

import dataclasses
import difflib
import os
import reprlib
import tomllib
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from mpitrain.config.kinds import converted, describe
from mpitrain.errors import InputError
from mpitrain.system.text import decode

T = TypeVar("T")
MOST_BYTES = 1 << 20
MOST_DOTS = 4096
"""On one line. The parser's memory grows with the square of a dotted key's depth."""


def read_toml(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """`what` names the file's role in messages, such as "the recipe"."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise InputError(f"{what} {path} is larger than the limit of {MOST_BYTES:,} bytes")
        text = decode(data, f"{what} {path}")
        if any(line.count(".") > MOST_DOTS for line in text.split("\n")):
            raise InputError(f"{what} {path} is nested too deeply: a line may have {MOST_DOTS:,} dots")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{what} {path} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{what} {path} is not TOML: {error}") from None


def nearest(word: str, known: Collection[str]) -> str:
    return difflib.get_close_matches(word[:100], known, n=1, cutoff=0)[0]


def checked_value(key: str, kind: Any, value: Any) -> Any:
    try:
        value = converted(kind, value)
    except ValueError:
        raise InputError(f"{key} must be {describe(kind)}, not {reprlib.repr(value)}") from None
    for item in value if isinstance(value, tuple) else [value]:
        if isinstance(item, str) and item != item.encode(errors="replace").decode():
            raise InputError(f"{key} is stored as UTF-8, which {item!r} is not; use another name")
    return value


def from_table(kind: type[T], table: Mapping[str, Any], prefix: str = "") -> T:
    """A dataclass from a table. A field that is itself a dataclass, or None, comes from a table inside it."""
    kinds = get_type_hints(kind, include_extras=True)
    values = {}
    for key, value in table.items():
        if key not in kinds:
            raise InputError(f"there is no key {prefix + key!r}; the nearest is {prefix + nearest(key, kinds)!r}")
        values[key] = _field(prefix + key, kinds[key], value)
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{prefix}{field.name} is missing")
    return kind(**values)


def _field(key: str, kind: Any, value: Any) -> Any:
    if get_origin(kind) is UnionType:  # TOML has no null, so a value that is given is never None
        (kind,) = set(get_args(kind)) - {NoneType}
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return checked_value(key, kind, value)
    if not isinstance(value, Mapping):
        raise InputError(f"{key} must be a table: [{key}]")
    return from_table(kind, value, f"{key}.")
