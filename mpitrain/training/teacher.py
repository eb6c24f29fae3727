"""The teacher's pass, which comes before the student's. It keeps only the input of its logits."""

from __future__ import annotations

from collections.abc import Sequence

from mpitrain.kernels.arena import Arena
from mpitrain.losses.distillation import TEACHER, TeacherHead
from mpitrain.model import PackedBatch
from mpitrain.model.output_layer import Hidden
from mpitrain.model.workspace import Workspace
from mpitrain.parallel.engine import Engine


class Teacher:
    def __init__(self, frozen: Engine) -> None:
        self.engine = frozen
        self.arena = Arena(frozen.kernels)

    def __call__(self, micro_batches: Sequence[PackedBatch]) -> None:
        """Collective."""
        self.arena.clear()
        self.engine.executor.score(micro_batches, self.keep)

    def keep(self, work: Workspace, hidden: Hidden) -> None:
        head = self.engine.model.head
        labelled = head.logits(work, hidden).hidden
        kept = self.arena.take(*labelled.shape)
        work.kernels.copy(kept, labelled)
        work.batch.host.notes[TEACHER] = TeacherHead(head.output, self.engine.buffers, kept)
