"""Matrix multiplication.

A block of `b` is packed to lie in the second-level cache, and strips of `a` pass over it from the first.
Unlike a general BLAS, this never packs `a` in a pass of its own, fetches the next blocks meanwhile, and adds
the bias on the way out; all of which matters when one side is as small as a transformer's width.
With `pairs`, both operands are rounded to bfloat16 on the way: `b` as it is packed, and `a` a band at a time.
With `narrow`, `b` holds bfloat16s, two to a float, and gives the bits that its values would as floats.
"""

import math

from mpitrain.kernels.cpu.native.arrays import (
    LINE,
    Matrix,
    Row,
    block,
    flipped,
    load,
    load_whole,
    matrix_at,
    part_of,
    prefetch,
    store,
    store_whole,
)
from mpitrain.kernels.cpu.native.bfloat16 import converted, load_either, paired, pairs_down
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.matrix_units import (
    HAS_UNIT,
    UNIT_DEPTH,
    UNIT_ROWS,
    acquire_unit,
    fill_up_panel,
    release_unit,
    row_by_row,
    unit_tile,
)
from mpitrain.kernels.cpu.native.simd import LANES, function, inline, splat
from mpitrain.kernels.cpu.native.threads import Thread, ceiling, round_up, split
from mpitrain.kernels.cpu.native.tiles import (
    TILE_ROWS,
    TILE_WIDTH,
    dots,
    flipped_tile,
    multiply,
    streaming_tile,
    whole_tile,
)
from mpitrain.kernels.cpu.native.transpose import transpose
from mpitrain.kernels.cpu.target import NARROW_COLUMNS, NARROW_ROWS, SCRATCH

DEPTH, FLIPPED_DEPTH = 256, 128
"""A block's depth in floats or pairs. Fewer of a transposed `a`'s columns stay in cache: they share a few sets."""
WIDTH = 576 if LANES == 16 else 256
"""A processor with AVX-512 has a second-level cache of 1 MiB or more. A wider block reads `a` less often."""
BAND = math.lcm(8 * TILE_ROWS, UNIT_ROWS)
"""While this many rows of `a` are at work, the next are fetched."""
LATE_BANDS = 4
"""During the last bands, the next block of `b` is fetched too."""
SINGLE_ROWS, FEW_ROWS = 4, 160
"""Up to so many rows of `a`, transposing a weight matrix would cost more than it gains. Each has its own loop."""
PANEL = 2 * LANES
STRIP = (DEPTH + 1) * WIDTH
"""Where in scratch memory a strip of a transposed `a` lies, after the block of `b`."""
CONVERTED = STRIP + DEPTH * LINE
"""Where a band of `a`, or a panel of `b`, lies once it is rounded or widened."""
TURNED = CONVERTED + BAND * DEPTH
"""Where a matrix unit finds a band of a transposed `a`, row by row. Its sums follow."""


@inline
def panel_at(scratch: Row, depth: int, column: int, width: int) -> Matrix:
    """A packed block is panels of TILE_WIDTH columns. A spare row keeps them out of each other's cache sets."""
    return matrix_at(scratch, column * (round_up(depth, UNIT_DEPTH) + 1), depth, width, TILE_WIDTH)


@function
def pack_rows(scratch: Row, b: Matrix, pairs: int, narrow: int) -> None:
    depth = ceiling(b.rows, 2) if pairs else b.rows
    for k in range(depth):
        for c in range(0, b.width << narrow, TILE_WIDTH):
            target = panel_at(scratch, depth, c, TILE_WIDTH)[k]
            for i in range(0, TILE_WIDTH, LANES):
                store_whole(target, i, pairs_down(b, k, c + i, narrow) if pairs else load_either(b[k], c + i, narrow))


@function
def pack_columns(scratch: Row, b: Matrix, pairs: int, narrow: int) -> None:
    for c in range(0, b.width, TILE_WIDTH):  # a panel may spill into the next, which is then written over
        columns = flipped(block(b, 0, b.rows, c, min(TILE_WIDTH, b.width - c)))
        columns = converted(part_of(scratch, CONVERTED, 0), columns, pairs, narrow)
        transpose(panel_at(scratch, columns.width, c, columns.rows), columns)


@inline
def pack(scratch: Row, b: Matrix, depth: int, width: int, pairs: int, narrow: int) -> None:
    if narrow == NARROW_ROWS or (b.step == 1 and not narrow):
        pack_rows(scratch, b, pairs, min(narrow, 1))
    else:
        pack_columns(scratch, b, pairs, narrow)
    for c in range(0, width if HAS_UNIT and pairs else 0, TILE_WIDTH):
        fill_up_panel(panel_at(scratch, ceiling(depth, 2), c, TILE_WIDTH))


@inline
def block_of_b(b: Matrix, narrow: int, k: int, depth: int, column: int, width: int) -> Matrix:
    down, across = int(narrow == NARROW_COLUMNS), int(narrow == NARROW_ROWS)
    return block(b, k >> down, depth >> down, column >> across, width >> across)


@inline
def as_stored(x: Matrix) -> Matrix:
    return x if x.step == 1 else flipped(x)


@inline
def fetch(x: Matrix, row: int, column: int, lines: int) -> tuple[int, int]:
    """Asks for the next few cache lines of `x`, and returns where to go on."""
    while lines > 0 and row < x.rows:
        prefetch(x[row], column)
        lines, column = lines - 1, column + LINE
        if column >= x.width:
            row, column = row + 1, 0
    return row, column


@inline
def multiply_band(
    scratch: Row, pairs: int, out: Matrix, start: Matrix, a: Matrix, next_a: Matrix, next_b: Matrix
) -> None:
    """By the packed block. Between tiles, it fetches what comes next."""
    in_unit = HAS_UNIT and pairs != 0
    if pairs:
        a = paired(part_of(scratch, CONVERTED, 0), a)
    if in_unit:
        a = row_by_row(part_of(scratch, TURNED, 0), a)
    height = UNIT_ROWS if in_unit else TILE_ROWS
    depth, tiles = a.width, ceiling(out.rows, height) * ceiling(out.width, TILE_WIDTH)
    a_lines = ceiling(next_a.rows * ceiling(next_a.width, LINE), tiles)
    b_lines = ceiling(next_b.rows * ceiling(next_b.width, LINE), tiles)
    a_row = a_column = b_row = b_column = 0
    dense = flipped(matrix_at(scratch, STRIP, depth, TILE_ROWS, TILE_ROWS))
    for r in range(0, out.rows, height):
        rows = min(height, out.rows - r)
        strip = block(a, r, rows, 0, depth)
        for c in range(0, out.width, TILE_WIDTH):
            a_row, a_column = fetch(next_a, a_row, a_column, a_lines)
            b_row, b_column = fetch(next_b, b_row, b_column, b_lines)
            width = min(TILE_WIDTH, out.width - c)
            result, earlier = block(out, r, rows, c, width), block(start, r, start.rows, c, width)
            panel = panel_at(scratch, depth, c, width)
            if in_unit:
                unit_tile(part_of(scratch, TURNED + BAND * DEPTH, 0), result, earlier, strip, panel)
            elif rows < TILE_ROWS or width < TILE_WIDTH:
                multiply(pairs, result, earlier, strip, panel)
            elif a.step == 1:  # made anew, so that the compiler knows the step
                whole_tile(pairs, result, earlier, matrix_at(strip[0], 0, rows, depth, a.stride), panel)
            elif c == 0:
                flipped_tile(pairs, result, earlier, strip, panel, dense)
            else:
                flipped_tile(pairs, result, earlier, dense, panel)


@function
def block_bounds(depth: int, width: int, number: int, layers: int, pieces: int) -> tuple[int, int, int, int]:
    """First row, depth, first column and width of one of b's near-equal blocks; empty after the last."""
    k, k_stop = split(depth, number % layers, layers, LINE)
    c, c_stop = split(width, number // layers, pieces, TILE_WIDTH)
    return k, k_stop - k if c < c_stop else 0, c, c_stop - c


@function
def multiply_blocks(scratch: Row, pairs: int, narrow: int, out: Matrix, start: Matrix, a: Matrix, b: Matrix) -> None:
    deepest = DEPTH if a.step == 1 else FLIPPED_DEPTH
    layers = max(ceiling(a.width, 2 * deepest if pairs else deepest), 1)
    pieces, bands = ceiling(out.width, WIDTH), ceiling(out.rows, BAND)
    late = min(bands, LATE_BANDS)
    if pairs:
        acquire_unit()
    for number in range(pieces * layers):
        k, depth, c, width = block_bounds(a.width, out.width, number, layers, pieces)
        next_k, next_depth, next_c, next_width = block_bounds(a.width, out.width, number + 1, layers, pieces)
        next_b = as_stored(block_of_b(b, narrow, next_k, next_depth, next_c, next_width))
        earlier = out if k else start
        pack(scratch, block_of_b(b, narrow, k, depth, c, width), depth, width, pairs, narrow)
        for band in range(bands):
            r, left = band * BAND, out.rows - band * BAND
            if left > BAND:
                next_a = block(a, r + BAND, min(BAND, left - BAND), k, depth)
            else:
                next_a = block(a, 0, min(BAND, out.rows), next_k, next_depth)
            first, stop = split(next_b.rows, band - bands + late, late, 1) if band >= bands - late else (0, 0)
            multiply_band(
                scratch,
                pairs,
                block(out, r, min(BAND, left), c, width),
                block(earlier, r, earlier.rows, c, width),
                block(a, r, min(BAND, left), k, depth),
                as_stored(next_a),
                block(next_b, first, stop - first, 0, next_b.width),
            )
    if pairs:
        release_unit()


@function
def multiply_single_rows(
    scratch: Row, pairs: int, narrow: int, out: Matrix, start: Matrix, a: Matrix, weights: Matrix
) -> None:
    """By `weights` transposed, which are read once and where they lie."""
    if pairs:
        a = paired(scratch, a)
    for c in range(0, out.width, LANES):
        others = block(weights, c, min(LANES, out.width - c), 0, weights.width)
        if pairs and not narrow:
            others = paired(a[a.rows], others)
        for r in range(out.rows):
            store(out[r], c, dots(a[r], others, pairs, 0 if pairs else narrow) + load(start[r], c))


@inline
def few_rows_scratch(a: Matrix) -> int:
    if a.rows <= SINGLE_ROWS:
        return (SINGLE_ROWS + LANES) * round_up(ceiling(a.width, 2), LANES)
    return (round_up(a.rows, PANEL) + TILE_ROWS) * (round_up(a.width, LANES) + 2 * BAND)


@function
def multiply_swapped(
    scratch: Row, pairs: int, narrow: int, out: Matrix, start: Matrix, a: Matrix, weights: Matrix
) -> None:
    """out.T = weights @ a.T, so that the few rows are packed, and the weights stream past once where they lie."""
    depth, panels, padded = ceiling(a.width, 1 + pairs), ceiling(a.rows, PANEL), round_up(a.rows, PANEL)
    panel_size, nothing = round_up(depth, LANES) * PANEL, block(out, 0, 0, 0, 0)
    swapped = matrix_at(scratch, panels * panel_size, BAND, padded, padded)
    result = matrix_at(swapped[BAND], 0, padded, BAND, BAND)
    for c in range(0, panel_size, LANES):  # Lanes without a row would hold anything, and some values are slow.
        store_whole(scratch, (panels - 1) * panel_size + c, splat(0.0))
    for p in range(panels):
        rows = converted(swapped[0], block(a, p * PANEL, min(PANEL, a.rows - p * PANEL), 0, a.width), pairs, 0)
        transpose(matrix_at(scratch, p * panel_size, depth, PANEL, PANEL), rows)
    # Floats a turn: all of a strip's tiles together fetch the next strip.
    pace = ceiling(TILE_ROWS << pairs >> narrow, panels)
    for c in range(0, out.width, BAND):
        width = min(BAND, out.width - c)
        for r in range(0, width, TILE_ROWS):
            count = min(TILE_ROWS, width - r)
            strip = converted(result[padded], block(weights, c + r, count, 0, weights.width), pairs, narrow)
            strip = matrix_at(strip[0], 0, count, depth, strip.stride)  # made anew, so that the compiler knows the step
            for p in range(panels):
                tile = block(swapped, r, count, p * PANEL, PANEL)
                panel = matrix_at(scratch, p * panel_size, depth, PANEL, PANEL)
                if count == TILE_ROWS:
                    ahead = matrix_at(weights[c + r + TILE_ROWS], p * pace * depth, depth, pace, pace)
                    streaming_tile(pairs, tile, nothing, strip, panel, ahead)
                else:
                    multiply(pairs, tile, nothing, strip, panel)
        transpose(result, block(swapped, 0, width, 0, padded))
        for r in range(out.rows):
            target = part_of(out[r], c, width)
            for i in range(0, width, LANES):
                store(target, i, load_whole(result[r], i) + load(start[r], c + i))


@function
def threads_across(rows: int, width: int, threads: int) -> int:
    """The columns of the grid whose busiest thread is done first. Packing and reading count as a rim on its block."""
    best, least = 1, math.inf
    for across in range(1, threads + 1):
        most_rows = round_up(ceiling(rows, threads // across), TILE_ROWS)
        most_columns = min(round_up(ceiling(width, across), TILE_WIDTH), width)
        cost = (most_rows + 16) * (most_columns + 32)
        if cost < least:
            best, least = across, cost
    return best


@Kernel
def matmul(thread: Thread, out: Matrix, a: Matrix, b: Matrix, bias: Row, add: bool, pairs: bool, narrow: int) -> None:
    transposed = narrow == NARROW_COLUMNS or (b.stride == 1 and not narrow)
    few = out.rows <= FEW_ROWS and a.step == 1 and transposed and few_rows_scratch(a) <= SCRATCH
    across = thread.pool_size if few else threads_across(out.rows, out.width, thread.pool_size)
    r, r_stop = split(out.rows, thread.id // across, thread.pool_size // across, TILE_ROWS)
    c, c_stop = split(out.width, thread.id % across, across, LANES if few else TILE_WIDTH)
    rows, width = r_stop - r, c_stop - c
    if rows == 0 or width == 0:
        return
    start = out if add else matrix_at(bias, 0, bias.size, bias.size, 0)
    out, start = block(out, r, rows, c, width), block(start, r, start.rows, c, width if start.rows else 0)
    a, b = block(a, r, rows, 0, a.width), block_of_b(b, narrow, 0, a.width, c, width)
    if few and rows <= SINGLE_ROWS:
        multiply_single_rows(thread.scratch, pairs, narrow, out, start, a, flipped(b))
    elif few:
        multiply_swapped(thread.scratch, pairs, narrow, out, start, a, flipped(b))
    else:
        multiply_blocks(thread.scratch, pairs, narrow, out, start, a, b)


@Kernel
def matmul_by_depth(thread: Thread, out: Matrix, partial: Matrix, a: Matrix, b: Matrix, pairs: bool) -> None:
    """For a small result: the first thread adds its part to `out`, and each other fills a row of `partial`."""
    k, stop = split(a.width, thread.id, thread.pool_size, 1)
    start = out
    if thread.id:
        out = matrix_at(partial[thread.id - 1], 0, out.rows, out.width, out.width)
        start = block(out, 0, 0, 0, 0)
    a, b = block(a, 0, a.rows, k, stop - k), block(b, k, stop - k, 0, b.width)
    multiply_blocks(thread.scratch, pairs, 0, out, start, a, b)
