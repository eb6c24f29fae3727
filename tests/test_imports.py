"""`lint-imports` holds siblings free of circles. This also holds a package's `__init__` apart from its own modules."""

import ast
import graphlib
from collections import Counter

from tests.launch import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mpitrain").rglob("*.py")
}


def imports_of(path):
    """At any depth: inside functions, and for types only."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield child if (child := f"{node.module}.{alias.name}") in MODULES else node.module


def test_no_module_is_part_of_an_import_circle():
    graph = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A CycleError names the circle.
    assert order.index("mpitrain.errors") < order.index("mpitrain.training.step")


def test_no_class_name_stands_twice():
    nodes = (node for path in MODULES.values() for node in ast.parse(path.read_text("utf-8")).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
