"""What the entry points share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from mpitrain.comm import Communicator, world, wrap
from mpitrain.errors import MpitrainError
from mpitrain.system import outputs

PathLike = str | os.PathLike[str]


def communicator(comm: Any) -> Communicator:
    """Collective. For a `comm=` argument, which is ours, mpi4py's, or None for all ranks."""
    return world() if comm is None else wrap(comm)


def guarded_output(
    comm: Communicator, output: PathLike, kind: outputs.OutputKind, inputs: Iterable[PathLike], flag: str = "--out"
) -> contextlib.AbstractContextManager[None]:
    """Collective. Checks an output; what is written inside the context is as private as the inputs."""
    return outputs.withholding(comm.ask_root(lambda: outputs.check(output, kind, inputs, flag)))


@contextlib.contextmanager
def advice_on_memory(comm: Communicator) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MpitrainError(
            f"rank {comm.rank} on {comm.hosts[comm.rank]} is out of memory ({error}). Use more --micro-batches, "
            "--recompute, --zero 3 or more ranks; `mpitrain plan` shows what fits. The result stays the same."
        ) from None
