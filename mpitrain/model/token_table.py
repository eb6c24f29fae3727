"""A table with a row for each token, as the embedding and the head have. It is cut over tensor ranks, then in tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Annotated, NamedTuple

from mpitrain.kernels import Array
from mpitrain.model import mup
from mpitrain.model.parameters import ZEROS, Bucket, Initializer, Parameter, Shard, Views
from mpitrain.model.spec import NEW_ROWS, ModelSpec

Lend = Callable[..., AbstractContextManager[Views]]
"""A workspace's `weights` or `gradients`."""


def vocabulary_tiles(spec: ModelSpec, whole: Parameter, tiles: int) -> tuple[Bucket, ...]:
    shards = [Shard(spec.tensor.part * tiles + tile, spec.tensor.parts * tiles) for tile in range(tiles)]
    return tuple(spec.table(f"{whole.name}.{tile}", replace(whole, shard=shard)) for tile, shard in enumerate(shards))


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
        deviation = 0.02 if config.initial_weights == "gpt2" else mup.base_width(config) ** -0.5
        factor = mup.table_factor(config)
        initializer = Initializer("normal", deviation * factor)
        whole = Parameter(
            f"{name}.weight", "table", (config.vocab_size, config.width), initializer, axis=0, rate=factor
        )
        self.tiles = vocabulary_tiles(spec, whole, tiles)
        self.first_new = spec.train.first_new_token or config.vocab_size
        self.new_rows: tuple[Bucket, ...] = ()
        if self.tiles[0].frozen and self.first_new < config.vocab_size:
            # Every tensor rank holds them all, and computes the gradient of those in its own tiles.
            shape = (config.vocab_size - self.first_new, config.width)
            rows = Parameter(name + NEW_ROWS, "new", shape, ZEROS, in_tensor_parallel_region=True, rate=factor)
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
