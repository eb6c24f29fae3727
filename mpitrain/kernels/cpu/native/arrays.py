"""The kernels' views of memory: a matrix is rows at a stride, and `matrix[i]` is a row.

`load` and `store` move one vector and stop at the row's end, so no kernel has a loop for the remainder.
An absent array (None in Python) has empty rows: it loads as zeros, and ignores stores.
Single elements, `row[i]`, are not checked.
"""

import operator
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import make_attribute_wrapper, models, register_model

from mpitrain.kernels.cpu.native.simd import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    Code,
    call,
    define,
    lane_numbers,
    splat,
)

LINE = 16
"""Floats in a cache line."""
INDEX = types.int64
BYTES = ir.IntType(8).as_pointer()


class ArrayType(types.Type):
    def __init__(self, dtype: Any, dimensions: int) -> None:
        self.dtype, self.dimensions = dtype, dimensions
        self.fields = ("size",) if dimensions == 1 else ("rows", "width", "stride", "step")
        super().__init__(f"{dtype}_{dimensions}d")


@register_model(ArrayType)
class ArrayModel(models.StructModel):
    def __init__(self, manager: Any, kind: ArrayType) -> None:
        fields = [("data", types.CPointer(kind.dtype)), *((name, INDEX) for name in kind.fields)]
        super().__init__(manager, kind, fields)


for field in ("size", "rows", "width", "stride", "step"):
    make_attribute_wrapper(ArrayType, field, field)

ROW, MATRIX = ArrayType(types.float32, 1), ArrayType(types.float32, 2)
INDICES, TABLE, DOUBLES = ArrayType(types.int32, 1), ArrayType(types.int32, 2), ArrayType(types.float64, 1)
LONGS = ArrayType(types.int64, 1)
Row: TypeAlias = Annotated[Any, ROW]
Matrix: TypeAlias = Annotated[Any, MATRIX]
"""Its `step`, from column to column, is 1 except in a transposed operand of a product."""
Indices: TypeAlias = Annotated[Any, INDICES]
Table: TypeAlias = Annotated[Any, TABLE]
Doubles: TypeAlias = Annotated[Any, DOUBLES]
Longs: TypeAlias = Annotated[Any, LONGS]


def pack(builder: Code, *values: Code) -> Code:
    whole = ir.Constant(ir.LiteralStructType([value.type for value in values]), None)
    for i, value in enumerate(values):
        whole = builder.insert_value(whole, value, i)
    return whole


def fields(builder: Code, x: Code) -> list[Code]:
    return [builder.extract_value(x, i) for i in range(len(x.type.elements))]


def element(builder: Code, x: Code, i: Code) -> Code:
    return builder.gep(builder.extract_value(x, 0), [i])


for kind in ROW, INDICES, DOUBLES:
    define(kind.dtype, kind, INDEX, spelled=operator.getitem)(lambda b, x, i: b.load(element(b, x, i)))
    define(types.none, kind, INDEX, kind.dtype, spelled=operator.setitem)(
        lambda b, x, i, value: b.store(value, element(b, x, i))
    )


@define(ROW, MATRIX, INDEX, spelled=operator.getitem)
@define(INDICES, TABLE, INDEX, spelled=operator.getitem)
def row_of(builder: Code, x: Code, i: Code) -> Code:
    data, _, width, stride, _ = fields(builder, x)
    return pack(builder, builder.gep(data, [builder.mul(i, stride)]), width)


def rows_of(builder: Code, x: Code) -> list[Code]:
    """The first LANES rows. If there are fewer, the last is repeated."""
    last = builder.sub(builder.extract_value(x, 1), I64(1))
    numbers = [builder.select(builder.icmp_signed("<", I64(i), last), I64(i), last) for i in range(LANES)]
    return [row_of(builder, x, number) for number in numbers]


@define(ROW, ROW, INDEX, INDEX)
def part_of(builder: Code, x: Code, start: Code, size: Code) -> Code:
    return pack(builder, element(builder, x, start), size)


@define(MATRIX, ROW, INDEX, INDEX, INDEX, INDEX)
def matrix_at(builder: Code, x: Code, start: Code, rows: Code, width: Code, stride: Code) -> Code:
    return pack(builder, element(builder, x, start), rows, width, stride, I64(1))


@define(MATRIX, MATRIX, INDEX, INDEX, INDEX, INDEX)
def block(builder: Code, x: Code, row: Code, rows: Code, column: Code, width: Code) -> Code:
    data, _, _, stride, step = fields(builder, x)
    start = builder.add(builder.mul(row, stride), builder.mul(column, step))
    return pack(builder, builder.gep(data, [start]), rows, width, stride, step)


@define(MATRIX, MATRIX)
def flipped(builder: Code, x: Code) -> Code:
    data, rows, width, stride, step = fields(builder, x)
    return pack(builder, data, width, rows, step, stride)


@define(INDICES, ROW)
def as_indices(builder: Code, x: Code) -> Code:
    data, size = fields(builder, x)
    return pack(builder, builder.bitcast(data, I32.as_pointer()), size)


def vector_address(builder: Code, x: Code, i: Code) -> Code:
    return builder.bitcast(element(builder, x, i), VECTOR.llvm.as_pointer())


@define(VECTOR, ROW, INDEX)
def load_whole(builder: Code, x: Code, i: Code) -> Code:
    """Without looking for the row's end."""
    return builder.load(vector_address(builder, x, i), align=4)


@define(types.none, ROW, INDEX, VECTOR)
def store_whole(builder: Code, x: Code, i: Code, value: Code) -> None:
    builder.store(value, vector_address(builder, x, i), align=4)


def by_room(builder: Code, x: Code, i: Code, whole: Any, masked: Any) -> None:
    """Emits `whole()` for a vector inside the row, and `masked(flags)` for one across its end."""
    size = builder.extract_value(x, 1)
    fits = builder.icmp_signed("<=", i, builder.sub(size, I64(LANES)))
    with builder.if_else(fits, likely=True) as (inside, outside):
        with inside:
            whole()
        with outside, builder.if_then(builder.icmp_signed("<", i, size), likely=False):
            masked(builder.icmp_signed("<", lane_numbers(builder), splat(builder, builder.sub(size, i))))


@define(VECTOR, ROW, INDEX)
@define(VECTOR, ROW, INDEX, types.float32)
def load(builder: Code, x: Code, i: Code, beyond: Code = None) -> Code:
    """Lanes past the row's end get `beyond`, or zero."""
    beyond = splat(builder, F32(0) if beyond is None else beyond)
    result = cgutils.alloca_once_value(builder, beyond)

    def masked(flags: Code) -> None:
        arguments = vector_address(builder, x, i), I32(4), flags, beyond
        builder.store(call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR.llvm, *arguments), result)

    by_room(builder, x, i, lambda: builder.store(load_whole(builder, x, i), result), masked)
    return builder.load(result)


@define(types.none, ROW, INDEX, VECTOR)
def store(builder: Code, x: Code, i: Code, value: Code) -> None:
    def masked(flags: Code) -> None:
        arguments = value, vector_address(builder, x, i), I32(4), flags
        call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)

    by_room(builder, x, i, lambda: store_whole(builder, x, i, value), masked)


@define(types.none, ROW, INDEX)
def prefetch(builder: Code, x: Code, i: Code) -> None:
    """Any address will do."""
    address = builder.bitcast(element(builder, x, i), BYTES)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
