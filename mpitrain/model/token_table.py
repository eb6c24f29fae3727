"""A table with a row for each token, as the embedding and the head have. It is cut over tensor ranks, then in tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, NamedTuple

from mpitrain.kernels import Array
from mpitrain.model.parameters import ZEROS, Bucket, Initializer, Parameter, Shard, Views
from mpitrain.model.spec import NEW_ROWS, ModelSpec

Lend = Callable[..., AbstractContextManager[Views]]
"""A workspace's `weights` or `gradients`."""


def vocabulary_tiles(
    spec: ModelSpec, name: str, shape: tuple[int, ...], initializer: Initializer, tiles: int
) -> tuple[Bucket, ...]:
    buckets = []
    for tile in range(tiles):
        shard = Shard(spec.tensor.part * tiles + tile, spec.tensor.parts * tiles)
        buckets.append(spec.table(f"{name}.{tile}", Parameter(name, "table", shape, initializer, axis=0, shard=shard)))
    return tuple(buckets)


def tokens_of(tile: Bucket) -> slice:
    return tile.parameters[0].box[0]


class TableRows(NamedTuple):
    first_token: int
    columns: slice
    """Their place among a tile's logits."""
    values: Annotated[Array, "tokens width"]


class TokenTable:
    """A frozen table still learns its new tokens' rows, as a small tensor that is added to them."""

    def __init__(self, spec: ModelSpec, name: str, tiles: int) -> None:
        config = spec.config
        initializer = Initializer("normal", 0.02 if config.initial_weights == "gpt2" else config.width**-0.5)
        self.tiles = vocabulary_tiles(spec, f"{name}.weight", (config.vocab_size, config.width), initializer, tiles)
        self.first_new = spec.train.first_new_token or config.vocab_size
        self.new_rows: tuple[Bucket, ...] = ()
        if self.tiles[0].frozen and self.first_new < config.vocab_size:
            # Every tensor rank holds them all, and computes the gradient of those in its own tiles.
            shape = (config.vocab_size - self.first_new, config.width)
            rows = Parameter(name + NEW_ROWS, "new", shape, ZEROS, in_tensor_parallel_region=True)
            self.new_rows = (spec.table(rows.name, rows),)
        self.buckets = self.tiles + self.new_rows
        self.trains = not all(bucket.frozen for bucket in self.buckets)

    @contextmanager
    def terms(self, lend: Lend, tile: Bucket) -> Iterator[list[TableRows]]:
        """The arrays that add up to a tile, the whole one first; or the gradients of those that train."""
        tokens = tokens_of(tile)
        first = max(tokens.start, self.first_new)
        with lend(tile, *(self.new_rows if first < tokens.stop else ())) as views:
            terms = [TableRows(tokens.start, slice(None), views["table"])] if "table" in views else []
            if "new" in views:
                own = views["new"][first - self.first_new : tokens.stop - self.first_new]
                terms.append(TableRows(first, slice(first - tokens.start, None), own))
            yield terms
