"""A micro-batch as one rank's units see it: packed rows, with no batch axis and no padding between sentences."""

from dataclasses import dataclass
from typing import Literal

from mpitrain.kernels import Array, Segments

Stack = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class Sequences:
    """The rows of the encoder or of the decoder."""

    tokens: Array
    token_indices: Array
    """Each row's place in the step's global batch, which decides its dropout."""
    segments: Segments
    """For self-attention; it also holds the rows' positions."""
    own: slice
    """The rows that this rank holds between tensor-parallel regions."""
    tensor_rows: tuple[int, ...] = ()
    """Under sequence parallelism, the size of each tensor rank's `own`."""
    context_rows: tuple[int, ...] = ()
    """Under context parallelism, each context rank's rows."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def own_rows(self) -> int:
        return self.own.stop - self.own.start


@dataclass(frozen=True)
class PackedBatch:
    encoder: Sequences
    decoder: Sequences
    cross: Segments
    """From the decoder's rows to the encoder's."""
    labels: Array = None
    losses: Array = None
    """[decoder rows, 2], where the head leaves each row's smoothed and plain loss."""

    def sequences(self, stack: Stack) -> Sequences:
        return self.encoder if stack == "encoder" else self.decoder
