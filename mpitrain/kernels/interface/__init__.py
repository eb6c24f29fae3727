"""The fused operations that a back end provides. `reference.py` is their specification.

Every operation writes into buffers that it is given, outputs first, and accepts zero rows. A row is a token: there
is no batch axis. Gradients of parameters are always added to, never overwritten. Arrays are contiguous, except that
operands of `copy`, `matmul`, `head_norm`, `rotate`, attention and the delta net may be column ranges of a wider
matrix. Equal calls give equal bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated

import numpy as np

from mpitrain.kernels.interface.attention import AttentionInterface
from mpitrain.kernels.interface.delta_net import DeltaNetInterface
from mpitrain.kernels.interface.experts import ExpertInterface
from mpitrain.kernels.interface.head import HeadInterface
from mpitrain.kernels.interface.memory import MemoryInterface
from mpitrain.kernels.interface.operands import (
    CHUNK,
    NO_LABEL,
    Accum,
    Adam,
    AdamRange,
    Array,
    Attention,
    DeltaRule,
    Draws,
    Dropout,
    Float,
    Index,
    Mark,
    Segments,
    Spans,
    T,
)
from mpitrain.kernels.interface.optimizer import OptimizerInterface
from mpitrain.kernels.interface.rows import RowInterface

__all__ = [
    "CHUNK",
    "NO_LABEL",
    "Accum",
    "Adam",
    "AdamRange",
    "Array",
    "Attention",
    "DeltaRule",
    "Draws",
    "Dropout",
    "Float",
    "Index",
    "Kernels",
    "Mark",
    "Segments",
    "Spans",
    "T",
]


def groups(sizes: Sequence[int], stacked: Array) -> Iterator[tuple[slice, Array]]:
    """Each group that has rows: where they lie, and its matrix."""
    height, start = len(stacked) // len(sizes), 0
    for group, size in enumerate(sizes):
        if size:
            yield slice(start, start + size), stacked[group * height : (group + 1) * height]
        start += size


class Kernels(
    MemoryInterface,
    RowInterface,
    AttentionInterface,
    ExpertInterface,
    DeltaNetInterface,
    HeadInterface,
    OptimizerInterface,
):
    dtype: np.dtype
    sum_dtype: np.dtype
    description: str
    """For the log, such as "CPU, float32, 2 threads"."""
    on_device = False
    memory_bytes: int
    """A device's, as far as it is this rank's."""
    threads = 1
    bitwise = False
    """Once this is set, no result depends on the number of threads."""
    processor = ""
    """The kind that computes. Another may round otherwise."""
    reads_bfloat16_weights = False
    """Whether the kernels also take weights in bfloat16, and give the bits that they would in `dtype`."""
    head_elements = 1 << 22
    """How many logits the head should hold at a time."""

    @cached_property
    def precision(self) -> str:
        """The value of `layout.precision` that these kernels serve."""
        return self.dtype.name

    # Fusions. Each is defined by the kernels above, and a back end may do it in fewer passes over memory.

    def cross_entropy(
        self,
        losses: Annotated[Accum, "rows 2"],
        lse: Annotated[Accum, "rows"],
        stats: Annotated[Accum, "1 rows 4"],
        logits: Annotated[Float, "rows vocab"],
        labels: Annotated[Index, "rows"],
        smoothing: float,
        coefficients: Annotated[Accum, "rows|1 3"],
        scale: Annotated[Accum, "1"],
    ) -> None:
        """The loss over a whole vocabulary. It replaces the logits by their gradient; `stats` is scratch."""
        self.logit_statistics(stats[0], logits, labels, 0)
        self.loss(losses, lse, stats, labels, smoothing, logits.shape[1])
        self.loss_backward(logits, lse, labels, 0, coefficients, scale)

    def bias_activate_backward(
        self,
        dx: Annotated[Float, "rows width|2*width"],
        dbias: Annotated[Accum, "width|2*width"],
        dy: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width|2*width"],
        kind: str,
        dropout: Dropout | None,
    ) -> None:
        """`activate_backward`, with the gradient of the bias that was added to `x`."""
        self.activate_backward(dx, dy, x, kind, dropout)
        self.sum_rows(dbias, dx)

    def grouped_matmul(
        self,
        out: Annotated[Float, "rows outputs"],
        x: Annotated[Float, "rows inputs"],
        weights: Annotated[Float, "groups*inputs outputs|groups*outputs inputs"],
        sizes: Sequence[int],
        transposed: bool,
        add: bool = False,
    ) -> None:
        """A matmul for each group of neighbouring rows, by its own one of the matrices that lie below each other."""
        for rows, matrix in groups(sizes, weights):
            self.matmul(out[rows], x[rows], matrix.T if transposed else matrix, None, add)

    def grouped_weight_gradient(
        self,
        dweights: Annotated[Accum, "groups*outputs inputs"],
        dy: Annotated[Float, "rows outputs"],
        x: Annotated[Float, "rows inputs"],
        sizes: Sequence[int],
    ) -> None:
        for rows, gradient in groups(sizes, dweights):
            self.matmul(gradient, dy[rows].T, x[rows], None, True)

    def adamw_ranges(self, ranges: tuple[AdamRange, ...], adam: Adam) -> None:
        """`adamw` on each range. Given the same tuple at every step, a device needs one launch and no set-up."""
        for each in ranges:
            self.adamw(each, adam)
