"""Matmuls of blocks that lie in cache, unrolled so that their sums stay in registers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mpitrain.kernels.cpu.native.arrays import (
    INDEX,
    INDICES,
    LINE,
    MATRIX,
    ROW,
    Matrix,
    block,
    element,
    fields,
    load,
    load_whole,
    prefetch,
    row_of,
    rows_of,
    store,
    store_whole,
)
from mpitrain.kernels.cpu.native.bfloat16 import add_pair_products, load_narrow, load_whole_narrow
from mpitrain.kernels.cpu.native.simd import (
    F32,
    FUSE,
    I64,
    LANES,
    TARGET,
    VECTOR,
    Code,
    define,
    function,
    splat,
    swap_blocks,
)

TILE_ROWS = 6
TILE_VECTORS = TARGET.registers // 8
"""With a vector of `b` for each and one value of `a`, the sums fill nearly all registers."""
TILE_WIDTH = TILE_VECTORS * LANES
UNROLL = 4
STREAMS = min(LANES, 8)
"""Rows that are read from main memory side by side. With 16, a Zen 5 loses up to a fifth of its bandwidth."""


def opaque(builder: Code, x: Code) -> Code:
    """Hides where `x` came from, so that LLVM keeps it in a register rather than derive it in every turn."""
    return builder.asm(ir.FunctionType(x.type, [x.type]), "", "=r,0", [x], side_effect=False)


def zeros(builder: Code, count: int) -> list[Code]:
    return [cgutils.alloca_once_value(builder, splat(builder, F32(0))) for _ in range(count)]


def add_product(builder: Code, total: Code, x: Code, y: Code) -> None:
    builder.store(builder.fadd(builder.load(total), builder.fmul(x, y, flags=FUSE), flags=FUSE), total)


def emit_tile(
    builder: Code,
    operands: tuple[Code, ...],
    rows: int,
    vectors: int,
    unroll: bool = False,
    flipped: bool = False,
    copy: Code = None,
    ahead: Code = None,
    add: Callable[..., None] = add_product,
) -> None:
    """out = start + a @ b for the operands in that order. No `vectors` means a part of one.

    Unroll only where the steps are constants: each further turn would need registers for its own offsets.
    `ahead` is a matrix with a row for each turn, which is fetched meanwhile.
    """
    out, start, a, b = operands
    get, put = (load_whole, store_whole) if vectors else (load, store)
    _, _, depth, a_stride, a_step = fields(builder, a)
    a_rows = [
        element(builder, a, I64(r)) if flipped else opaque(builder, element(builder, a, builder.mul(a_stride, I64(r))))
        for r in range(rows)
    ]
    columns = [I64(v * LANES) for v in range(vectors or 1)]
    sums = [zeros(builder, len(columns)) for _ in range(rows)]
    places = [(I64(r), column, total) for r in range(rows) for column, total in zip(columns, sums[r], strict=True)]
    for r, column, _ in places:
        if column.constant % LINE == 0:
            prefetch(builder, row_of(builder, out, r), column)

    def accumulate(k: Code) -> None:
        addresses = [builder.gep(row, [builder.mul(k, a_step)]) for row in a_rows]
        if copy is not None:
            run = ir.VectorType(F32, TILE_ROWS).as_pointer()
            target = builder.bitcast(element(builder, copy, builder.mul(k, I64(TILE_ROWS))), run)
            builder.store(builder.load(builder.bitcast(addresses[0], run), align=4), target, align=4)
        b_vectors = [get(builder, row_of(builder, b, k), column) for column in columns]
        for address, totals in zip(addresses, sums, strict=True):
            value = splat(builder, builder.load(address))
            for total, b_vector in zip(totals, b_vectors, strict=True):
                add(builder, total, value, b_vector)

    unrolled = I64(0)
    if unroll:
        unrolled = builder.and_(depth, I64(-UNROLL))
        with cgutils.for_range_slice(builder, I64(0), unrolled, I64(UNROLL)) as (k, _):
            for i in range(UNROLL):
                if ahead is not None and i % 2 == 0:
                    prefetch(builder, row_of(builder, ahead, builder.add(k, I64(i))), I64(0))
                accumulate(builder.add(k, I64(i)))
    with cgutils.for_range(builder, depth, start=unrolled) as loop:
        accumulate(loop.index)
    with builder.if_then(builder.icmp_signed(">", fields(builder, start)[1], I64(0))):
        for r, column, total in places:
            builder.store(builder.fadd(builder.load(total), get(builder, row_of(builder, start, r), column)), total)
    for r, column, total in places:
        put(builder, row_of(builder, out, r), column, builder.load(total))


def emit_both(builder: Code, pairs: Code, emit: Callable[..., None]) -> None:
    """A tile for operands that hold pairs of bfloat16s, and one for floats."""
    with builder.if_else(builder.icmp_signed("!=", pairs, I64(0))) as (with_pairs, with_floats):
        with with_pairs:
            emit(add=add_pair_products)
        with with_floats:
            emit(add=add_product)


@define(types.none, INDEX, MATRIX, MATRIX, MATRIX, MATRIX)
def whole_tile(builder: Code, pairs: Code, *operands: Code) -> None:
    emit_both(builder, pairs, partial(emit_tile, builder, operands, TILE_ROWS, TILE_VECTORS, unroll=True))


@define(types.none, INDEX, MATRIX, MATRIX, MATRIX, MATRIX)
@define(types.none, INDEX, MATRIX, MATRIX, MATRIX, MATRIX, MATRIX)
def flipped_tile(builder: Code, pairs: Code, *operands: Code) -> None:
    """A whole tile of a transposed `a`. A fifth operand gets a dense copy of `a`, for next to nothing."""
    tile = partial(emit_tile, builder, operands[:4], TILE_ROWS, TILE_VECTORS, True, True, *operands[4:])
    emit_both(builder, pairs, tile)


@define(types.none, INDEX, MATRIX, MATRIX, MATRIX, MATRIX, MATRIX)
def streaming_tile(builder: Code, pairs: Code, *operands: Code) -> None:
    """A tile two vectors wide, for an `a` that comes from main memory. The fifth operand is what to fetch."""
    emit_both(builder, pairs, partial(emit_tile, builder, operands[:4], TILE_ROWS, 2, unroll=True, ahead=operands[4]))


@define(types.none, INDEX, MATRIX, MATRIX, MATRIX, MATRIX)
def any_tile(builder: Code, pairs: Code, *operands: Code) -> None:
    """Up to TILE_ROWS rows, of either whole vectors or less than one."""
    _, rows, width, _, _ = fields(builder, operands[0])
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(builder.udiv(width, I64(LANES)), I64(TILE_ROWS)), rows), done)
    for vectors in range(TILE_VECTORS + 1):
        for count in range(1, TILE_ROWS + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(vectors * TILE_ROWS + count, builder.block)
            emit_both(builder, pairs, partial(emit_tile, builder, operands, count, vectors))
            builder.branch(done)
    builder.position_at_end(done)


@function
def multiply(pairs: int, out: Matrix, start: Matrix, a: Matrix, b: Matrix) -> None:
    """out = start + a @ b, at any size. A `start` without rows counts as zero, and `a` may be flipped."""
    r = 0
    while r < out.rows:
        rows, c = out.rows - r, 0
        if rows > TILE_ROWS:  # a tile of one or two rows would wait on its own sums
            rows = TILE_ROWS if rows > TILE_ROWS + 3 else rows // 2
        while c < out.width:
            width = min(TILE_WIDTH, out.width - c)
            if width > LANES:
                width -= width % LANES
            result, earlier = block(out, r, rows, c, width), block(start, r, start.rows, c, width)
            any_tile(pairs, result, earlier, block(a, r, rows, 0, a.width), block(b, 0, a.width, c, width))
            c += width
        r += rows


def emit_dots(
    builder: Code,
    sums: list[Code],
    x: Code,
    rows: list[Code],
    following: Code = None,
    narrow: bool = False,
    add: Callable[..., None] = add_product,
) -> None:
    """Adds each row's products with `x` to its vector of sums, and fetches as much again from `following`."""
    get_whole, get = (load_whole_narrow, load_narrow) if narrow else (load_whole, load)
    depth = fields(builder, x)[1]
    whole = builder.and_(depth, I64(-LANES))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (k, _):
        for ahead in range(0, 0 if following is None else len(rows) * LANES >> narrow, LINE):
            prefetch(builder, following, builder.add(builder.mul(k, I64(len(rows) >> narrow)), I64(ahead)))
        value = load_whole(builder, x, k)
        for row, total in zip(rows, sums, strict=True):
            add(builder, total, value, get_whole(builder, row, k))
    with builder.if_then(builder.icmp_signed("<", whole, depth)):
        value = load(builder, x, whole)
        for row, total in zip(rows, sums, strict=True):
            add(builder, total, value, get(builder, row, whole))


def lane_sums(builder: Code, sums: list[Code]) -> Code:
    vectors = [builder.load(total) for total in sums]
    while span := len(vectors) // 2:
        vectors = [builder.fadd(*swap_blocks(builder, vectors[i], vectors[i + span], span)) for i in range(span)]
    return vectors[0]


@define(VECTOR, ROW, MATRIX, INDEX, INDEX)
def dots(builder: Code, x: Code, others: Code, pairs: Code, narrow: Code) -> Code:
    """Lane i gets x . others[i]. Lanes beyond the last row repeat it. The rows that follow are fetched meanwhile.

    With `pairs` both hold pairs; with `narrow`, only the others do.
    """
    sums, rows = zeros(builder, LANES), rows_of(builder, others)

    def emit(**options: Any) -> None:
        for first in range(0, LANES, STREAMS):
            group, following = slice(first, first + STREAMS), row_of(builder, others, I64(first + STREAMS))
            emit_dots(builder, sums[group], x, rows[group], following, **options)

    with builder.if_else(builder.icmp_signed("!=", narrow, I64(0))) as (unlike, alike):
        with unlike:
            emit(narrow=True)
        with alike:
            emit_both(builder, pairs, emit)
    return lane_sums(builder, sums)


@define(VECTOR, ROW, MATRIX, INDICES, INDEX)
def listed_dots(builder: Code, x: Code, others: Code, numbers: Code, first: Code) -> Code:
    """Lane i gets x . others[numbers[first + i]]."""
    listed = (builder.load(element(builder, numbers, builder.add(first, I64(i)))) for i in range(LANES))
    sums = zeros(builder, LANES)
    emit_dots(builder, sums, x, [row_of(builder, others, builder.sext(number, I64)) for number in listed])
    return lane_sums(builder, sums)
