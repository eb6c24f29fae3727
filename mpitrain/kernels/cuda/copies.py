"""Copies and sums between arrays of any types and strides."""

from typing import Any

import numpy as np

from mpitrain.kernels.cuda.launcher import Launcher, blocks, type_name
from mpitrain.kernels.interface import Array

AXES = 4


def sweep_bounds(launch: Launcher, *arrays: Array | None) -> tuple[np.int64, np.int64]:
    """`sweep`'s count and aligned: how many elements, and how many go singly before all arrays are aligned."""
    flat = [x for x in arrays if x is not None]
    count = flat[0].size
    for skipped in range(min(count, 16)):
        if not [x for x in flat if (launch.device.address(x) + skipped * x.itemsize) % 16]:
            return np.int64(count), np.int64(skipped)
    return np.int64(count), np.int64(count)


def axes(values: list[int], rest: int) -> tuple:
    if len(values) > AXES:
        raise ValueError(f"a strided copy has at most {AXES} axes")
    return tuple(map(np.int64, [rest] * (AXES - len(values)) + values))


def copy(launch: Launcher, out: Array, x: Array | None, add: bool = False) -> None:
    """`x` is broadcast, and None stands for zeros."""
    if not out.size:
        return
    types = type_name(out), type_name(out if x is None else x)
    if types[0] == types[1] and not add:  # the bits as they are
        types = (f"uint{8 * out.itemsize}",) * 2
    settings: dict[str, Any] = {"Out": types[0], "In": types[1], "ADD": add}
    if out.flags.c_contiguous and (x is None or (x.flags.c_contiguous and x.size == out.size)):
        launch("copy.copy_flat", blocks(blocks(out.size, 8)), out, x, *sweep_bounds(launch, out, x), **settings)
        return
    if x is not None and np.broadcast_shapes(out.shape, x.shape) != out.shape:
        raise ValueError(f"cannot copy shape {x.shape} into shape {out.shape}")
    out_strides, x_strides = (
        [] if y is None else [step // y.itemsize * (n > 1) for step, n in zip(y.strides, y.shape, strict=True)]
        for y in (out, x)
    )
    strided = (out, axes(out_strides, 0)), (x, axes(x_strides, 0))
    launch("copy.copy_strided", blocks(out.size), *strided, np.int64(out.size), axes([*out.shape], 1), **settings)


def scale(launch: Launcher, x: Array, factor: float) -> None:
    name = type_name(x)
    launch("copy.scale", blocks(x.size), x, np.int64(x.size), float(factor), Out=name, In=name, ADD=True)
