"""Train transformers on HPC clusters with MPI and no deep-learning framework.

    corpus = mpitrain.prepare("corpus.h5", source="train.en", target="train.de")
    run = mpitrain.train(data=corpus, out="run", preset="tiny", steps=1000)
    mpitrain.load(run).translate(["A dog runs."])

Under `mpiexec` or `srun`, every rank makes the same calls and gets every result. `mpitrain.comm` and `mpitrain.storage`
are libraries, `mpitrain.extend` takes your own layers, losses and schedules, and `mpitrain.errors` has the exceptions.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mpitrain.version import __version__ as __version__

if TYPE_CHECKING:
    from mpitrain.api import load, prepare, train

__all__ = ["load", "prepare", "train"]
_MODULES = ["comm", "errors", "extend", "storage"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `mpitrain --help` and `import mpitrain.comm` do not pay for the trainer.
    if name in __all__:
        return getattr(importlib.import_module("mpitrain.api"), name)
    if name in _MODULES:
        return importlib.import_module(f"mpitrain.{name}")
    raise AttributeError(f"module 'mpitrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
