"""A sum of many arrays in one pass, which the compiled kernels lend to the communicator."""

import ctypes
import functools
from collections.abc import Callable

from mpitrain.kernels.cpu.library import Library
from mpitrain.kernels.cpu.target import Target

SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@functools.cache
def sum_loop() -> Callable[[bytes, int, int, int], None] | None:
    """None unless the kernels have been compiled: it neither compiles nor waits for a process that does.

    The loop takes the packed addresses of float32 arrays, outputs first; the numbers of outputs and of all arrays;
    and their length. Each output gets the sum of the other arrays, with NumPy's bits, and may be one of them.
    Any thread may call it, and it releases the GIL.
    """
    library = Library.from_cache(Target.host())
    if library is None:
        return None
    loop = SIGNATURE(library.address("sum_into"))
    vars(loop)["library"] = library  # It owns the machine code.
    return loop
