"""The exact sum of floats, rounded once. Each term is cut into the digits of one long integer, and those are summed.

The digits span only the magnitudes that the arrays hold, so most sums need two or three.
"""

import dataclasses
import itertools
from typing import Annotated

import numpy as np

from mpitrain.comm.algorithms import dispatch
from mpitrain.comm.buffers import Array, pieces
from mpitrain.comm.group import Call
from mpitrain.comm.progress import Steps
from mpitrain.comm.transports.memory import DeviceMemory
from mpitrain.comm.transports.regions import NOWHERE

PIECE = 1 << 16
"""Elements that are cut at a time, which bounds the memory."""
PRECISION = {2: 11, 4: 24, 8: 53}
"""By its bytes, the most bits of a float's significand."""
NO_EXPONENT = 1 << 12
Digits = Annotated[np.ndarray, "digits elements"]
"""In int64, the most significant first."""


def all_reduce(call: Call, x: Array, op: str) -> Steps:
    if isinstance(memory := call.memory, DeviceMemory):
        staged = yield from memory.download(x)
        yield from all_reduce(dataclasses.replace(call, memory=call.group.transports.host), staged, op)
        yield from memory.upload(x, staged)
        return
    for piece in pieces(x.view(x.real.dtype) if x.dtype.kind == "c" else x, PIECE):
        total = yield from _sum(dataclasses.replace(call, place=NOWHERE), piece)
        memory.run(np.copyto, piece, total, casting="unsafe")
        if op == "mean":
            memory.run(np.copyto, piece, piece.astype(np.float64) / call.group.size, casting="unsafe")


def _sum(call: Call, x: np.ndarray) -> Steps:
    """Gives float64 values that round to `x`'s type as the exact sums do."""
    precision = PRECISION[x.itemsize]
    values = call.memory.run(x.astype, np.float64)
    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, 0)
    _, exponents = np.frexp(finite[finite != 0])
    bounds = np.array([exponents.max(initial=-NO_EXPONENT), -exponents.min(initial=NO_EXPONENT), not is_finite.all()])
    yield from dispatch.all_reduce(call, bounds, "max")
    top, bottom, has_others = int(bounds[0]), -int(bounds[1]) - precision, bounds[2]

    base = 62 - call.group.size.bit_length()  # the bits of a digit, which leave room for all ranks' carries
    digits = call.memory.run(_cut, finite, top, base, count=max(-((bottom - top) // base), 1))
    yield from dispatch.all_reduce(call, digits[1:].ravel(), "sum")
    total = call.memory.run(_joined, digits, top, base, kept=precision + 3)
    if has_others:  # Infinities and NaN give one sum in any order, but for a NaN's own bits.
        others = np.where(is_finite, 0, values)
        yield from dispatch.all_reduce(call, others, "sum")
        total = np.where(others == 0, total, np.where(np.isnan(others), np.nan, others))
    return total


def _cut(values: np.ndarray, top: int, base: int, count: int) -> Digits:
    """For values below 2^top. A first digit of zeros is left for the carries."""
    digits = np.zeros((1 + count, len(values)), np.int64)
    for place in range(1, 1 + count):
        digit = np.trunc(np.ldexp(values, place * base - top))
        values = values - np.ldexp(digit, top - place * base)
        digits[place] = digit
    return digits


def _carry(digits: Digits, base: int) -> None:
    """Afterwards only the first digit may be negative."""
    for lower, higher in itertools.pairwise(digits[::-1]):
        higher += lower >> base
        lower &= (1 << base) - 1


def _joined(digits: Digits, top: int, base: int, kept: int) -> np.ndarray:
    """The leading `kept` bits. The last is set if any later one is, so that the next rounding is the only one."""
    _carry(digits, base)
    sign = np.where(digits[0] < 0, -1, 1)
    digits *= sign
    _carry(digits, base)
    leading = np.zeros_like(sign)
    exponent = np.full_like(sign, top + base)
    is_inexact = np.zeros(len(sign), bool)
    for digit in digits:
        room = kept - _bit_length(leading)
        taken = np.where(leading == 0, base, np.clip(room, 0, base))
        leading = leading << taken | digit >> (base - taken)
        is_inexact |= digit & ((1 << (base - taken)) - 1) != 0
        exponent -= taken
    surplus = np.maximum(_bit_length(leading) - kept, 0)
    is_inexact |= leading & ((1 << surplus) - 1) != 0
    return sign * np.ldexp((leading >> surplus | is_inexact).astype(np.float64), exponent + surplus)


def _bit_length(x: np.ndarray) -> np.ndarray:
    """It may be one too many, if more than 53 bits round up."""
    return np.frexp(x.astype(np.float64))[1].astype(np.int64)
