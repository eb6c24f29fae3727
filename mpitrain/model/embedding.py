"""Token and position embeddings. The vocabulary is split over tensor ranks, and on each into tiles."""

from __future__ import annotations

from mpitrain.model.norm import Norm, SavedNorm
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import ZEROS, Bucket, Initializer, Parameter, Shard
from mpitrain.model.spec import ModelSpec
from mpitrain.model.unit import Activations, Unit
from mpitrain.model.workspace import Workspace


def vocabulary_tiles(spec: ModelSpec, name: str, tiles: int) -> tuple[Bucket, ...]:
    """This rank's parts of a table with a row for each token or, for a name that ends in "bias", a number."""
    config = spec.config
    shape: tuple[int, ...] = (config.vocab_size, config.width)
    initializer = Initializer("normal", 0.02 if config.initial_weights == "gpt2" else config.width**-0.5)
    if name.endswith("bias"):
        shape = (config.vocab_size,)
        initializer = ZEROS
    buckets = []
    for tile in range(tiles):
        shard = Shard(spec.tensor.part * tiles + tile, spec.tensor.parts * tiles)
        buckets.append(spec.table(f"{name}.{tile}", Parameter(name, "table", shape, initializer, axis=0, shard=shard)))
    return tuple(buckets)


def first_token(tile: Bucket) -> int:
    return tile.parameters[0].box[0].start


class Embedding(Unit):
    def __init__(self, spec: ModelSpec, stack: Stack, index: int, tiles: tuple[Bucket, ...]) -> None:
        super().__init__(spec, f"{stack}.embedding", stack, index)
        config = spec.config
        self.tiles = tiles
        self.shared = tiles
        self.scale = config.width**0.5 if config.scale_embeddings else 1.0
        self.positions = None
        if config.positions == "learned":
            shape = (config.context, config.width)
            table = Parameter(f"{stack}.positions.weight", "table", shape, Initializer("normal", 0.02))
            self.positions = spec.table(f"{stack}.positions", table)
            self.shared += (self.positions,)
        self.norm = None
        if config.embedding_norm:
            self.norm = Norm(config, self.name)
            self.own_buckets = spec.buckets(self.name, self.norm.parameters)
        self.saves = self.norm is not None

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, SavedNorm | None]:
        kernels = work.kernels
        sequences = work.batch.sequences(self.stack)
        arena = work.keep if self.norm else work.scratch
        x = arena.zeros(len(sequences), self.config.width)
        for tile in self.tiles:
            with work.weights(tile) as weights:
                kernels.embed(x, weights["table"], sequences.tokens, first_token(tile), self.scale)
        # Each token's row is zero on all tensor ranks but one.
        x = work.hooks.reduce_from_tensor_parallel_region(x, sequences, arena)

        positions = sequences.segments.positions[sequences.own]
        if self.positions:
            with work.weights(self.positions) as weights:
                kernels.embed(x, weights["table"], positions, 0, 1.0)
        elif self.config.positions == "sinusoidal":
            kernels.embed(x, work.tables.sinusoidal(sequences.segments.most_keys), positions, 0, 1.0)

        saved = None
        if self.norm:
            with work.weights(*self.own_buckets) as weights:
                x, saved = self.norm.forward(work, weights, x)
        out = x if self.norm else work.keep.take(*x.shape)
        kernels.residual(out, None, x, None, self.residual_dropout(work))
        return Activations(out, activations.encoder_output), saved

    def backward(self, work: Workspace, gradient: Activations, saved: SavedNorm) -> Activations:
        kernels = work.kernels
        sequences = work.batch.sequences(self.stack)
        dx = gradient.hidden
        kernels.residual_backward(dx, None, dx, self.residual_dropout(work))
        if self.norm:
            with work.weights(*self.own_buckets) as weights, work.gradients(*self.own_buckets) as gradients:
                self.norm.backward(work, weights, gradients, dx, saved)
        if self.positions and not self.positions.frozen:
            with work.gradients(self.positions) as gradients:
                kernels.embed_backward(gradients["table"], dx, sequences.segments.positions[sequences.own], 0, 1.0)
        if not self.tiles[0].frozen:
            dx = work.hooks.copy_to_tensor_parallel_region(dx, sequences, work.scratch)
            for tile in self.tiles:
                with work.gradients(tile) as gradients:
                    kernels.embed_backward(gradients["table"], dx, sequences.tokens, first_token(tile), self.scale)
        return Activations(None, gradient.encoder_output)
