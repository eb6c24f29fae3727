"""Runs the file that `--extension` names."""

import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

from mpitrain.errors import InputError


def load(path: str | os.PathLike[str]) -> None:
    """Imports a Python file, so that its extensions are registered. Every rank must call it."""
    if not Path(path).is_file():
        raise InputError(f"there is no extension file {path}")
    loader = SourceFileLoader(f"mpitrain_extension_{Path(path).stem}", os.fspath(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
