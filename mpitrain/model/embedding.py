"""Token and position embeddings. The vocabulary is split over tensor ranks, and on each into tiles."""

from __future__ import annotations

from typing import Any

from mpitrain.config import ModelConfig
from mpitrain.kernels import Dropout
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Bucket, Parameter, Shard
from mpitrain.model.unit import Activations, Unit
from mpitrain.model.workspace import Workspace


def vocabulary_tiles(config: ModelConfig, name: str, tensor: Shard, tiles: int) -> tuple[Bucket, ...]:
    """This rank's parts of a table with a row for each token or, for a name that ends in "bias", a number."""
    shape: tuple[int, ...] = (config.vocab_size, config.width)
    start_as: Any = ("normal", 0.02 if config.initial_weights == "gpt2" else config.width**-0.5)
    if name.endswith("bias"):
        shape, start_as = shape[:1], ("constant", 0.0)
    shards = [Shard(tensor.part * tiles + tile, tensor.parts * tiles) for tile in range(tiles)]
    return tuple(
        Bucket(f"{name}.{tile}", [Parameter(name, "table", shape, start_as, 0, shard)])
        for tile, shard in enumerate(shards)
    )


def first_token(tile: Bucket) -> int:
    return tile.parameters[0].box[0].start


class Embedding(Unit):
    saves = False

    def __init__(self, config: ModelConfig, stack: Stack, index: int, tiles: tuple[Bucket, ...]) -> None:
        super().__init__(config, f"{stack}.embedding", stack, index)
        self.shared = self.tiles = tiles
        self.scale = config.width**0.5 if config.scale_embeddings else 1.0
        self.positions = None
        if config.positions == "learned":
            table = Parameter(f"{stack}.positions.weight", "table", (config.context, config.width), ("normal", 0.02))
            self.positions = Bucket(f"{stack}.positions", [table])
            self.shared += (self.positions,)

    def dropout(self, work: Workspace) -> Dropout | None:
        side = work.batch.sequences(self.stack)
        return work.dropout("dropout", self.outer_site, side.token_indices[side.own])

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, None]:
        kernels, side = work.kernels, work.batch.sequences(self.stack)
        x = work.scratch.zeros(len(side), self.config.width)
        for tile in self.tiles:
            with work.buffers.weights(tile) as weights:
                kernels.embed(x, weights["table"], side.tokens, first_token(tile), self.scale)
        x, positions = (
            work.hooks.reduce_from_tensor_parallel_region(x, side, work.scratch),
            side.segments.positions[side.own],
        )
        if self.positions:
            with work.buffers.weights(self.positions) as weights:
                kernels.embed(x, weights["table"], positions, 0, 1.0)
        elif self.config.positions == "sinusoidal":
            kernels.embed(x, work.tables.sinusoidal(side.segments.most_keys), positions, 0, 1.0)
        out = work.keep.take(*x.shape)
        kernels.residual(out, None, x, None, self.dropout(work))
        return Activations(out, activations.encoder_output), None

    def backward(self, work: Workspace, gradient: Activations, saved: Any) -> Activations:
        kernels, side, dx = work.kernels, work.batch.sequences(self.stack), gradient.hidden
        kernels.residual_backward(dx, None, dx, self.dropout(work))
        if self.positions:
            with work.buffers.gradients(self.positions) as gradients:
                kernels.embed_backward(gradients["table"], dx, side.segments.positions[side.own], 0, 1.0)
        dx = work.hooks.copy_to_tensor_parallel_region(dx, side, work.scratch)
        for tile in self.tiles:
            with work.buffers.gradients(tile) as gradients:
                kernels.embed_backward(gradients["table"], dx, side.tokens, first_token(tile), self.scale)
        return Activations(None, gradient.encoder_output)
