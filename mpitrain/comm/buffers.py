"""Checks the arrays that callers pass, and cuts them into pieces."""

import functools
import itertools
import operator
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from mpitrain.comm import dlpack
from mpitrain.comm.errors import CommError

Array = Any  # NumPy's or CuPy's
Edges = tuple[int, ...]
"""Rank r owns the elements from edges[r] up to edges[r + 1]."""
COMBINE = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


def on_device(x: Array) -> bool:
    return not isinstance(x, np.ndarray)


def checked(x: Array, written: bool) -> Array:
    """NumPy's or CuPy's view of the caller's array, never a copy."""
    if type(x) is np.ndarray and x.flags.carray and not x.dtype.hasobject:
        return x
    if isinstance(x, np.ndarray):
        x = np.asarray(x)
    elif not (hasattr(type(x), "__cuda_array_interface__") and hasattr(x, "flags")):
        x = dlpack.view_of(x)
    if written and not on_device(x) and not x.flags.writeable:
        raise CommError("this call writes to an array that is read-only; pass a copy")
    if x.dtype.hasobject:
        raise CommError("an array of Python objects cannot be sent; use broadcast_object or gather_objects")
    if not x.flags.c_contiguous:
        raise CommError(f"the array of shape {x.shape} is not contiguous in C order; pass a contiguous copy")
    return x


def nothing_like(x: Array) -> Array:
    """An empty array of that type, in that memory."""
    return x.ravel()[:0]


def shortened(text: str, length: int) -> str:
    """Texts that differ still differ afterwards."""
    return text if len(text) <= length else f"{text[: length - 11]}...{zlib.crc32(text.encode()):08x}"


@functools.lru_cache(256)
def type_name(dtype: np.dtype) -> str:
    """Cached, as `str` takes microseconds. Short, as it has to fit into messages of a fixed size."""
    return shortened(str(dtype), 40)


def shape_name(x: Array) -> str:
    """Axes of length 1 are left out, as they move no element."""
    return " x ".join(str(length) for length in x.shape if length != 1) or "1"


def kind_name(x: Array) -> str:
    return f"{type_name(x.dtype)}{' on a GPU' if on_device(x) else ''}"


def describe(x: Array) -> str:
    return f"{shape_name(x)} {kind_name(x)}"


def is_half(dtype: np.dtype) -> bool:
    return type_name(dtype) in ("float16", "bfloat16")


def sum_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if is_half(dtype) else dtype


def check_reduction(op: str, dtype: np.dtype) -> None:
    if op not in COMBINE:
        raise CommError(f"there is no reduction {op!r}; choose from {', '.join(COMBINE)}")
    kinds = {"sum": "iufc", "mean": "fc"}.get(op, "biuf")
    if not (dtype.isnative and (dtype.kind in kinds or is_half(dtype))):
        raise CommError(f"cannot take the {op} of {dtype} in place; convert the array to float32 or float64")


def address(x: Array) -> int:
    return x.data.ptr if on_device(x) else x.ctypes.data


def overlap(a: Array, b: Array) -> bool:
    if not on_device(a):
        return np.may_share_memory(a, b)
    first, second = address(a), address(b)
    return max(first, second) < min(first + a.nbytes, second + b.nbytes)


def copy(out: Array, x: Array) -> None:
    if not on_device(x) or address(out) != address(x):  # NumPy itself skips a copy onto the same place.
        out[...] = x


def as_bytes(x: Array) -> Array:
    return x.view(np.uint8)


def pieces(x: Array, length: int) -> list[Array]:
    return [x[start : start + length] for start in range(0, x.size, length)]


def shares(x: Array, edges: Edges) -> list[Array]:
    return [x[start:stop] for start, stop in itertools.pairwise(edges)]


def share(x: Array, edges: Edges, rank: int) -> Array:
    return x[edges[rank] : edges[rank + 1]]


def counts_of(edges: Edges) -> list[int]:
    return list(map(operator.sub, edges[1:], edges))


def edges_from(counts: Iterable[int]) -> Edges:
    return tuple(itertools.accumulate(counts, initial=0))


@functools.lru_cache(256)
def in_bytes(edges: Edges, itemsize: int) -> Edges:
    return tuple(edge * itemsize for edge in edges)


@functools.lru_cache(256)
def even_edges(count: int, size: int) -> Edges:
    """As `np.array_split` cuts."""
    each, extra = divmod(count, size)
    return tuple(rank * each + min(rank, extra) for rank in range(size + 1))


def root_edges(count: int, size: int, root: int) -> Edges:
    """The root owns everything: a reduce-scatter becomes a reduce, and an all-gather a broadcast."""
    return (0,) * (root + 1) + (count,) * (size - root)
