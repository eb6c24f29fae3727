"""The kinds of value that settings take, each with its range, and how a value or its text is checked against one.

A kind is a plain type, a `Literal`, a `tuple[kind, ...]`, a `Mapping[str, kind]`, a `NamedTuple` (written as a list),
or one of those `Annotated` with a `Rule`.
"""

import datetime
import math
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints


class Rule(NamedTuple):
    words: str
    holds: Callable[[Any], object]


def between(low: float, high: float) -> Rule:
    return Rule(f"from {low:,} to {high:,}", lambda value: low <= value <= high)


def is_duration(text: str) -> bool:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Empty text is no limit."""
    return bool(re.fullmatch(r"(([0-9]{1,9}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2})?", text))


Count = Annotated[int, Rule("0 or more", lambda value: value >= 0)]
Positive = Annotated[int, Rule("1 or more", lambda value: value >= 1)]
Amount = Annotated[float, Rule("0 or more", lambda value: value >= 0)]
PositiveAmount = Annotated[float, Rule("above 0", lambda value: value > 0)]
Share = Annotated[float, Rule("from 0 to below 1", lambda value: 0 <= value < 1)]
Duration = Annotated[str, Rule("minutes or [D-]HH:MM:SS", is_duration)]

PLAIN = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple)


def describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return f"{describe(parts[0])}, {parts[1].words}"
    if origin is Literal:
        return "one of " + ", ".join(map(str, parts))
    if origin is tuple:
        return f"a list, each {describe(parts[0])}"
    if origin is Mapping:
        return f"a table, each entry {describe(parts[1])}"
    if _is_named_tuple(kind):
        fields = get_type_hints(kind, include_extras=True)
        return "a list of " + "; ".join(f"{name} ({describe(part)})" for name, part in fields.items())
    return PLAIN[kind]


def _toml_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _plain(kind: type, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and kind is bool:
        value = {"true": True, "false": False}.get(value.lower())
    elif isinstance(value, str):
        value = kind(value)
    elif kind is int and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = int(value)
    elif kind is float and isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            value = float(value)
        except OverflowError:
            raise ValueError(value) from None
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(value)
    return value


def converted(kind: Any, value: Any) -> Any:
    """Raises ValueError unless `value` is of this kind, or is text that spells one."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind == Duration and type(value) in (int, datetime.time):  # TOML's own values for 30 and 01:30:00.
        value = str(value)
    if origin is Annotated:
        value = converted(parts[0], value)
        if not parts[1].holds(value):
            raise ValueError(value)
        return value
    if origin is Literal:
        value = converted(type(parts[0]), value)
        if value not in parts:
            raise ValueError(value)
        return value
    if origin is tuple:
        holds_text = str in (parts[0], *get_args(parts[0])[:1])
        if isinstance(value, str) and (not holds_text or value.startswith("[")):
            value = _toml_value(f"[{value.removeprefix('[').removesuffix(']')}]")
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(converted(parts[0], item) for item in items)
    if origin is Mapping:
        table = _toml_value(value) if isinstance(value, str) else value
        if not isinstance(table, Mapping):
            raise ValueError(value)
        return {converted(parts[0], key): converted(parts[1], item) for key, item in table.items()}
    if _is_named_tuple(kind):
        if not isinstance(value, list | tuple):
            raise ValueError(value)
        fields = get_type_hints(kind, include_extras=True).values()
        return kind(*(converted(part, item) for part, item in zip(fields, value, strict=True)))
    return _plain(kind, value)
