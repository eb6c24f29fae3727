"""Gradients as integers, whose sums have no order. Every length here is a multiple of BLOCK."""

from llvmlite import ir
from numba import types

from mpitrain.kernels.cpu.native.arrays import INDEX, LONGS, Longs, Matrix, Row, element, load_whole, store_whole
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.simd import (
    F32,
    I64,
    LANES,
    VECTOR,
    WORDS,
    Code,
    any_lane,
    call,
    define,
    lane_sum,
    reinterpret,
    splat,
    where,
)
from mpitrain.kernels.cpu.native.threads import Thread, own_range
from mpitrain.kernels.fixed_point import BLOCK, FRACTION_BITS, LIMIT

WIDE = ir.VectorType(I64, LANES)
LOW_BITS = 31


def wide_address(builder: Code, sums: Code, i: Code) -> Code:
    return builder.bitcast(element(builder, sums, i), WIDE.as_pointer())


def times_power_of_two(builder: Code, x: Code, exponent: int) -> Code:
    return builder.fmul(x, splat(builder, F32(2.0**exponent)))


@define(types.none, LONGS, INDEX, VECTOR)
def add_rounded(builder: Code, sums: Code, i: Code, x: Code) -> None:
    """In two halves, since AVX2 converts vectors only to 32 bits."""

    def rounded(value: Code) -> Code:
        return call(builder, f"llvm.rint.v{LANES}f32", VECTOR.llvm, value)

    scaled = times_power_of_two(builder, x, FRACTION_BITS - LOW_BITS)
    high = rounded(scaled)
    low = rounded(times_power_of_two(builder, builder.fsub(scaled, high), LOW_BITS))
    high, low = (builder.sext(builder.fptosi(half, WORDS.llvm), WIDE) for half in (high, low))
    term = builder.add(builder.shl(high, ir.Constant(WIDE, [LOW_BITS] * LANES)), low)
    address = wide_address(builder, sums, i)
    builder.store(builder.add(builder.load(address, align=8), term), address, align=8)


@define(VECTOR, LONGS, INDEX)
def load_as_floats(builder: Code, sums: Code, i: Code) -> Code:
    whole = builder.sitofp(builder.load(wide_address(builder, sums, i), align=8), VECTOR.llvm)
    return times_power_of_two(builder, whole, -FRACTION_BITS)


@Kernel
def add_as_fixed_point(thread: Thread, sums: Longs, peaks: Matrix, x: Row) -> None:
    """Each thread leaves a vector of its largest magnitudes in its row of `peaks`."""
    peak = splat(0.0)
    for vector in own_range(thread, x.size // LANES):
        c = vector * LANES
        value = load_whole(x, c)
        magnitude = reinterpret(value) & 0x7FFFFFFF  # As words, NaN is above infinity.
        if any_lane(0 < magnitude):  # noqa: SIM300  Most of an embedding's gradient is zero.
            peak = where(reinterpret(peak) < magnitude, reinterpret(magnitude), peak)
            add_rounded(sums, c, where(reinterpret(magnitude) < LIMIT, value, 0.0))
            store_whole(x, c, splat(0.0))
    store_whole(peaks[thread.id], 0, peak)


@Kernel
def from_fixed_point(thread: Thread, out: Row, squares: Row, sums: Longs) -> None:
    for number in own_range(thread, squares.size):
        total = splat(0.0)
        for c in range(number * BLOCK, (number + 1) * BLOCK, LANES):
            value = load_as_floats(sums, c)
            store_whole(out, c, value)
            total += value * value
        squares[number] = lane_sum(total)
