"""Launches the gradient's norm and AdamW."""

import numpy as np

from mpitrain.kernels.cuda.copies import sweep_bounds
from mpitrain.kernels.cuda.launcher import Launcher, blocks, type_name
from mpitrain.kernels.cuda.sums import RESIDENT
from mpitrain.kernels.interface import Adam, AdamRange, Array, Kernels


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


class OptimizerKernels(Kernels):
    launch: Launcher
    tabled: tuple[AdamRange, ...] | None = None
    """The ranges whose structs are on the device, in `table`."""

    def sum_squares(self, total: Array, x: Array) -> None:
        launch = self.launch
        if grid := min(blocks(blocks(x.size, 16)), RESIDENT * launch.device.multiprocessors):
            partials = launch.workspace(grid, dtype=np.float64)
            launch("optimizer.sum_squares", grid, partials, x, *sweep_bounds(launch, x), In=type_name(x))
            launch("optimizer.add_total", 1, total, partials, grid, In=type_name(x))

    def adamw(self, each: AdamRange, adam: Adam) -> None:
        self.launch(
            "optimizer.adamw", grid_of(each), range_struct(self.launch, each, 0), adam_struct(adam), In="float32"
        )

    def adamw_ranges(self, ranges: tuple[AdamRange, ...], adam: Adam) -> None:
        if ranges is not self.tabled:
            self.make_table(ranges)
        self.launch("optimizer.adamw_ranges", self.grid, self.table, self.count, adam_struct(adam), In="float32")

    def make_table(self, ranges: tuple[AdamRange, ...]) -> None:
        structs = []
        self.grid = 0
        for each in filter(grid_of, ranges):
            structs.append(self.launch.device.encode(range_struct(self.launch, each, self.grid)).tobytes())
            self.grid += grid_of(each)
        raw = np.frombuffer(b"".join(structs), np.uint8)
        self.table = self.empty(len(raw), np.uint8)
        self.upload(self.table, raw)
        self.count = len(structs)
        self.tabled = ranges
