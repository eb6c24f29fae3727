"""Turns a function into a kernel: an entry point that reads the arguments from a job's 8-byte slots.

A job is the entry's address, the numbers of parts and workers, the scratch's address and size, then the arguments.
"""

import typing
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

from mpitrain.kernels.cpu.native.arrays import ArrayType, pack
from mpitrain.kernels.cpu.native.simd import F32, I64, Code, inline
from mpitrain.kernels.cpu.native.threads import JOB, Thread

SCALARS = {int: types.int64, bool: types.int64, float: types.float32, np.uint64: types.uint64}
CODES = {types.int64: "q", types.uint64: "Q", types.float32: "d"}


def numba_type(annotation: Any) -> Any:
    if annotation in SCALARS:
        return SCALARS[annotation]
    if hasattr(annotation, "__metadata__"):
        return annotation.__metadata__[0]
    return types.NamedTuple(parameter_types(annotation), annotation)


def parameter_types(annotated: Any) -> list[Any]:
    hints = typing.get_type_hints(annotated, include_extras=True)
    return [numba_type(hint) for name, hint in hints.items() if name != "return"]


def members(kind: Any) -> tuple[Any, ...]:
    return kind.types


def codes(kind: Any) -> Iterator[str]:
    if isinstance(kind, types.BaseTuple):
        for member in members(kind):
            yield from codes(member)
    else:
        yield (f"{np.dtype(kind.dtype.name).char}{kind.dimensions}" if isinstance(kind, ArrayType) else CODES[kind])


def word(builder: Code, address: Code, i: int) -> Code:
    return builder.load(builder.gep(builder.inttoptr(address, I64.as_pointer()), [I64(i)]))


def read_array(builder: Code, kind: ArrayType, layout: Code, address: Code) -> Code:
    """After its header a NumPy array holds data, ndim, shape and strides, as NumPy's C interface promises."""
    before = builder.block
    with builder.if_then(builder.icmp_unsigned("!=", address, I64(0))):
        data, shape, strides = (word(builder, address, object.__basicsize__ // 8 + i) for i in (0, 2, 3))
        sizes = [word(builder, shape, i) for i in range(kind.dimensions)]
        if kind.dimensions == 2:
            sizes += [builder.sdiv(word(builder, strides, i), I64(kind.dtype.bitwidth // 8)) for i in range(2)]
        present, source = pack(builder, builder.inttoptr(data, layout.elements[0]), *sizes), builder.block
    array = builder.phi(layout)
    array.add_incoming(present, source)
    array.add_incoming(ir.Constant(layout, None), before)
    return array


def read(context: Any, builder: Code, kind: Any, slots: Iterator[Code]) -> Code:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [read(context, builder, member, slots) for member in members(kind)])
    slot = next(slots)
    if isinstance(kind, ArrayType):
        return read_array(builder, kind, context.get_value_type(kind), slot)
    return builder.fptrunc(builder.bitcast(slot, ir.DoubleType()), F32) if kind is types.float32 else slot


class Kernel:
    """Decorates `body(thread, *arguments)`, which each thread of a call runs. Annotations give the types."""

    def __init__(self, body: Any) -> None:
        self.body = body
        self.arguments = types.Tuple(parameter_types(body)[1:])

    def signature(self) -> list[str]:
        """A `struct` code for each number; NumPy's code and the dimensions for each array."""
        return list(codes(self.arguments))

    def entry(self) -> Any:
        body, everything = inline(self.body), types.Tuple([numba_type(Thread), *self.arguments])

        def emit(context: Any, builder: Code, _: Any, values: Any) -> Code:
            job, part = values
            slots = (builder.load(builder.gep(job, [I64(i)])) for i in range(1, 5 + len(self.signature())))
            parts, workers, address, size = (next(slots) for _ in range(4))
            worker = builder.udiv(builder.mul(part, workers), parts)
            scratch = builder.gep(builder.inttoptr(address, F32.as_pointer()), [builder.mul(worker, size)])
            thread = pack(builder, part, parts, pack(builder, scratch, size))
            return pack(builder, thread, *(read(context, builder, kind, slots) for kind in self.arguments))

        arguments: Any = intrinsic(lambda _, job, part: (everything(job, part), emit))
        return cfunc(types.void(JOB, types.int64), error_model="numpy")(lambda job, part: body(*arguments(job, part)))
