"""Token and position embeddings."""

from __future__ import annotations

from mpitrain.model.norm import Norm, SavedNorm
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Initializer, Parameter
from mpitrain.model.spec import ModelSpec
from mpitrain.model.token_table import TokenTable
from mpitrain.model.unit import Activations, Unit
from mpitrain.model.workspace import Workspace


class Embedding(Unit):
    def __init__(self, spec: ModelSpec, stack: Stack, index: int, table: TokenTable) -> None:
        super().__init__(spec, f"{stack}.embedding", stack, index)
        config = spec.config
        self.table = table
        self.shared = table.buckets
        self.scale = config.embedding_factor * (config.width**0.5 if config.scale_embeddings else 1.0)
        self.positions = None
        if config.positions == "learned":
            shape = (config.context, config.width)
            learned = Parameter(f"{stack}.positions.weight", "table", shape, Initializer("normal", 0.02))
            self.positions = spec.table(f"{stack}.positions", learned)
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
        for tile in self.table.tiles:
            with self.table.terms(work.weights, tile) as terms:
                for term in terms:
                    kernels.embed(x, term.values, sequences.tokens, term.first_token, self.scale)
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
        if self.table.trains:
            dx = work.hooks.copy_to_tensor_parallel_region(dx, sequences, work.scratch)
            for tile in self.table.tiles:
                with self.table.terms(work.gradients, tile) as terms:
                    for term in terms:
                        kernels.embed_backward(term.values, dx, sequences.tokens, term.first_token, self.scale)
        return Activations(None, gradient.encoder_output)
