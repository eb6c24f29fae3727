"""Collectives and remote access on MPI. Importing this package does not start MPI; `world()` does."""

import importlib
from typing import TYPE_CHECKING, Any

from mpitrain.comm.errors import CommError

if TYPE_CHECKING:
    from mpitrain.comm.communicator import Communicator, Pending, world, wrap

__all__ = ["CommError", "Communicator", "Pending", "world", "wrap"]


def __getattr__(name: str) -> Any:
    """Loads on first use, so that reporting a wrong option does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("mpitrain.comm.communicator"), name)
