"""The fused operations that a back end provides. `reference.py` is their specification.

Every operation writes into buffers that it is given, outputs first, and accepts zero rows. A row is a token: there
is no batch axis. Gradients of parameters are always added to, never overwritten. Arrays are contiguous, except that
operands of `copy`, `matmul`, `head_norm`, `rotate`, attention and the delta net may be column ranges of a wider
matrix. Equal calls give equal bits.
"""

from __future__ import annotations

import contextlib
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from mpitrain.kernels.drawing import Drawing, penalize
from mpitrain.kernels.fixed_point import BLOCK, FRACTION_BITS, LIMIT

Array: TypeAlias = Any
"""A NumPy or CuPy array. Signatures state its type and shape, as in `Annotated[Float, "rows width/tp"]`."""
Float: TypeAlias = Array
"""An array of `Kernels.dtype`: activations, their gradients, and the weights that they are multiplied by."""
Accum: TypeAlias = Array
"""An array of `Kernels.sum_dtype`: statistics, sums, master weights and the gradients of parameters."""
Index: TypeAlias = Array
"""An array of int32."""
Mark: TypeAlias = Any
"""A point in a device's queued work, which other work can follow."""

T = TypeVar("T")

NO_LABEL = -1
MAPPED_FROM = 1 << 18
CHUNK = 64
"""The tokens between two states that the delta rule keeps for its backward pass."""


@dataclass(frozen=True)
class Dropout:
    """Names a mask without storing it; `random.py` defines the bits. Kept values grow by 1 / (1 - rate)."""

    rate: float
    key: Array
    """uint64 [1], from the seed and the step. It lives on the device, so that a CUDA graph can be replayed."""
    site: int
    token_indices: Annotated[Index, "rows"]
    """Each row's index in the step's global batch."""
    first_column: int = 0
    """The global column of local column 0; for attention weights, the global number of local head 0."""


@dataclass(frozen=True)
class Segments:
    """Which packed query rows see which packed key rows.

    Every query row is in exactly one segment. Wherever a backward pass follows, so is every key row.
    A segment may lack queries or keys; queries without keys give zeros.
    """

    table: Annotated[Index, "segments 4"]
    """A segment's first query row, its number of queries, its first key, and its number of keys."""
    positions: Annotated[Index, "query_rows"]
    """Each query row's position in its sequence, rising within a segment. A segment's key j is at position j."""
    most_queries: int
    most_keys: int
    """Bounds on a segment's queries and keys."""
    key_rows: Annotated[Index, "keys"] | None = None
    """If given, key i lies in row `key_rows[i]`, not row i: gathered shards and beams need no reordering.

    Each of its entries belongs to one segment at most.
    """


@dataclass(frozen=True)
class Attention:
    """Heads lie side by side in a row. With fewer key than query heads, neighbouring query heads share one."""

    head_width: int
    scale: float
    causal: bool
    dropout: Dropout | None = None
    bias: Annotated[Float, "buckets heads"] | None = None
    """It is added to the scaled scores."""
    buckets: Annotated[Index, "2*reach+1"] | None = None
    """The bucket of key position - query position, which is first clipped to -reach..reach."""
    window: int = 0
    """A sliding window: above 0, a query sees only this many keys, which end with the one at its own position."""

    def __post_init__(self) -> None:
        if self.window and not self.causal:
            raise ValueError("a sliding window needs causal attention")


class Draws(NamedTuple):
    """Tokens to draw, each from a row of logits. Lists of columns are filled up with -1."""

    drawing: Drawing
    penalty: float
    rows: Annotated[Index, "draws"]
    chances: Annotated[Accum, "draws"]
    seen: Annotated[Index, "draws most_seen"]
    """The columns that get the repetition penalty."""
    banned: Annotated[Index, "draws most_banned"]


class Spans(NamedTuple):
    """Whole sequences, for the kernels that walk along them. Every row is in exactly one."""

    table: Annotated[Index, "sequences 2"]
    """A sequence's first token, and its number of tokens."""
    rows: Annotated[Index, "rows"] | None = None
    """If given, token i lies in row `rows[i]`."""


class DeltaRule(NamedTuple):
    """With fewer key than value heads, neighbouring value heads share one."""

    q: Annotated[Float, "rows key_heads*key_width"]
    k: Annotated[Float, "rows key_heads*key_width"]
    v: Annotated[Float, "rows heads*value_width"]
    gates: Annotated[Accum, "rows 2*heads"]
    """From `delta_gates`; contiguous."""
    spans: Spans
    key_width: int

    @property
    def heads(self) -> int:
        return self.gates.shape[1] // 2

    @property
    def key_heads(self) -> int:
        return self.k.shape[1] // self.key_width

    @property
    def value_width(self) -> int:
        return self.v.shape[1] // self.heads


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


class AdamRange(NamedTuple):
    """A flat range of parameters, with factors on the learning rate and the decay."""

    master: Annotated[Accum, "count"]
    rounded: Annotated[Float, "count"] | None
    first_moment: Annotated[Accum, "count"]
    second_moment: Annotated[Accum, "count"]
    gradient: Annotated[Accum, "count"]
    decay_from: int
    """Where in the range weight decay starts."""
    lr_scale: float = 1.0
    decay_scale: float = 1.0


def groups(sizes: Sequence[int], stacked: Array) -> Iterator[tuple[slice, Array]]:
    """Each group that has rows: where they lie, and its matrix."""
    height, start = len(stacked) // len(sizes), 0
    for group, size in enumerate(sizes):
        if size:
            yield slice(start, start + size), stacked[group * height : (group + 1) * height]
        start += size


class Kernels(ABC):
    dtype: np.dtype
    sum_dtype: np.dtype
    description: str
    """For the log, such as "CPU, float32, 2 threads"."""
    on_device = False
    threads = 1
    bitwise = False
    """Once this is set, no result depends on the number of threads."""
    processor = ""
    """The kind that computes. Another may round otherwise."""
    reads_bfloat16_weights = False
    """Whether the forward kernels also take weights in bfloat16, and give the bits that they would in `dtype`."""
    head_elements = 1 << 22
    """How many logits the head should hold at a time."""

    @cached_property
    def precision(self) -> str:
        """The value of `layout.precision` that these kernels serve."""
        return self.dtype.name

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

    def download_all(self, *arrays: Array) -> list[np.ndarray]:
        """As `download`, with one wait for all."""
        return [self.download(x) for x in arrays]

    def pinned(self, count: int, dtype: Any) -> np.ndarray:
        """Zeros on the host, which `transfer` reaches without the host's help."""
        return np.zeros(count, dtype)

    def transfer(self, x: Array, pinned: np.ndarray, to_host: bool, after: Mark) -> Mark:
        """Queues a copy between flat arrays of one type, and gives its mark.

        It overlaps the kernels, and follows only `after` and the earlier transfers in its direction.
        """
        self.copy(*((pinned, x) if to_host else (x, pinned)))

    def mark(self) -> Mark:  # noqa: B027
        """Stands for the kernels that have been queued so far."""

    def follow(self, mark: Mark) -> None:  # noqa: B027
        """Later kernels wait for it. The host does not."""

    def address(self, x: Array) -> int:
        return x.ctypes.data

    def capacity(self, rows: int) -> int:
        """How many rows to allot for this many real ones; a few fixed shapes let a device replay its work."""
        return rows

    def row_stride(self, width: int) -> int:
        """How far apart the rows of a wide matrix are best kept."""
        return width

    def replay(self, key: Hashable, work: Callable[[], T]) -> T:
        """Runs `work`, or a CUDA graph of it. Equal keys promise the same calls on the same buffers, and one result."""
        return work()

    def between_graphs(self, call: Callable[[], object]) -> None:
        """Runs what no graph can hold, such as a collective. Inside `replay`, it runs again at every replay."""
        call()

    def drop_graphs(self) -> None:  # noqa: B027
        """Forgets what `replay` has captured, and with it the results that keep their buffers alive."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work."""

    def copy(self, out: Array, x: Array | None) -> None:
        """out = x, converting its type; or zeros, for None."""
        out[...] = 0 if x is None else x

    def add(self, out: Float | Accum, x: Float | Accum) -> None:
        """out += x"""
        out += x

    def scale(self, x: Float | Accum, factor: float) -> None:
        """x *= factor"""
        x *= factor

    def place_rows(
        self,
        out: Annotated[Float, "all_rows width"],
        x: Annotated[Float, "rows width"],
        places: Annotated[Index, "rows"],
    ) -> None:
        """out[places[r]] = x[r], for places that differ. `x` may be a range of columns."""
        out[places] = x

    # Matmuls

    @abstractmethod
    def matmul(
        self,
        out: Annotated[Float | Accum, "m n"],
        a: Annotated[Float, "m k"],
        b: Annotated[Float, "k n"],
        bias: Annotated[Float, "n"] | None = None,
        add: bool = False,
    ) -> None:
        """out = a @ b, plus either `bias` or, with `add`, out. `a` and `b` may be `.T` views."""

    @abstractmethod
    def sum_rows(self, dbias: Annotated[Accum, "width"], dy: Annotated[Float, "rows width"]) -> None:
        """dbias += the sum of dy's rows."""

    # Between the matmuls

    @abstractmethod
    def norm(
        self,
        out: Annotated[Float, "rows width"],
        stats: Annotated[Accum, "rows 2"],
        x: Annotated[Float, "rows width"],
        weight: Annotated[Float, "width"],
        bias: Annotated[Float, "width"] | None,
        epsilon: float,
        center: bool,
    ) -> None:
        """Layer norm, or without `center` RMS norm. `stats` gets the mean (or 0) and 1 / deviation."""

    @abstractmethod
    def norm_backward(
        self,
        dx: Annotated[Float, "rows width"],
        dweight: Annotated[Accum, "width"] | None,
        dbias: Annotated[Accum, "width"] | None,
        dy: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"],
        stats: Annotated[Accum, "rows 2"],
        weight: Annotated[Float, "width"],
        center: bool,
        add: bool,
    ) -> None:
        """With `add`, adds to `dx`; without, `dx` may be `dy`. A frozen parameter's gradient is None."""

    @abstractmethod
    def residual(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"] | None,
        branch: Annotated[Float, "rows width"],
        bias: Annotated[Float, "width"] | None,
        dropout: Dropout | None,
    ) -> None:
        """out = x + dropout(branch + bias). `out` may be `branch`."""

    @abstractmethod
    def residual_backward(
        self,
        dbranch: Annotated[Float, "rows width"],
        dbias: Annotated[Accum, "width"] | None,
        dy: Annotated[Float, "rows width"],
        dropout: Dropout | None,
    ) -> None:
        """`dbranch` may be `dy`."""

    @abstractmethod
    def activate(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width|2*width"],
        kind: str,
        dropout: Dropout | None,
    ) -> None:
        """out = dropout(f(x)), for f one of relu, gelu, gelu_tanh, silu and sigmoid.

        If `x` is twice as wide as `out`, it is gated: f(left half) * right half. For ungated relu, `out` may
        be `x`; the backward pass then gets that result as `x`.
        """

    @abstractmethod
    def activate_backward(
        self,
        dx: Annotated[Float, "rows width|2*width"],
        dy: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width|2*width"],
        kind: str,
        dropout: Dropout | None,
    ) -> None:
        """Ungated, `dx` may be `dy`."""

    @abstractmethod
    def embed(
        self,
        out: Annotated[Float, "rows width"],
        table: Annotated[Float, "entries width"],
        ids: Annotated[Index, "rows"],
        first: int,
        scale: float,
    ) -> None:
        """out[r] += scale * table[ids[r] - first], for the ids that `table` holds."""

    @abstractmethod
    def embed_backward(
        self,
        dtable: Annotated[Accum, "entries width"],
        dy: Annotated[Float, "rows width"],
        ids: Annotated[Index, "rows"],
        first: int,
        scale: float,
    ) -> None:
        """dtable[ids[r] - first] += scale * dy[r], for the ids that `dtable` holds."""

    # Attention

    @abstractmethod
    def head_norm(
        self,
        out: Annotated[Float, "rows heads*head_width"],
        inverse_rms: Annotated[Accum, "rows heads"],
        x: Annotated[Float, "rows heads*head_width"],
        weight: Annotated[Float, "head_width"],
        epsilon: float,
    ) -> None:
        """RMS norm of each head by itself, for queries and keys. `out` may be `x` if no backward pass follows."""

    @abstractmethod
    def head_norm_backward(
        self,
        dx: Annotated[Float, "rows heads*head_width"],
        dweight: Annotated[Accum, "head_width"] | None,
        dy: Annotated[Float, "rows heads*head_width"],
        x: Annotated[Float, "rows heads*head_width"],
        inverse_rms: Annotated[Accum, "rows heads"],
        weight: Annotated[Float, "head_width"],
    ) -> None:
        """`dx` may be `dy`."""

    @abstractmethod
    def rotate(
        self,
        x: Annotated[Float, "rows heads*head_width"],
        positions: Annotated[Index, "rows"],
        table: Annotated[Accum, "positions turned"],
        inverse: bool,
        head_width: int,
    ) -> None:
        """Rotary positions, in place: of a head's first `turned` columns, column i turns with column i + turned / 2.

        A row of `table` holds all sines, then all cosines.
        """

    @abstractmethod
    def attend(
        self,
        out: Annotated[Float, "query_rows heads*head_width"],
        lse: Annotated[Accum, "query_rows heads"],
        q: Annotated[Float, "query_rows heads*head_width"],
        k: Annotated[Float, "key_rows kv_heads*head_width"],
        v: Annotated[Float, "key_rows kv_heads*head_width"],
        segments: Segments,
        attention: Attention,
    ) -> None:
        """`lse` gets the log-sum-exp of each row's scores, or 0 without keys. The scores are never stored."""

    @abstractmethod
    def attend_backward(
        self,
        dq: Annotated[Float, "query_rows heads*head_width"],
        dk: Annotated[Float, "key_rows kv_heads*head_width"],
        dv: Annotated[Float, "key_rows kv_heads*head_width"],
        dbias: Annotated[Accum, "buckets heads"] | None,
        dout: Annotated[Float, "query_rows heads*head_width"],
        out: Annotated[Float, "query_rows heads*head_width"],
        lse: Annotated[Accum, "query_rows heads"],
        q: Annotated[Float, "query_rows heads*head_width"],
        k: Annotated[Float, "key_rows kv_heads*head_width"],
        v: Annotated[Float, "key_rows kv_heads*head_width"],
        segments: Segments,
        attention: Attention,
    ) -> None:
        """Overwrites dq, dk and dv."""

    # Experts. `top` chooses them.

    @abstractmethod
    def gate(
        self,
        gates: Annotated[Accum, "rows k"],
        logits: Annotated[Float, "rows experts"],
        chosen: Annotated[Index, "rows k"],
        sum_to_one: bool,
    ) -> None:
        """The chosen experts' values in a softmax over all logits or, with `sum_to_one`, over theirs."""

    @abstractmethod
    def gate_backward(
        self,
        dlogits: Annotated[Float, "rows experts"],
        dgates: Annotated[Accum, "rows k"],
        gates: Annotated[Accum, "rows k"],
        logits: Annotated[Float, "rows experts"],
        chosen: Annotated[Index, "rows k"],
        sum_to_one: bool,
        pressure: Annotated[Accum, "experts"] | None,
    ) -> None:
        """`pressure` is a further gradient, for every row's softmax over all logits."""

    @abstractmethod
    def mix_rows(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "entries width"],
        places: Annotated[Index, "rows k"],
        gates: Annotated[Accum, "rows k"] | None,
    ) -> None:
        """out[r] = the sum over j of gates[r, j] * x[places[r, j]]. Without `gates`, each is 1."""

    @abstractmethod
    def mix_rows_backward(
        self,
        dx: Annotated[Float, "rows*k width"],
        dgates: Annotated[Accum, "rows k"],
        dout: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows*k width"],
        places: Annotated[Index, "rows k"],
        gates: Annotated[Accum, "rows k"],
    ) -> None:
        """Overwrites both gradients. `places` names each row of `x` once."""

    # The gated delta net. A state has a row for each of the first sequences, which goes on from it and updates it.

    @abstractmethod
    def convolve(
        self,
        out: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"],
        weight: Annotated[Float, "width taps"],
        spans: Spans,
        history: Annotated[Accum, "sequences (taps-1)*width"] | None,
    ) -> None:
        """Each column by itself; the last tap is the token's own. Before a sequence come zeros, or its `history`."""

    @abstractmethod
    def convolve_backward(
        self,
        dx: Annotated[Float, "rows width"],
        dweight: Annotated[Accum, "width taps"] | None,
        dy: Annotated[Float, "rows width"],
        x: Annotated[Float, "rows width"],
        weight: Annotated[Float, "width taps"],
        spans: Spans,
    ) -> None:
        """Of a pass without history."""

    @abstractmethod
    def delta_gates(
        self,
        gates: Annotated[Accum, "rows 2*heads"],
        x: Annotated[Float, "rows 2*heads"],
        log_rate: Annotated[Float, "heads"],
        step_bias: Annotated[Float, "heads"],
    ) -> None:
        """Strengths sigmoid(left half), and beside them log decays -exp(log_rate) softplus(right half + step_bias)."""

    @abstractmethod
    def delta_gates_backward(
        self,
        dx: Annotated[Float, "rows 2*heads"],
        dlog_rate: Annotated[Accum, "heads"] | None,
        dstep_bias: Annotated[Accum, "heads"] | None,
        dgates: Annotated[Accum, "rows 2*heads"],
        x: Annotated[Float, "rows 2*heads"],
        log_rate: Annotated[Float, "heads"],
        step_bias: Annotated[Float, "heads"],
    ) -> None:
        """Overwrites dx."""

    @abstractmethod
    def delta_rule(
        self,
        out: Annotated[Float, "rows heads*value_width"],
        checkpoints: Annotated[Accum, "rows//CHUNK heads*key_width*value_width"] | None,
        rule: DeltaRule,
        states: Annotated[Accum, "sequences heads*key_width*value_width"] | None,
    ) -> None:
        """For each token and head: S *= decay; S += strength k (v - S'k)'; out = S'q. Without `states`, S starts at 0.

        After every CHUNK tokens of a sequence that goes on, with token i, `checkpoints[i // CHUNK - 1]` gets S.
        """

    @abstractmethod
    def delta_rule_backward(
        self,
        dq: Annotated[Float, "rows key_heads*key_width"],
        dk: Annotated[Float, "rows key_heads*key_width"],
        dv: Annotated[Float, "rows heads*value_width"],
        dgates: Annotated[Accum, "rows 2*heads"],
        dout: Annotated[Float, "rows heads*value_width"],
        checkpoints: Annotated[Accum, "rows//CHUNK heads*key_width*value_width"],
        rule: DeltaRule,
    ) -> None:
        """Of a pass without `states`. Overwrites dq, dk, dv and dgates."""

    # The head. `logits` are one shard of the vocabulary: its columns from `first` on.

    @abstractmethod
    def logit_statistics(
        self,
        stats: Annotated[Accum, "rows 4"],
        logits: Annotated[Float, "rows vocab/shards"],
        labels: Annotated[Index, "rows"] | None,
        first: int,
    ) -> None:
        """`stats` gets the maximum, the sum of exp(logit - maximum), the sum, and the label's logit or 0."""

    @abstractmethod
    def loss(
        self,
        losses: Annotated[Accum, "rows 2"],
        lse: Annotated[Accum, "rows"],
        stats: Annotated[Accum, "shards rows 4"],
        labels: Annotated[Index, "rows"],
        smoothing: float,
        vocab: int,
    ) -> None:
        """Joins all shards' statistics into the cross-entropy: smoothed, then plain.

        Rows with NO_LABEL get no loss. Smoothing spreads its share evenly over the whole vocabulary.
        """

    @abstractmethod
    def loss_backward(
        self,
        logits: Annotated[Float, "rows vocab/shards"],
        lse: Annotated[Accum, "rows"],
        labels: Annotated[Index, "rows"],
        first: int,
        coefficients: Annotated[Accum, "rows|1 3"],
        scale: Annotated[Accum, "1"],
    ) -> None:
        """Replaces a row's logits by scale[0] * (a * softmax + b * one_hot + c); by zeros for NO_LABEL.

        `coefficients` has a, b and c for each row, or once for all.
        """

    @abstractmethod
    def divergence(
        self,
        sums: Annotated[Accum, "rows"],
        teacher: Annotated[Float, "rows vocab/shards"],
        student: Annotated[Float, "rows vocab/shards"],
        teacher_lse: Annotated[Accum, "rows"],
        student_lse: Annotated[Accum, "rows"],
        weight: float,
        scale: Annotated[Accum, "1"],
    ) -> None:
        """With p the teacher's softmax and q the student's, `sums` gets this shard's part of KL(p || q).

        The teacher's logits are replaced by weight * scale[0] * (q - p), which is the gradient by the student's.
        """

    @abstractmethod
    def top(
        self,
        values: Annotated[Accum, "rows k"],
        columns: Annotated[Index, "rows k"],
        logits: Annotated[Float, "rows width"],
    ) -> None:
        """Each row's k <= width largest logits, best first; ties go to the left."""

    def draw(
        self,
        tokens: Annotated[Index, "draws"],
        values: Annotated[Accum, "draws"],
        logits: Annotated[Float, "rows width"],
        draws: Draws,
    ) -> None:
        """The column that each draw chooses, and its logit as it was before any penalty."""
        for index, row in enumerate(draws.rows):
            scores, seen, banned = logits[row].astype(self.sum_dtype), draws.seen[index], draws.banned[index]
            penalize(scores, seen[seen >= 0], draws.penalty)
            scores[banned[banned >= 0]] = -np.inf
            tokens[index] = draws.drawing.choose(scores, draws.chances[index])
            values[index] = logits[row, tokens[index]]

    # The optimizer, on flat arrays

    @abstractmethod
    def sum_squares(self, total: Array, x: Annotated[Accum, "count"]) -> None:
        """total[0] += the sum of squares. `total` is float64."""

    @abstractmethod
    def adamw(self, each: AdamRange, adam: Adam) -> None:
        """Updates the master weights and moments, and the `rounded` copy if there is one."""

    # Sums without an order, in the int64 of `fixed_point.py`. Only the host has them.

    def add_as_fixed_point(self, sums: Array, largest: Annotated[Accum, "1"], x: Annotated[Accum, "count"]) -> None:
        """sums += x, rounded to even, and x = 0. `largest` rises to the largest magnitude, or becomes NaN.

        An element that is not below LIMIT adds nothing.
        """
        np.maximum(largest, np.abs(x).max(initial=0), out=largest)
        sums += np.rint(np.ldexp(np.where(np.abs(x) < LIMIT, x, 0), FRACTION_BITS)).astype(np.int64)
        x[...] = 0

    def from_fixed_point(
        self, out: Annotated[Accum, "count"], squares: Annotated[Accum, "count/BLOCK"], sums: Array
    ) -> None:
        """out = sums, rounded. `squares` gets each block's sum of squares."""
        out[...] = np.ldexp(sums.astype(out.dtype), -FRACTION_BITS)
        squares[...] = np.square(out).reshape(-1, BLOCK).sum(axis=1)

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
