"""The work in each kernel's call: its FLOPs and the bytes that it moves. Plans, MFU and pipelines all rest on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpitrain.kernels.interface import Array, DeltaRule

Download = Callable[[Array], np.ndarray]
Work = Callable[[Sequence[Any], Download], tuple[float, float]]
"""From a call's arguments to its FLOPs and bytes."""
REPEATED = {"attend_backward": 1 / 5, "delta_rule_backward": 1 / 7}
"""The share of a backward pass's matmuls that repeats the forward pass, and so is no work of the model."""


class KernelCall(NamedTuple):
    kernel: str
    flops: float
    nbytes: float

    @property
    def model_flops(self) -> float:
        return self.flops * (1 - REPEATED.get(self.kernel, 0))


def itemsize(dtype: np.dtype) -> int:
    """A meta array's type is a record that names the real one, and takes no memory."""
    return (dtype[0].base if dtype.names else dtype).itemsize


def bytes_of(*values: Any) -> int:
    """Counts the arrays among the values, real or meta."""
    return sum(value.size * itemsize(value.dtype) for value in values if getattr(value, "ndim", 0))


def streaming(arguments: Sequence[Any], download: Download) -> tuple[float, float]:
    return 0.0, bytes_of(*arguments)


def product(arguments: Sequence[Any], download: Download) -> tuple[float, float]:
    out, left = arguments[:2]
    return 2.0 * out.size * left.shape[1], bytes_of(*arguments)


def lookup(rows_at: int, arguments: Sequence[Any], download: Download) -> tuple[float, float]:
    """The table's other rows are not touched."""
    return 0.0, 2 * bytes_of(arguments[rows_at])


def attention(matmuls: int, arguments: Sequence[Any], download: Download) -> tuple[float, float]:
    """Counts only the pairs that the mask lets through."""
    segments, settings = arguments[-2:]
    if settings.causal:
        keys = download(segments.positions).astype(np.int64) + 1
        pairs = (np.minimum(keys, settings.window) if settings.window else keys).sum()
    else:
        _, queries, _, keys = download(segments.table).astype(np.int64).T
        pairs = queries @ keys
    return 2.0 * matmuls * arguments[0].shape[1] * float(pairs), bytes_of(*arguments)


def recurrence(products: int, arguments: Sequence[Any], download: Download) -> tuple[float, float]:
    """Counts each token's products with the state. What chunks add to them is the back end's own affair."""
    (rule,) = (argument for argument in arguments if isinstance(argument, DeltaRule))
    return 2.0 * products * rule.v.size * rule.key_width, bytes_of(*arguments, *rule)


STREAMING = (
    *("upload", "transfer", "copy", "add", "scale", "sum_rows"),
    *("residual", "residual_backward", "activate", "activate_backward"),
    *("norm", "norm_backward", "head_norm", "head_norm_backward", "rotate"),
    *("gate", "gate_backward", "mix_rows", "mix_rows_backward"),
    *("convolve", "convolve_backward", "delta_gates", "delta_gates_backward"),
    *("add_as_fixed_point", "from_fixed_point"),
    *("logit_statistics", "loss", "loss_backward", "divergence", "top", "draw", "sum_squares"),
)
WORK: dict[str, Work] = dict.fromkeys(STREAMING, streaming) | {
    "adamw": lambda arguments, download: streaming(arguments[0], download),
    "matmul": product,
    "place_rows": partial(lookup, 1),
    "embed": partial(lookup, 0),
    "embed_backward": partial(lookup, 1),
    "attend": partial(attention, 2),
    "attend_backward": partial(attention, 5),
    "delta_rule": partial(recurrence, 3),
    "delta_rule_backward": partial(recurrence, 7),
}
FUSIONS = ("cross_entropy", "bias_activate_backward", "grouped_matmul", "grouped_weight_gradient", "adamw_ranges")
"""Each is priced as the plain kernels that define it."""
BOOKKEEPING = (
    *("empty", "pinned", "capacity", "row_stride", "address", "download", "download_all"),
    *("replay", "between_graphs", "drop_graphs", "mark", "follow", "synchronize"),
)
"""The methods of `Kernels` that compute nothing."""


def describe_call(kernel: str, arguments: Sequence[Any], download: Download = np.asarray) -> KernelCall:
    if kernel not in WORK:
        raise LookupError(f"the work of the kernel {kernel!r} is unknown; add it to kernels/work.py")
    return KernelCall(kernel, *WORK[kernel](arguments, download))
