"""The interface's arguments, in the forms that the native kernels take."""

from typing import Any

import numpy as np

from mpitrain.kernels.cpu.target import NARROW_COLUMNS, NARROW_ROWS
from mpitrain.kernels.interface import Array, Attention, Dropout, Segments
from mpitrain.kernels.random import threshold

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid")
NO_DROPOUT = (0, 1.0, 0, 0, None, 0)
NO_WINDOW = 1 << 40


def mask(dropout: Dropout | None) -> tuple[Any, ...]:
    """The fields of `native.dropout.Mask`."""
    if dropout is None:
        return NO_DROPOUT
    rate, key = dropout.rate, int(dropout.key[0])
    return threshold(rate), 1 / (1 - rate), key, dropout.site, dropout.token_indices, dropout.first_column


def pattern(segments: Segments, attention: Attention) -> tuple[Any, ...]:
    """The fields of `native.segments.Pattern`."""
    return (
        segments.table,
        segments.positions,
        segments.key_rows,
        attention.head_width,
        attention.scale,
        attention.causal,
        wide(attention.bias),
        attention.buckets,
        attention.window or NO_WINDOW,
    )


def wide(weight: Array) -> Array:
    """For small weights, which are not worth a kernel that reads bfloat16."""
    return weight.astype(np.float32) if is_narrow(weight) else weight


def is_narrow(weight: Array | None) -> bool:
    return weight is not None and weight.itemsize == 2 and weight.dtype.type.__name__ == "bfloat16"


def as_floats(b: Array) -> tuple[Array, int]:
    """A matmul's right operand. If it has bfloat16s, two neighbours pass as one float, and the number says how."""
    if is_narrow(b) and b.T.flags.c_contiguous and len(b) % 2 == 0:
        return b.T.view(np.float32).T, NARROW_COLUMNS
    if is_narrow(b) and b.flags.c_contiguous and b.shape[1] % 2 == 0:
        return b.view(np.float32), NARROW_ROWS
    return wide(b), 0


def flat(x: Array) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.float32 and x.flags.c_contiguous
