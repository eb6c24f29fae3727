"""Explicit vectors for Numba, as LLVM vector types: the same source serves SSE, AVX2, AVX-512 and NEON.

A `Vector` is LANES floats and `Words` are LANES 32-bit integers; a number beside either fills every lane.
Products and sums may fuse, but nothing is reordered, and NaN and infinity keep their meaning.
"""

import json
import operator
import os
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template, signature
from numba.extending import lower_builtin, models, register_model

from mpitrain.kernels.cpu.target import TARGET_VARIABLE, Target

TARGET = Target(*json.loads(os.environ[TARGET_VARIABLE])) if TARGET_VARIABLE in os.environ else Target.host()
LANES = TARGET.lanes

OPTIONS: Any = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "no_rewrites": True}
function: Any = njit(**OPTIONS, forceinline=False)  # left unsaid, it would follow the caller
inline: Any = njit(**OPTIONS, forceinline=True)

Vector: TypeAlias = Any
Words: TypeAlias = Any
Code: TypeAlias = Any
"""An LLVM builder or value."""

I1, I32, I64, F32 = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()
FUSE = ("contract",)
FOREIGN = "foreign."


class LanesType(types.Type):
    def __init__(self, element: Code) -> None:
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(f"lanes_{element}")


register_model(LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
VECTOR, WORDS, FLAGS = LanesType(F32), LanesType(I32), LanesType(I1)


def define(result: Any, *arguments: Any, spelled: Any = None) -> Callable[[Any], Any]:
    """Lets kernels call `emit(builder, *values)` without the builder, or `spelled` as an operator."""

    def register(emit: Any) -> Any:
        key = spelled or emit
        template = make_concrete_template(key.__name__, key, [signature(result, *arguments)])
        infer_global(key, types.Function(template))

        @lower_builtin(key, *arguments)
        def lower(context: Any, builder: Code, _: Any, values: Any) -> Code:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.none else value

        return emit

    return register


def call(builder: Code, name: str, result: Code, *values: Code) -> Code:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def call_foreign(builder: Code, name: str, result: Code, *values: Code) -> Code:
    """For an intrinsic that this host may lack. Numba compiles for the host first, so it is named only in linking."""
    for symbol in FOREIGN + name, "__truncsfbf2":  # A host without bfloat16 names the latter to pass such operands.
        binding.add_symbol(symbol, 1)
    return call(builder, FOREIGN + name, result, *values)


def shuffle(builder: Code, a: Code, b: Code, lanes: list[int]) -> Code:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def swap_blocks(builder: Code, x: Code, y: Code, span: int) -> list[Code]:
    """Exchanges the odd runs of `span` lanes in `x` for the even ones in `y`: a step of a transposition."""
    lanes = [LANES + i - span if i & span else i for i in range(LANES)]
    return [shuffle(builder, x, y, [lane + shift for lane in lanes]) for shift in (0, span)]


@define(VECTOR, types.float32)
def splat(builder: Code, x: Code) -> Code:
    if isinstance(x.type, ir.VectorType):
        return x
    x = builder.trunc(x, I32) if x.type == I64 else x
    single = builder.insert_element(ir.Constant(ir.VectorType(x.type, LANES), None), x, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def binary(kind: Any, result: Any, spellings: list[Any], emit: Callable[..., Code]) -> None:
    number = types.float32 if kind is VECTOR else types.int64
    for spelled in spellings:
        for arguments in (kind, kind), (kind, number), (number, kind):
            define(result, *arguments, spelled=spelled)(lambda b, x, y: emit(b, splat(b, x), splat(b, y)))


def maximum(x: Vector, y: Vector) -> Vector:
    """`y` if either is NaN."""


binary(VECTOR, VECTOR, [operator.add, operator.iadd], lambda b, x, y: b.fadd(x, y, flags=FUSE))
binary(VECTOR, VECTOR, [operator.sub, operator.isub], lambda b, x, y: b.fsub(x, y, flags=FUSE))
binary(VECTOR, VECTOR, [operator.mul, operator.imul], lambda b, x, y: b.fmul(x, y, flags=FUSE))
binary(VECTOR, VECTOR, [operator.truediv], lambda b, x, y: b.fdiv(x, y))
binary(VECTOR, VECTOR, [maximum], lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
binary(VECTOR, FLAGS, [operator.lt], lambda b, x, y: b.fcmp_ordered("<", x, y))
binary(VECTOR, FLAGS, [operator.gt], lambda b, x, y: b.fcmp_ordered(">", x, y))
binary(WORDS, WORDS, [operator.add], lambda b, x, y: b.add(x, y))
binary(WORDS, WORDS, [operator.mul], lambda b, x, y: b.mul(x, y))
binary(WORDS, WORDS, [operator.xor], lambda b, x, y: b.xor(x, y))
binary(WORDS, WORDS, [operator.and_], lambda b, x, y: b.and_(x, y))
binary(WORDS, WORDS, [operator.lshift], lambda b, x, y: b.shl(x, y))
binary(WORDS, WORDS, [operator.rshift], lambda b, x, y: b.lshr(x, y))
binary(WORDS, FLAGS, [operator.lt], lambda b, x, y: b.icmp_unsigned("<", x, y))


@define(VECTOR, FLAGS, VECTOR, VECTOR)
@define(VECTOR, FLAGS, types.float32, VECTOR)
@define(VECTOR, FLAGS, VECTOR, types.float32)
@define(VECTOR, FLAGS, types.float32, types.float32)
def where(builder: Code, flags: Code, x: Code, y: Code) -> Code:
    return builder.select(flags, splat(builder, x), splat(builder, y))


@define(types.boolean, FLAGS)
def any_lane(builder: Code, flags: Code) -> Code:
    return call(builder, f"llvm.vector.reduce.or.v{LANES}i1", I1, flags)


@define(WORDS)
def lane_numbers(_: Code) -> Code:
    return ir.Constant(WORDS.llvm, list(range(LANES)))


@define(WORDS, types.int64)
def words(builder: Code, x: Code) -> Code:
    return splat(builder, x)


@define(WORDS, VECTOR)
@define(VECTOR, WORDS)
def reinterpret(builder: Code, x: Code) -> Code:
    """The same bits: a vector as words, or words as a vector."""
    return builder.bitcast(x, WORDS.llvm if x.type == VECTOR.llvm else VECTOR.llvm)


@define(VECTOR, WORDS)
def to_float(builder: Code, x: Code) -> Code:
    return builder.sitofp(x, VECTOR.llvm)


@define(VECTOR, VECTOR)
def sqrt(builder: Code, x: Code) -> Code:
    return call(builder, f"llvm.sqrt.v{LANES}f32", x.type, x)


def fold(builder: Code, x: Code, join: Callable[[Code, Code], Code]) -> Code:
    while (half := x.type.count // 2) > 0:
        x = join(*(shuffle(builder, x, x, list(range(start, start + half))) for start in (0, half)))
    return builder.extract_element(x, I32(0))


@define(types.float32, VECTOR)
def lane_sum(builder: Code, x: Code) -> Code:
    return fold(builder, x, builder.fadd)


@define(types.float32, VECTOR)
def lane_maximum(builder: Code, x: Code) -> Code:
    return fold(builder, x, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
