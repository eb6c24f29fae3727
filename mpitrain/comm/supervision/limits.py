"""How long a job waits before it gives up, and which rank speaks first."""

import math
import os
import random
from dataclasses import dataclass

from mpitrain.comm.errors import CommError

DEFAULT_TIMEOUT = 600.0
SLOW_TIMEOUTS = 12
LEAST_SLOW_SECONDS = 120.0
LEAST_MPI_SECONDS = 60.0
TURN_SECONDS = 0.2
ANSWER_SECONDS = 2.0


@dataclass
class Limits:
    timeout: float
    """For a wait."""
    chosen_slow: float | None

    @classmethod
    def from_environment(cls) -> "Limits":
        """A bad setting is passed over here, and refused by `check_environment` once all ranks can hear of it."""
        return cls(_seconds("MPITRAIN_TIMEOUT") or DEFAULT_TIMEOUT, _seconds("MPITRAIN_SLOW_TIMEOUT"))

    @property
    def slow(self) -> float:
        """For bounded work."""
        return self.chosen_slow or max(SLOW_TIMEOUTS * self.timeout, LEAST_SLOW_SECONDS)

    @property
    def for_mpi(self) -> float:
        """For MPI's start and end, which wait for the slowest rank."""
        return max(self.slow, LEAST_MPI_SECONDS)


def check_environment() -> None:
    for name in ("MPITRAIN_TIMEOUT", "MPITRAIN_SLOW_TIMEOUT"):
        if os.environ.get(name) and _seconds(name) is None:
            raise CommError(f"{name} must be a number of seconds, not {os.environ[name]!r}")


def _seconds(name: str) -> float | None:
    try:
        seconds = float(os.environ.get(name, ""))
    except ValueError:
        return None
    return seconds if seconds > 0 else None


def turn_to_speak(rank: int, size: int) -> float:
    """The seconds that a rank lets pass before it addresses all the others, unless one of them has by then.

    The number of ranks whose turn has come doubles with each turn, in any set of them. So a few speak, however
    many have cause to, and the last waits only log(size) turns.
    """
    if rank == 0:
        return 0.0
    return TURN_SECONDS * (2 + math.log2(1 + random.Random(rank).random() * size))
