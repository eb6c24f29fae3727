"""Launches the gradient's norm and AdamW."""

from typing import NamedTuple

import numpy as np

from mpitrain.kernels.cuda.copies import sweep_bounds
from mpitrain.kernels.cuda.launcher import Launcher, blocks, type_name
from mpitrain.kernels.cuda.sums import RESIDENT
from mpitrain.kernels.interface import Adam, AdamRange, Array


class RangeTable(NamedTuple):
    """Ranges as the device sees them."""

    ranges: tuple[AdamRange, ...]
    structs: Array
    length: int
    grid: int


def sum_squares(launch: Launcher, total: Array, x: Array) -> None:
    if grid := min(blocks(blocks(x.size, 16)), RESIDENT * launch.device.multiprocessors):
        partials = launch.workspace(grid, dtype=np.float64)
        launch("optimizer.sum_squares", grid, partials, x, *sweep_bounds(launch, x), In=type_name(x))
        launch("optimizer.add_total", 1, total, partials, grid, In=type_name(x))


def adam_struct(adam: Adam) -> tuple:
    values = [
        adam.gradient_scale,
        adam.beta1,
        1 - adam.beta1,
        adam.beta2,
        1 - adam.beta2,
        adam.lr / (1 - adam.beta1**adam.step),
        1 / (1 - adam.beta2**adam.step),
        adam.epsilon,
        adam.lr * adam.weight_decay,
    ]
    return tuple(map(float, values))


def grid_of(each: AdamRange) -> int:
    return blocks(blocks(each.master.size, 4))


def range_struct(launch: Launcher, each: AdamRange, first_block: int) -> tuple:
    arrays = each.master, each.rounded, each.first_moment, each.second_moment, each.gradient
    wide = np.dtype(np.float32)
    for x, dtype in zip(arrays, (wide, launch.dtype, wide, wide, wide), strict=True):
        if x is not None and (x.dtype != dtype or x.size != each.master.size or not x.flags.c_contiguous):
            raise ValueError(f"AdamW needs {each.master.size} contiguous {dtype}, not {x.shape} {x.dtype}")
    bounds = sweep_bounds(launch, *arrays)
    scales = float(each.lr_scale), float(each.lr_scale * each.decay_scale)
    return *arrays, *bounds, np.int64(each.decay_from), first_block, grid_of(each), *scales


def adamw(launch: Launcher, each: AdamRange, adam: Adam) -> None:
    launch("optimizer.adamw", grid_of(each), range_struct(launch, each, 0), adam_struct(adam), In="float32")


def range_table(launch: Launcher, ranges: tuple[AdamRange, ...]) -> RangeTable:
    structs, grid = [], 0
    for each in filter(grid_of, ranges):
        structs.append(launch.device.encode(range_struct(launch, each, first_block=grid)).tobytes())
        grid += grid_of(each)
    raw = np.frombuffer(b"".join(structs), np.uint8)
    on_device = launch.empty(len(raw), np.uint8)
    launch.device.write(on_device, raw)
    return RangeTable(ranges, on_device, len(structs), grid)


def adamw_ranges(launch: Launcher, table: RangeTable, adam: Adam) -> None:
    launch("optimizer.adamw_ranges", table.grid, table.structs, table.length, adam_struct(adam), In="float32")
