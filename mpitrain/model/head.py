"""The last unit. Logits are never kept: the backward pass makes them, and turns them into the loss and its gradient."""

from __future__ import annotations

from typing import NamedTuple

from mpitrain.model import mup
from mpitrain.model.logits import Logits
from mpitrain.model.loss import Loss, labelled_rows, scored_rows
from mpitrain.model.norm import SavedNorm
from mpitrain.model.output_layer import Hidden, OutputLayer
from mpitrain.model.spec import ModelSpec
from mpitrain.model.stack_end import StackEnd
from mpitrain.model.token_table import TokenTable
from mpitrain.model.unit import Activations
from mpitrain.model.workspace import Workspace


class SavedHead(NamedTuple):
    hidden: Hidden
    norm: SavedNorm | None


class Head(StackEnd):
    def __init__(self, spec: ModelSpec, index: int, table: TokenTable, loss: Loss | None) -> None:
        super().__init__(spec, "head", "decoder", index)
        self.output = OutputLayer(spec, table)
        self.shared = self.output.buckets
        self.factor = mup.logit_factor(spec.config) * (spec.config.width**-0.5 if spec.config.scale_logits else 1.0)
        """It multiplies the last hidden states."""
        self.factor /= spec.config.logit_divisor
        self.loss = loss
        self.replayable = loss is None or loss.replayable

    def scaled(self, work: Workspace, x: Hidden) -> Hidden:
        if self.factor == 1:
            return x
        out = work.keep.take(*x.shape)
        work.kernels.copy(out, x)
        work.kernels.scale(out, self.factor)
        return out

    def forward(self, work: Workspace, activations: Activations) -> tuple[Activations, SavedHead]:
        """Stops short of the logits; `score`, `backward` or a decoder goes on from the hidden states."""
        hidden, saved_norm = self.finish(work, activations.hidden)
        hidden = self.scaled(work, hidden)
        return Activations(hidden, None), SavedHead(hidden, saved_norm)

    def score(self, work: Workspace, hidden: Hidden) -> None:
        """Records the plain cross-entropy as the first metric."""
        logits = Logits(self.output, work, hidden, scored_rows(work))
        logits.score()
        logits.record(logits.cross_entropy[:, 1:])

    def logits(self, work: Workspace, hidden: Hidden, temperature: float = 1.0) -> Logits:
        """Those of the labelled rows."""
        return Logits(self.output, work, hidden, labelled_rows(work), temperature=temperature)

    def backward(self, work: Workspace, gradient: Activations, saved: SavedHead) -> Activations:
        loss = self.loss
        assert loss is not None
        logits = Logits(
            self.output, work, saved.hidden, loss.rows(work), loss.neighbours, loss.smoothing, loss.temperature
        )
        loss.differentiate(logits)
        dx = self.finish_backward(work, self.scaled(work, logits.dhidden), saved.norm)
        if not self.config.is_encoder_decoder:
            return Activations(dx, None)
        return Activations(dx, work.keep.zeros(len(work.batch.encoder), self.config.width))
