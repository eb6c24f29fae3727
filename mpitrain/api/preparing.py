"""`mpitrain.prepare`."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpitrain.api.common import PathLike
from mpitrain.comm import Communicator, world
from mpitrain.console import Console
from mpitrain.data.corpus import read_vocabulary
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.storage import open_file
from mpitrain.weights.opening import open_model

if TYPE_CHECKING:
    pass


def load_vocabulary(comm: Communicator, name: PathLike) -> Vocabulary:
    """From a vocabulary file, a corpus, or anything that MODEL may name."""

    def is_model() -> bool:
        with contextlib.suppress(InputError), open_file(Path(name), "checkpoint"):
            return True
        return not Path(name).is_file() and Path(name).suffix not in (".model", ".h5", ".json")

    if comm.on_root(is_model):
        return open_model(comm, name, Console(comm.rank == 0)).vocabulary
    return comm.on_root(lambda: read_vocabulary(Path(name)))


def prepare(out: PathLike, *, vocab: PathLike | None = None, comm: Communicator | None = None, **options: Any) -> Path:
    """`mpitrain prepare`, with its flags as keywords: `source=`, `target=`, `vocab_size=` and so on."""
    from mpitrain.data.prepare import prepare

    comm = comm or world()
    return prepare(comm, out, vocab=None if vocab is None else load_vocabulary(comm, vocab), **options)
