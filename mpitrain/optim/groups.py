"""Parameter groups: what an optimizer does differently from one parameter to the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mpitrain.model import Parameter
from mpitrain.parallel.flat_buffers import BucketShard


class GroupRange(NamedTuple):
    """A range of a bucket that one kernel call can update."""

    span: slice
    decay_from: int
    """Where in the bucket weight decay starts; the range's end, if nothing in it decays."""


def decays(parameter: Parameter) -> bool:
    """Matrices decay, embeddings included. Biases and norms do not."""
    return len(parameter.shape) > 1


def group_ranges(shard: BucketShard) -> Iterator[GroupRange]:
    """Covers the parameters in a shard's owned range, in whatever order its bucket holds them."""
    current = None
    for piece in shard.bucket.pieces(shard.owned):
        start = shard.owned.start + piece.place.start
        stop = shard.owned.start + piece.place.stop
        decay_from = start if decays(piece.parameter) else stop
        if current is not None:
            decaying = current.decay_from < current.span.stop
            if decaying and not decays(piece.parameter):
                yield current
            else:
                start = current.span.start
                decay_from = current.decay_from if decaying else decay_from
        current = GroupRange(slice(start, stop), decay_from)
    if current is not None:
        yield current
