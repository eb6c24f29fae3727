"""What the entry points share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mpitrain.comm import Communicator
from mpitrain.errors import MpitrainError

if TYPE_CHECKING:
    pass

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def advice_on_memory(comm: Communicator) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MpitrainError(
            f"rank {comm.rank} on {comm.hosts[comm.rank]} is out of memory ({error}). Use more --micro-batches, "
            "--recompute, --zero 3 or more ranks; `mpitrain plan` shows what fits. The result stays the same."
        ) from None
