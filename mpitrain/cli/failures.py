"""Ends a command that fails with one message and an exit status, wherever the cause is known."""

import contextlib
import errno
import os
import resource
import sys
from collections.abc import Iterator
from typing import NoReturn

from mpitrain.errors import MpitrainError, unwritable_output

WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)
LARGEST_LIBRARY_BYTES = 256 << 20


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    if sys.stdout is None:  # It is closed. Results must then fail to be written, and not vanish.
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        discard_output()
    except MpitrainError as error:
        fail(str(error), error.status)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in WRITE_FAILURES and error.filename is None:
            discard_output()
            fail(str(unwritable_output(error)), 1)
        if limit := exhausted_address_space():
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            fail(f"`ulimit -v` allows {limit >> 20:,} MiB of address space, which is used up ({cause}). Raise it.", 1)
        raise


def discard_output() -> None:
    """Python would try to flush it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def exhausted_address_space() -> int | None:
    """The limit, if this process is close to it. Libraries then fail to load, each with an error of its own."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmPeak")) * 1024
    return limit if peak + LARGEST_LIBRARY_BYTES > limit else None


def fail(message: str, status: int) -> NoReturn:
    from mpitrain.console import printable
    from mpitrain.ending import end_job

    end_job(printable(f"mpitrain: {message}"), status)
