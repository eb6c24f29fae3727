"""The fused operations that a back end provides. `reference.py` is their specification.

Every operation writes into buffers that it is given, outputs first, and accepts zero rows. Activations and
the weights used in products are `dtype`; statistics, sums and everything named `d<parameter>` are
`sum_dtype`; indices are int32. Gradients of parameters are always added to, never overwritten.
Arrays are contiguous, except that operands of `copy`, `matmul`, `rotate` and attention may be column ranges of a
wider matrix. Equal calls give equal bits.
"""

from __future__ import annotations

import contextlib
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array. Signatures state its type and shape, as in `Annotated[Float, "rows width/tp"]`."""
Float: TypeAlias = Array
"""Of `Kernels.dtype`: activations, their gradients, and the weights that they are multiplied by."""
Accum: TypeAlias = Array
"""Of `Kernels.sum_dtype`: statistics, sums, master weights and the gradients of parameters."""
Index: TypeAlias = Array
"""Of int32."""

NO_LABEL = -1
MAPPED_FROM = 1 << 18


@dataclass(frozen=True)
class Dropout:
    """Names a mask without storing it; `random.py` defines the bits. Kept values grow by 1 / (1 - rate)."""

    rate: float
    key: Array
    """uint64 [1], from the seed and the step. It lives on the device, so that a recorded step can be replayed."""
    site: int
    places: Annotated[Index, "rows"]
    """Each row's place in the step's global batch."""
    first_column: int = 0
    """The global column of local column 0; for attention weights, the global number of local head 0."""


@dataclass(frozen=True)
class Segments:
    """Which packed query rows see which packed key rows.

    Every query row is in exactly one segment. Wherever a backward pass follows, so is every key row.
    A segment may lack queries or keys; queries without keys give zeros.
    """

    table: Array
    """[segments, 4]: first query row, queries, first key, keys."""
    positions: Array
    """Each query row's position in its sequence, rising within a segment. A segment's key j is at position j."""
    most_queries: int
    most_keys: int
    """Bounds on a segment's queries and keys."""
    key_rows: Array | None = None
    """If given, key i lies in row `key_rows[i]`, not row i: gathered shards and beams need no reordering."""


@dataclass(frozen=True)
class Attention:
    """Heads lie side by side in a row. With fewer key than query heads, neighbouring query heads share one."""

    head_width: int
    scale: float
    causal: bool
    dropout: Dropout | None = None
    bias: Array | None = None
    """[buckets, heads], added to the scaled scores."""
    buckets: Array | None = None
    """[2 r + 1]: the bucket of key position - query position, clipped to -r..r."""


@dataclass(frozen=True)
class Adam:
    """One step's scalars. `step` counts from 1; gradients are multiplied by `gradient_scale` first."""

    lr: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    step: int
    gradient_scale: float


class Kernels(ABC):
    dtype: np.dtype
    sum_dtype: np.dtype
    description: str
    """For the log, such as "CPU, float32, 2 threads"."""
    on_device = False
    threads = 1
    head_elements = 1 << 22
    """How many logits the head should hold at a time."""

    # Memory. These defaults suit the host.

    def empty(self, count: int, dtype: Any) -> Array:
        """A flat array, aligned to 64 bytes or more."""
        size = count * np.dtype(dtype).itemsize
        if size >= MAPPED_FROM:  # unlike the heap, a mapping goes back to the system when it is dropped
            try:
                pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise MemoryError(f"cannot map {size:,} bytes") from error
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            return np.frombuffer(pages, dtype)
        raw = np.empty(size + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return raw[start : start + size].view(dtype)

    def upload(self, out: Array, values: np.ndarray) -> None:
        """Converts to `out`'s type. The caller may reuse `values` at once."""
        out[...] = values

    def download(self, x: Array) -> np.ndarray:
        """Waits for `x`. The result may share its memory."""
        return x

    def capacity(self, rows: int) -> int:
        """How many rows to allot for this many real ones; a few fixed shapes let a device replay its work."""
        return rows

    def replay(self, key: Hashable, work: Callable[[], None]) -> None:
        """Runs `work`, or a recording of it: equal keys promise the same calls on the same buffers."""
        work()

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work."""

    def copy(self, out: Array, x: Array | None) -> None:
        """out = x, converting its type; or zeros, for None."""
        out[...] = 0 if x is None else x

    def add(self, out: Array, x: Array) -> None:
        """out += x"""
        out += x

    def scale(self, x: Array, factor: float) -> None:
        """x *= factor"""
        x *= factor

    # Products

    @abstractmethod
    def matmul(self, out: Array, a: Array, b: Array, bias: Array | None = None, add: bool = False) -> None:
        """out = a @ b, plus either `bias` or, with `add`, out. `a` and `b` may be `.T` views.

        `out` is `dtype` or `sum_dtype`.
        """

    @abstractmethod
    def sum_rows(self, dbias: Array, dy: Array) -> None:
        """dbias += the sum of dy's rows."""

    # Between the products

    @abstractmethod
    def norm(
        self,
        out: Array,
        stats: Array,
        x: Array,
        weight: Array,
        bias: Array | None,
        epsilon: float,
        center: bool,
    ) -> None:
        """Layer norm, or without `center` RMS norm. stats [rows, 2] gets the mean (or 0) and 1 / deviation."""

    @abstractmethod
    def norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array | None,
        dy: Array,
        x: Array,
        stats: Array,
        weight: Array,
        center: bool,
        add: bool,
    ) -> None:
        """With `add`, adds to `dx`; without, `dx` may be `dy`."""

    @abstractmethod
    def residual(self, out: Array, x: Array | None, branch: Array, bias: Array | None, dropout: Dropout | None) -> None:
        """out = x + dropout(branch + bias). `out` may be `branch`."""

    @abstractmethod
    def residual_backward(self, dbranch: Array, dbias: Array | None, dy: Array, dropout: Dropout | None) -> None:
        """`dbranch` may be `dy`."""

    @abstractmethod
    def activate(self, out: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        """out = dropout(f(x)), for f one of relu, gelu, gelu_tanh and silu.

        If `x` is twice as wide as `out`, it is gated: f(left half) * right half. For ungated relu, `out` may
        be `x`; the backward pass then gets that result as `x`.
        """

    @abstractmethod
    def activate_backward(self, dx: Array, dy: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        """Ungated, `dx` may be `dy`."""

    @abstractmethod
    def embed(self, out: Array, table: Array, ids: Array, first: int, scale: float) -> None:
        """out[r] += scale * table[ids[r] - first], for the ids that `table` holds."""

    @abstractmethod
    def embed_backward(self, dtable: Array, dy: Array, ids: Array, first: int, scale: float) -> None: ...

    # Attention

    @abstractmethod
    def rotate(self, x: Array, positions: Array, table: Array, inverse: bool) -> None:
        """Rotary positions, in place: column i of each head turns with column i + half.

        `table` is `sum_dtype` [positions, head width]: all sines, then all cosines.
        """

    @abstractmethod
    def attend(
        self, out: Array, lse: Array, q: Array, k: Array, v: Array, segments: Segments, attention: Attention
    ) -> None:
        """lse [query rows, heads] gets the log-sum-exp of each row's scores (0 without keys)."""

    @abstractmethod
    def attend_backward(
        self,
        dq: Array,
        dk: Array,
        dv: Array,
        dbias: Array | None,
        dout: Array,
        out: Array,
        lse: Array,
        q: Array,
        k: Array,
        v: Array,
        segments: Segments,
        attention: Attention,
    ) -> None:
        """Overwrites dq, dk and dv."""

    # The head. `logits` are the columns of the vocabulary from `first` on: one part of it.

    @abstractmethod
    def logit_statistics(self, stats: Array, logits: Array, labels: Array | None, first: int) -> None:
        """stats [rows, 4]: the maximum, sum of exp(logit - maximum), sum, and the label's logit or 0."""

    @abstractmethod
    def loss(self, losses: Array, lse: Array, stats: Array, labels: Array, smoothing: float, vocab: int) -> None:
        """Joins stats [parts, rows, 4] into lse [rows] and losses [rows, 2]: smoothed, then plain.

        Rows with NO_LABEL get no loss. Smoothing spreads its share evenly over the whole vocabulary.
        """

    @abstractmethod
    def loss_backward(
        self, logits: Array, lse: Array, labels: Array, first: int, smoothing: float, vocab: int, scale: Array
    ) -> None:
        """Replaces the logits by scale[0] times the smoothed loss's gradient; zeros for NO_LABEL."""

    @abstractmethod
    def top(self, values: Array, columns: Array, logits: Array) -> None:
        """Each row's k <= width largest logits (`sum_dtype` [rows, k]), best first; ties go to the left."""

    # The optimiser, on flat arrays

    @abstractmethod
    def sum_squares(self, total: Array, x: Array) -> None:
        """total[0] += the sum of squares. `total` is float64."""

    @abstractmethod
    def adamw(
        self,
        master: Array,
        rounded: Array | None,
        first_moment: Array,
        second_moment: Array,
        gradient: Array,
        adam: Adam,
        decay_from: int,
    ) -> None:
        """Updates master weights and moments, and their `dtype` copy if any. Decay starts at `decay_from`."""
