"""The loop that the communicator borrows for its sums. It needs no thread pool, so it can run beside a kernel."""

from typing import Any

from numba import cfunc, types

from mpitrain.kernels.cpu.native.arrays import load, load_whole, row_at, store, store_whole
from mpitrain.kernels.cpu.native.simd import LANES

ADDRESSES = types.CPointer(types.int64)


@cfunc(types.void(ADDRESSES, types.int64, types.int64, types.int64), error_model="numpy")
def sum_into(addresses: Any, outputs: int, arrays: int, size: int) -> None:
    """The first arrays all get the sum of the others, which are added from left to right as NumPy would."""
    whole = size - size % (2 * LANES)
    for c in range(0, whole, 2 * LANES):
        term = row_at(addresses[outputs], size)
        left, right = load_whole(term, c), load_whole(term, c + LANES)
        for i in range(outputs + 1, arrays):
            term = row_at(addresses[i], size)
            left += load_whole(term, c)
            right += load_whole(term, c + LANES)
        for i in range(outputs):
            out = row_at(addresses[i], size)
            store_whole(out, c, left)
            store_whole(out, c + LANES, right)
    for c in range(whole, size, LANES):
        total = load(row_at(addresses[outputs], size), c)
        for i in range(outputs + 1, arrays):
            total += load(row_at(addresses[i], size), c)
        for i in range(outputs):
            store(row_at(addresses[i], size), c, total)
