"""Products of bfloat16s, two at a time.

A pair is two bfloat16s that are neighbours along the summed axis, in the bits of one float. So a matrix of pairs is
moved, transposed and tiled like any other, at half the depth. Without AVX-512's or Arm's instruction for them,
plain arithmetic gives AVX-512's bits, more slowly than float32.

A weight matrix that is stored in bfloat16, or `narrow`, is such a matrix of pairs as it lies.
"""

from llvmlite import ir

from mpitrain.kernels.cpu.native.arrays import (
    INDEX,
    ROW,
    Matrix,
    Row,
    element,
    flipped,
    load,
    matrix_at,
    part_of,
    store_whole,
)
from mpitrain.kernels.cpu.native.simd import (
    FUSE,
    I32,
    I64,
    LANES,
    TARGET,
    VECTOR,
    Code,
    Vector,
    call,
    call_foreign,
    define,
    function,
    inline,
    reinterpret,
    shuffle,
    splat,
)
from mpitrain.kernels.cpu.native.threads import ceiling, round_up


class BfloatType(ir.Type):
    """LLVM has this type, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


I16 = ir.IntType(16)
BFLOATS = ir.VectorType(BfloatType(), 2 * LANES)
QUIET_NAN = 0x7FC00000


def rounded(builder: Code, x: Code) -> Code:
    """The bits of the nearest bfloat16s. Ties round to even, and NaN stays NaN."""
    bits = reinterpret(builder, x)
    odd = builder.and_(builder.lshr(bits, splat(builder, I32(16))), splat(builder, I32(1)))
    nearest = builder.add(bits, builder.add(odd, splat(builder, I32(0x7FFF))))
    bits = builder.select(builder.fcmp_unordered("uno", x, x), splat(builder, I32(QUIET_NAN)), nearest)
    return builder.trunc(builder.lshr(bits, splat(builder, I32(16))), ir.VectorType(I16, LANES))


@define(VECTOR, VECTOR, VECTOR)
def pair_neighbours(builder: Code, x: Code, y: Code) -> Code:
    """Lanes 0 and 1 of `x` make the first pair, and the last two of `y` the last."""
    if TARGET.has_avx512_bfloat16:
        both = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", BFLOATS, y, x)
    else:
        both = shuffle(builder, rounded(builder, x), rounded(builder, y), list(range(2 * LANES)))
    return builder.bitcast(both, VECTOR.llvm)


@define(VECTOR, VECTOR, VECTOR)
def pair_lanes(builder: Code, x: Code, y: Code) -> Code:
    """Each lane of `x` with the same lane of `y`."""
    both = builder.bitcast(pair_neighbours(builder, x, y), ir.VectorType(I16, 2 * LANES))
    order = [lane + half for lane in range(LANES) for half in (0, LANES)]
    return builder.bitcast(shuffle(builder, both, both, order), VECTOR.llvm)


def halves(builder: Code, pairs: Code) -> list[Code]:
    """The upper halves and the lower ones, as floats: the order in which the instruction adds them."""
    bits = reinterpret(builder, pairs)
    upper = builder.and_(bits, splat(builder, I32(-1 << 16)))
    lower = builder.shl(bits, splat(builder, I32(16)))
    return [reinterpret(builder, upper), reinterpret(builder, lower)]


def add_pair_products(builder: Code, total: Code, x: Code, y: Code) -> None:
    value = builder.load(total)
    operands = value, builder.bitcast(y, BFLOATS), builder.bitcast(x, BFLOATS)
    if TARGET.has_avx512_bfloat16:
        value = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR.llvm, *operands)
    elif TARGET.matrix_unit == "BFMMLA":
        value = call_foreign(builder, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", VECTOR.llvm, *operands)
    else:
        for left, right in zip(halves(builder, x), halves(builder, y), strict=True):
            value = builder.fadd(value, builder.fmul(left, right, flags=FUSE), flags=FUSE)
    builder.store(value, total)


@inline
def load_either(x: Row, i: int, narrow: int) -> Vector:
    return load_narrow(x, i) if narrow else load(x, i)


@inline
def pairs_down(x: Matrix, pair: int, column: int, narrow: int) -> Vector:
    """From rows 2 x `pair` and the next, which counts as zeros after the last."""
    second = part_of(x[2 * pair + 1], 0, x.width if 2 * pair + 1 < x.rows else 0)
    return pair_lanes(load_either(x[2 * pair], column, narrow), load_either(second, column, narrow))


@function
def paired(room: Row, a: Matrix) -> Matrix:
    """A left operand as pairs, which lie in `room` transposed if `a` is."""
    depth = ceiling(a.width, 2)
    if a.step == 1:
        pairs = matrix_at(room, 0, a.rows, depth, round_up(depth, LANES))
        for r in range(a.rows):
            for k in range(0, depth, LANES):
                store_whole(pairs[r], k, pair_neighbours(load(a[r], 2 * k), load(a[r], 2 * k + LANES)))
        return pairs
    pairs = matrix_at(room, 0, depth, a.rows, round_up(a.rows, LANES))
    for k in range(depth):
        for r in range(0, a.rows, LANES):
            store_whole(pairs[k], r, pairs_down(flipped(a), k, r, 0))
    return flipped(pairs)


def widen(builder: Code, bits: Code) -> Code:
    return reinterpret(builder, builder.shl(builder.zext(bits, ir.VectorType(I32, LANES)), splat(builder, I32(16))))


@define(VECTOR, ROW, INDEX)
def load_whole_narrow(builder: Code, pairs: Code, i: Code) -> Code:
    """As `load_whole`, from the i-th bfloat16 on."""
    address = element(builder, pairs, builder.lshr(i, I64(1)))
    return widen(builder, builder.load(builder.bitcast(address, ir.VectorType(I16, LANES).as_pointer()), align=4))


@define(VECTOR, ROW, INDEX)
def load_narrow(builder: Code, pairs: Code, i: Code) -> Code:
    """As `load`, from the i-th bfloat16 on."""
    bits = builder.bitcast(load(builder, pairs, builder.lshr(i, I64(1))), ir.VectorType(I16, 2 * LANES))
    return widen(builder, shuffle(builder, bits, bits, list(range(LANES))))


@function
def widened(room: Row, pairs: Matrix) -> Matrix:
    """The same values as floats, in `room`."""
    width = 2 * pairs.width
    floats, whole = matrix_at(room, 0, pairs.rows, width, round_up(width, LANES)), width - width % LANES
    for r in range(pairs.rows):
        for c in range(0, whole, LANES):
            store_whole(floats[r], c, load_whole_narrow(pairs[r], c))
        if whole < width:
            store_whole(floats[r], whole, load_narrow(pairs[r], whole))
    return floats


@inline
def converted(room: Row, weights: Matrix, pairs: int, narrow: int) -> Matrix:
    """Rows of weights in the form that the product takes: where they lie, if they have it."""
    if pairs and not narrow:
        return paired(room, weights)
    return widened(room, weights) if narrow and not pairs else weights
