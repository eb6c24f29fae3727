"""A setting's help is the docstring under its field. `--help` and docs/settings.md both show that."""

import ast
import dataclasses
import functools
import inspect
import itertools
from typing import Any

from mpitrain.config.settings import Config


@functools.cache
def _docstrings(section: Any) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {}
    for statement, following in itertools.pairwise(definition.body):  # type: ignore[attr-defined]
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            found[ast.unparse(statement.target)] = " ".join(ast.literal_eval(following.value).split())
    return found


def help_of(key: str) -> str:
    section, name = key.split(".")
    sections: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)}
    return _docstrings(sections[section])[name]
