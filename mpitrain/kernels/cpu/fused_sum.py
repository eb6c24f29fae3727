"""A sum of many arrays in one pass, which the compiled kernels lend to the communicator."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from mpitrain.kernels.cpu.library import Library

SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class FusedSum:
    """Any thread may call it, and it releases the GIL."""

    def __init__(self, library: Library) -> None:
        self.library = library  # It owns the machine code.
        self.function = SIGNATURE(library.address("sum_into"))

    def __call__(self, outputs: Sequence[np.ndarray], terms: Sequence[np.ndarray]) -> None:
        """Each output gets terms[0] + terms[1] + ..., with NumPy's bits. An output may be one of the terms."""
        size, addresses = terms[0].size, []
        for x in *outputs, *terms:
            if x.dtype != np.float32 or x.size != size or not x.flags.c_contiguous:
                raise ValueError(f"a fused sum needs contiguous float32 arrays of one size, not {x!r}")
            addresses.append(x.ctypes.data)
        self.function(struct.pack(f"{len(addresses)}Q", *addresses), len(outputs), len(addresses), size)
