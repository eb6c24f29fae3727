"""Reads logical tensors into this rank's shards. The replicas of a shard share out the reading."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.model import Parameter
from mpitrain.model.parameters import Box
from mpitrain.parallel.flat_buffers import BucketShard

PIECE = 1 << 20
"""The most elements of an array that pass between device, host and disk at a time."""
HOST_PIECE = 1 << 22
"""The same for offloaded state in pinned memory: such a copy takes far longer than the host needs to queue it."""
LONE_PIECE = 1 << 18
"""A rank that shares no reading takes pieces that stay in its cache, since they cost it no broadcast."""
Reader = Callable[[Parameter, Box], np.ndarray]
"""Gives any box of any logical tensor."""


def in_pieces(span: slice, most: int = PIECE) -> Iterator[slice]:
    return (slice(start, min(start + most, span.stop)) for start in range(span.start, span.stop, most))


def read_owned(
    replicas: Communicator, shards: Iterable[BucketShard], readers: Sequence[Reader], dtype: np.dtype
) -> Iterator[tuple[BucketShard, slice, np.ndarray]]:
    """Collective. Yields every piece of the owned ranges, with its values [readers, elements].

    In each round every replica reads another piece, and then broadcasts it.
    """
    most = PIECE if replicas.size > 1 else LONE_PIECE
    pieces = [(shard, span) for shard in shards for span in in_pieces(shard.owned, most)]

    def zeros(span: slice) -> np.ndarray:
        return np.zeros((len(readers), span.stop - span.start), dtype)

    def read(shard: BucketShard, span: slice) -> np.ndarray:
        values = zeros(span)
        for row, reader in zip(values, readers, strict=True):
            for piece in shard.bucket.pieces(span):
                row[piece.place] = piece.read(reader)
        return values

    for first in range(0, len(pieces), replicas.size):
        this_round = pieces[first : first + replicas.size]
        with replicas.together():
            if replicas.rank < len(this_round):
                own = read(*this_round[replicas.rank])
        for root, (shard, span) in enumerate(this_round):
            values = own if root == replicas.rank else zeros(span)
            replicas.broadcast(values, root=root)
            yield shard, span, values
