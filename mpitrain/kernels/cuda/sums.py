"""Sums over rows, in two launches and a fixed order: blocks write partial sums, which a second kernel adds."""

from mpitrain.kernels.cuda.launcher import Launcher, blocks, dropout_struct
from mpitrain.kernels.interface import Array, Dropout

ROWS_AT_ONCE = 32  # in a block of residual_backward
RESIDENT = 4  # blocks on each multiprocessor


def add_partials(launch: Launcher, partials: Array, first: Array, second: Array | None = None) -> None:
    """`partials` is [outputs, parts, width]."""
    _, parts, width = partials.shape
    grid = blocks(width, 8), 1 if second is None else 2
    launch("rows.add_partials", grid, first, second, partials, parts, width, VECTOR=8)


def column_sum_grid(launch: Launcher, rows: int, width: int, vector: int) -> tuple[int, int]:
    """Blocks across the columns, and blocks down the rows, of which each leaves a partial sum."""
    across = blocks(width, 32 * vector)
    return across, min(blocks(rows, ROWS_AT_ONCE), max(1, RESIDENT * launch.device.multiprocessors // across))


def drop_and_sum(
    launch: Launcher, dbranch: Array | None, dbias: Array | None, dy: Array, dropout: Dropout | None
) -> None:
    if not dy.size:
        return
    rows, width = dy.shape
    vector = launch.vector(width, dbranch, dy)
    grid = column_sum_grid(launch, rows, width, vector)
    partials = None if dbias is None else launch.workspace(1, grid[1], width)
    launch("rows.residual_backward", grid, dbranch, partials, dy, rows, width, dropout_struct(dropout), VECTOR=vector)
    if dbias is not None:
        add_partials(launch, partials, dbias)
