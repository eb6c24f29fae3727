"""What the kernels are given besides plain arrays, and the names of those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from mpitrain.kernels.drawing import Drawing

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
