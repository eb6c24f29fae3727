"""Tiles of pairs for instructions that multiply whole blocks: Intel's AMX and Arm's BFMMLA.

Both read the packed panels of `b` as they lie, and `a` row by row. They take UNIT_DEPTH pairs at a time, so both
operands are filled up with zeros. A tile is always whole: what lies beyond a matrix only gives sums that nobody reads.
"""

import itertools
import struct

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mpitrain.kernels.cpu.native.arrays import (
    BYTES,
    MATRIX,
    Matrix,
    Row,
    block,
    element,
    fields,
    flipped,
    load,
    load_whole,
    matrix_at,
    part_of,
    row_of,
    store,
    store_whole,
)
from mpitrain.kernels.cpu.native.bfloat16 import BFLOATS
from mpitrain.kernels.cpu.native.simd import (
    F32,
    I64,
    LANES,
    TARGET,
    VECTOR,
    Code,
    call_foreign,
    define,
    function,
    inline,
    shuffle,
    splat,
)
from mpitrain.kernels.cpu.native.threads import round_up
from mpitrain.kernels.cpu.native.tiles import TILE_ROWS, TILE_VECTORS, TILE_WIDTH, zeros
from mpitrain.kernels.cpu.native.transpose import transpose

HAS_UNIT = bool(TARGET.matrix_unit)
UNIT_ROWS, UNIT_DEPTH = {"AMX": (32, 16), "BFMMLA": (TILE_ROWS, 2), "": (TILE_ROWS, 1)}[TARGET.matrix_unit]
I8 = ir.IntType(8)
AMX_SIDE = 16
AMX_SHAPES = struct.pack("<B15x8H16x8B8x", 1, *[4 * AMX_SIDE] * 8, *[AMX_SIDE] * 8)
"""Palette 1, then the bytes in a row and the rows of each of the eight registers."""


def amx(builder: Code, name: str, *values: Code) -> None:
    call_foreign(builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def amx_move(builder: Code, name: str, register: int, x: Code, row: Code, column: Code) -> None:
    address = builder.bitcast(element(builder, row_of(builder, x, row), column), BYTES)
    amx(builder, name, I8(register), address, builder.mul(fields(builder, x)[3], I64(4)))


def emit_amx(builder: Code, sums: Code, a: Code, b: Code) -> None:
    """Registers 0 to 3 hold a square of sums, 4 and 5 its rows of `a`, and 6 and 7 its columns of `b`."""
    corners = list(itertools.product(range(2), repeat=2))
    for column in range(0, TILE_WIDTH, 2 * AMX_SIDE):
        for register in range(4):
            amx(builder, "tilezero", I8(register))
        with cgutils.for_range_slice(builder, I64(0), fields(builder, a)[2], I64(UNIT_DEPTH)) as (k, _):
            for i in range(2):
                amx_move(builder, "tileloadd64", 4 + i, a, I64(i * AMX_SIDE), k)
                amx_move(builder, "tileloadd64", 6 + i, b, k, I64(column + i * AMX_SIDE))
            for register, (i, j) in enumerate(corners):
                amx(builder, "tdpbf16ps", I8(register), I8(4 + i), I8(6 + j))
        for register, (i, j) in enumerate(corners):
            amx_move(builder, "tilestored64", register, sums, I64(i * AMX_SIDE), I64(column + j * AMX_SIDE))


def emit_bfmmla(builder: Code, sums: Code, a: Code, b: Code) -> None:
    """A vector holds two pairs of each of two rows of `a`, the same of two columns of `b`, or their four sums."""
    totals = [zeros(builder, TILE_WIDTH // 2) for _ in range(UNIT_ROWS // 2)]
    with cgutils.for_range_slice(builder, I64(0), fields(builder, a)[2], I64(UNIT_DEPTH)) as (k, _):

        def two_pairs(row: int) -> Code:
            address = element(builder, row_of(builder, a, I64(row)), k)
            return builder.load(builder.bitcast(address, ir.VectorType(F32, 2).as_pointer()), align=4)

        lefts = [shuffle(builder, two_pairs(r), two_pairs(r + 1), [0, 1, 2, 3]) for r in range(0, UNIT_ROWS, 2)]
        b_rows = [row_of(builder, b, builder.add(k, I64(i))) for i in range(2)]
        for c in range(0, TILE_WIDTH, 2):
            upper, lower = (load_whole(builder, row, I64(c - c % LANES)) for row in b_rows)
            right = shuffle(builder, upper, lower, [c % LANES + lane for lane in (0, 4, 1, 5)])
            for left, row in zip(lefts, totals, strict=True):
                operands = builder.load(row[c // 2]), builder.bitcast(left, BFLOATS), builder.bitcast(right, BFLOATS)
                builder.store(call_foreign(builder, "llvm.aarch64.neon.bfmmla", VECTOR.llvm, *operands), row[c // 2])
    for r, v in itertools.product(range(UNIT_ROWS), range(TILE_VECTORS)):
        left, right = map(builder.load, totals[r // 2][2 * v : 2 * v + 2])
        vector = shuffle(builder, left, right, [2 * (r % 2) + lane for lane in (0, 1, 4, 5)])
        store_whole(builder, row_of(builder, sums, I64(r)), I64(v * LANES), vector)


@define(types.none, MATRIX, MATRIX, MATRIX)
def whole_unit_tile(builder: Code, *operands: Code) -> None:
    if HAS_UNIT:
        {"AMX": emit_amx, "BFMMLA": emit_bfmmla}[TARGET.matrix_unit](builder, *operands)


@define(types.none)
def acquire_unit(builder: Code) -> None:
    if TARGET.matrix_unit == "AMX":
        shapes = cgutils.alloca_once_value(builder, cgutils.make_bytearray(AMX_SHAPES))
        amx(builder, "ldtilecfg", builder.bitcast(shapes, BYTES))


@define(types.none)
def release_unit(builder: Code) -> None:
    """Otherwise every switch of threads would save 8 KiB of registers."""
    if TARGET.matrix_unit == "AMX":
        amx(builder, "tilerelease")


@inline
def fill_up_panel(panel: Matrix) -> None:
    for k in range(panel.rows, round_up(panel.rows, UNIT_DEPTH)):
        for c in range(0, TILE_WIDTH, LANES):
            store_whole(panel[k], c, splat(0.0))


@function
def row_by_row(room: Row, a: Matrix) -> Matrix:
    """From the result of `paired`, which has filled up the rows of an `a` that is not transposed."""
    if a.step == 1:
        return a
    rows = matrix_at(room, 0, a.rows, a.width, round_up(a.width, LANES))
    transpose(rows, flipped(a))
    for r in range(rows.rows):
        store(part_of(rows[r], a.width, rows.stride - a.width), 0, splat(0.0))
    return rows


@function
def unit_tile(room: Row, out: Matrix, start: Matrix, a: Matrix, b: Matrix) -> None:
    """out = start + a @ b, for up to UNIT_ROWS rows and one panel."""
    sums = matrix_at(room, 0, UNIT_ROWS, TILE_WIDTH, TILE_WIDTH)
    whole_unit_tile(sums, a, b)
    start = block(start, 0, start.rows, 0, start.width if start.rows else 0)
    for r in range(out.rows):
        for c in range(0, out.width, LANES):
            store(out[r], c, load_whole(sums[r], c) + load(start[r], c))
