from pathlib import Path

from mpitrain.data import formats
from mpitrain.data.formats import read_documents

__all__ = ["read_documents", "read_lines"]


def read_lines(path: str | Path, side: str = "source") -> list[str]:
    return list(formats.read_lines(path, side))
