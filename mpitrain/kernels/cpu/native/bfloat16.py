"""Matmuls of operands that are rounded to bfloat16 a block at a time, by a BLAS whose function is passed in."""

from llvmlite import ir
from numba import types

from mpitrain.kernels.cpu.native.arrays import (
    INDEX,
    MATRIX,
    ROW,
    Matrix,
    Row,
    block,
    fields,
    load,
    matrix_at,
    part_of,
    store,
)
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.matmul import as_stored
from mpitrain.kernels.cpu.native.simd import F32, I32, LANES, VECTOR, Code, define, function, reinterpret, splat
from mpitrain.kernels.cpu.native.threads import Thread, round_up, split
from mpitrain.kernels.cpu.target import BFLOAT16_BLOCK

ROW_MAJOR, PLAIN, TRANSPOSED = 101, 111, 112
"""CBLAS's constants."""
TILE = 32
"""The bfloat16s in a cache line, and in a row of an AMX tile."""
HALVES = ir.VectorType(ir.IntType(16), LANES)


@define(types.none, ROW, INDEX, VECTOR)
def store_bfloat16(builder: Code, x: Code, i: Code, value: Code) -> None:
    """From the i-th bfloat16 in `x`'s memory on. Ties round to even, and NaN stays NaN."""
    bits = reinterpret(builder, value)
    odd = builder.and_(builder.lshr(bits, splat(builder, I32(16))), splat(builder, I32(1)))
    nearest = builder.add(bits, builder.add(odd, splat(builder, I32(0x7FFF))))
    bits = builder.select(builder.fcmp_unordered("uno", value, value), splat(builder, I32(0x7FC00000)), nearest)
    place = builder.gep(builder.bitcast(fields(builder, x)[0], HALVES.element.as_pointer()), [i])
    halves = builder.trunc(builder.lshr(bits, splat(builder, I32(16))), HALVES)
    builder.store(halves, builder.bitcast(place, HALVES.as_pointer()), align=2)


@function
def rounded(scratch: Row, x: Matrix) -> Matrix:
    """A copy as `x` is stored. Only `gemm` can read it, since its stride counts bfloat16s."""
    stored = as_stored(x)
    stride = round_up(stored.width, TILE)
    for r in range(stored.rows):
        for c in range(0, stored.width, LANES):
            store_bfloat16(scratch, r * stride + c, load(stored[r], c))
    return matrix_at(scratch, 0, x.rows, x.width, stride)


@define(types.none, INDEX, MATRIX, MATRIX, INDEX, MATRIX, INDEX, types.float32)
def gemm(builder: Code, address: Code, out: Code, a: Code, a_flag: Code, b: Code, b_flag: Code, beta: Code) -> None:
    """out = a @ b + beta out"""
    out_data, rows, width, out_stride, _ = fields(builder, out)
    a_data, _, depth, a_stride, _ = fields(builder, a)
    b_data, _, _, b_stride, _ = fields(builder, b)
    # NumPy gives a single row any stride, and the BLAS refuses a short one.
    out_stride = builder.select(builder.icmp_signed("<", out_stride, width), width, out_stride)
    flags = I32(ROW_MAJOR), builder.trunc(a_flag, I32), builder.trunc(b_flag, I32)
    values = *flags, rows, width, depth, F32(1), a_data, a_stride, b_data, b_stride, beta, out_data, out_stride
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, kind.as_pointer()), values)


@Kernel
def bfloat16_matmul(thread: Thread, out: Matrix, a: Matrix, b: Matrix, bias: Row, add: bool, address: int) -> None:
    """Threads share the result's longer side. The depth is above 0."""
    top, bottom, left, right = 0, out.rows, 0, out.width
    if out.rows >= out.width:
        top, bottom = split(out.rows, thread.id, thread.pool_size, TILE)
    else:
        left, right = split(out.width, thread.id, thread.pool_size, TILE)
    if bias.size:
        for r in range(top, bottom):
            for c in range(left, right, LANES):
                store(out[r], c, load(bias, c))
    size = BFLOAT16_BLOCK
    a_room, b_room = thread.scratch, part_of(thread.scratch, size * size // 2, size * size // 2)
    a_flag, b_flag = PLAIN if a.step == 1 else TRANSPOSED, PLAIN if b.step == 1 else TRANSPOSED
    for c in range(left, right, size):
        for k in range(0, a.width, size):
            width, depth = min(size, right - c), min(size, a.width - k)
            b_block, beta = rounded(b_room, block(b, k, depth, c, width)), 1.0 if add or bias.size or k else 0.0
            for r in range(top, bottom, size):
                rows = min(size, bottom - r)
                a_block = rounded(a_room, block(a, r, rows, k, depth))
                gemm(address, block(out, r, rows, c, width), a_block, a_flag, b_block, b_flag, beta)
