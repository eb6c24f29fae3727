"""A micro-batch as one rank's units see it: packed rows, with no batch axis and no padding between sentences."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from mpitrain.batch import Batch
from mpitrain.kernels import Accum, Index, Segments

Stack = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class Sequences:
    """The rows of the encoder or of the decoder."""

    tokens: Annotated[Index, "rows"]
    token_indices: Annotated[Index, "rows"]
    """Each row's index among the tokens of the step's global batch, which decides its dropout."""
    segments: Segments
    """The segments of self-attention, which also hold the rows' positions."""
    own: slice
    """The rows that this rank holds between tensor-parallel regions."""
    tensor_rows: tuple[int, ...] = ()
    """Under sequence parallelism, the size of each tensor rank's `own`."""
    context_rows: tuple[int, ...] = ()
    """Under context parallelism, each context rank's rows."""
    has_twins: bool = False
    """Whether several sequences have their keys in the same rows."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def own_rows(self) -> int:
        return self.own.stop - self.own.start


class HostBatch(NamedTuple):
    """The whole micro-batch, of which a context rank computes a part. It stays on the host, for the loss."""

    batch: Batch
    own_rows: np.ndarray
    """The target rows that this rank holds."""
    gathered_rows: np.ndarray | slice
    """Where each target row lies once the context ranks' rows are gathered."""
    notes: dict[str, Any]
    """What the engine finds out for the loss before the step's passes."""

    def own(self, values: Annotated[np.ndarray, "target_rows"]) -> np.ndarray:
        return values[self.own_rows]


@dataclass(frozen=True)
class PackedBatch:
    encoder: Sequences
    decoder: Sequences
    cross: Segments
    """The segments of cross-attention, from the decoder's rows to the encoder's."""
    labels: Annotated[Index, "decoder_rows"] = None
    metrics: Annotated[Accum, "decoder_rows metrics"] = None
    """Where the head leaves the loss and its other metrics. Only a column's sum has a meaning."""
    host: HostBatch = field(default=None, compare=False)  # type: ignore[assignment]

    def sequences(self, stack: Stack) -> Sequences:
        return self.encoder if stack == "encoder" else self.decoder
