"""Runs a schedule's actions on this rank. Every layout goes through this one loop."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpitrain.batch import Batch
from mpitrain.config import Layout
from mpitrain.kernels import Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, Hooks, PackedBatch, Transformer, Unit, Workspace
from mpitrain.model.parameters import Shard
from mpitrain.model.positions import PositionTables
from mpitrain.model.workspace import StepContext
from mpitrain.parallel import passes
from mpitrain.parallel.collator import Collator, shard_edges
from mpitrain.parallel.cuda_graphs import Replayer, fingerprint
from mpitrain.parallel.data_parallel import ParameterBuffers
from mpitrain.parallel.mesh import Mesh
from mpitrain.parallel.pipeline_parallel import PipelineChannel
from mpitrain.parallel.schedules import Action, actions_of, last_kind
from mpitrain.parallel.tensor_parallel import MeshHooks
from mpitrain.parallel.timeline import Timeline


class MicroBatch(NamedTuple):
    rows: PackedBatch
    replay_key: Hashable


@dataclass
class MicroBatchState:
    """One micro-batch on one chunk, from its forward pass to its last gradient."""

    work: Workspace
    replay_key: Hashable = None
    saved: dict[Unit, Any] = field(default_factory=dict)
    deferred: dict[Unit, list[Callable[[], None]]] = field(default_factory=dict)


class Executor:
    def __init__(
        self,
        model: Transformer,
        chunks: list[list[Unit]],
        mesh: Mesh,
        store: ParameterBuffers,
        kernels: Kernels,
        layout: Layout,
    ) -> None:
        self.model, self.chunks, self.mesh, self.buffers = model, chunks, mesh, store
        self.kernels, self.layout = kernels, layout
        self.hooks, self.tables = MeshHooks(mesh.tensor, mesh.context), PositionTables(model.config, kernels)
        self.channel = PipelineChannel(mesh.pipeline, kernels, model.config.width)
        self.inputs, self.scratch = Arena(kernels), Arena(kernels)
        self.packed: tuple[Batch | None, list[MicroBatch]] = None, []
        self.spare: list[Arena] = []
        self.timeline = Timeline(kernels.synchronize, self._waits)
        self.last_kind, self.has_head = last_kind(layout), mesh.pipeline.rank == layout.pp - 1
        # A recording cannot hold communication, and these layouts have none inside a unit.
        silent = layout.tp == layout.cp == 1 and store.zero < 2 and self.last_kind == "backward"
        self.replayer = Replayer() if kernels.on_device and silent else None

    def _waits(self) -> tuple[float, float]:
        others = [group for group in (self.mesh.world, *self.mesh.groups) if group is not self.mesh.pipeline]
        return sum(group.waited_seconds for group in others), self.mesh.pipeline.waited_seconds

    def pack(self, batch: Batch, micros: int) -> list[MicroBatch]:
        """This rank's rows of a batch, on the device. They last until another batch is packed."""
        if self.packed[0] is batch and len(self.packed[1]) == micros:
            return self.packed[1]
        mesh, arena, micro_batches = self.mesh, self.inputs, []
        with self.timeline.span("data"):
            sequence = Shard(mesh.tensor.rank, mesh.tensor.size) if self.layout.sequence_parallel else Shard()
            packer = Collator(arena, Shard(mesh.context.rank, mesh.context.size), sequence)
            edges = shard_edges(batch, mesh.replicas * micros)[mesh.replica * micros :]
            arena.clear()
            for micro in range(micros):
                mark, rows = arena.mark, packer.pack(batch, edges[micro], edges[micro + 1])
                micro_batches.append(MicroBatch(rows, (mark, fingerprint(rows))))
        self.packed = batch, micro_batches
        return micro_batches

    def run(
        self, batch: Batch, micros: int, training: StepContext | None = None, meanwhile: Callable[[], Any] | None = None
    ) -> np.ndarray:
        """Returns this rank's part of the summed loss, smoothed and plain. Training leaves the gradients.

        `meanwhile` is the host's work for the time that a device needs to catch up; it may pack the next batch.
        """
        micro_batches = self.pack(batch, micros)
        actions = actions_of(self.mesh.pipeline.rank, self.layout, micros)
        if training is None:
            for _, micro, chunk in (action for action in actions if action.kind == "forward"):
                work = self.workspace(micro_batches[micro].rows, self.hooks)
                activations = self._forward(Action("forward", micro, chunk), MicroBatchState(work), self.chunks[chunk])
                if chunk == len(self.chunks) - 1:
                    self.model.head.score(work, activations.hidden)
                self.release(work)
        else:
            self._train(actions, micro_batches, training)
        counted = micro_batches if self.has_head and self.mesh.tensor.rank == 0 else []
        losses = [self.scratch.take(*rows.losses.shape, dtype=self.kernels.sum_dtype) for rows, _ in counted]
        for copy, (rows, _) in zip(losses, counted, strict=True):
            self.kernels.copy(copy, rows.losses)
        if meanwhile:
            meanwhile()
        self.channel.flush()
        total = sum((self.kernels.download(each).sum(0, np.float64) for each in losses), np.zeros(2))
        self.scratch.clear()
        return total

    def infer(self, work: Workspace, wanted: Callable[[Unit], bool]) -> Activations:
        """A forward pass through the wanted units. Where the head is, `x` is its input."""
        for chunk in range(self.mesh.pipeline.rank, len(self.chunks), self.layout.pp):
            activations = self._forward(
                Action("forward", 0, chunk), MicroBatchState(work), list(filter(wanted, self.chunks[chunk]))
            )
        self.channel.flush()
        return activations

    def workspace(self, rows: PackedBatch, hooks: Hooks, training: StepContext | None = None) -> Workspace:
        keep = self.spare.pop() if self.spare else Arena(self.kernels)
        return Workspace(self.kernels, self.buffers, hooks, self.tables, rows, keep, self.scratch, training)

    def release(self, work: Workspace) -> None:
        work.keep.clear()
        work.scratch.clear()
        self.spare.append(work.keep)

    def _train(self, actions: list[Action], micro_batches: list[MicroBatch], training: StepContext) -> None:
        self.buffers.clear_gradients()
        final_actions = {action.chunk: action for action in actions if action.kind == self.last_kind}
        last_use = {
            bucket: (action, unit)
            for action in sorted(final_actions.values(), key=actions.index)
            for unit in reversed(self.chunks[action.chunk])
            for bucket in unit.buckets
        }
        visits: dict[tuple[int, int], MicroBatchState] = {}
        for action in actions:
            kind, micro, chunk = action
            with self.timeline.span(f"{kind} {micro} of chunk {chunk}"):
                if kind == "forward":
                    rows, replay_key = micro_batches[micro]
                    visits[micro, chunk] = MicroBatchState(self.workspace(rows, self.hooks, training), replay_key)
                    self._forward(action, visits[micro, chunk], self.chunks[chunk])
                    continue
                for unit in (self._backward if kind == "backward" else self._weights)(action, visits[micro, chunk]):
                    for bucket in unit.buckets:
                        if last_use[bucket] == (action, unit):
                            self.buffers.start_gradient_sync(bucket)
                if kind == self.last_kind:
                    self.release(visits.pop((micro, chunk)).work)
        with self.timeline.span("sum gradients"):
            self.buffers.finish_gradient_sync()

    def _in_turn(self, units: Sequence[Unit]) -> Iterator[Unit]:
        """While a unit computes, the next one's weights are on their way."""
        for index, unit in enumerate(units):
            for needed in units[index : index + 2]:
                self.buffers.prefetch(needed.bucket)
            with self.timeline.span(unit.name):
                yield unit
            self.scratch.clear()

    def _call(self, visit: MicroBatchState, one_pass: Callable[..., Any], unit: Unit, *arguments: Any) -> Any:
        call = partial(one_pass, unit, visit.work, *arguments, self.layout.recompute)
        if self.replayer is None or visit.replay_key is None:
            return call()
        return self.replayer.run((one_pass, unit, visit.replay_key), visit.work, call)

    def _forward(self, action: Action, visit: MicroBatchState, units: Sequence[Unit]) -> Activations:
        activations, work, chunk = Activations(), visit.work, action.chunk
        if chunk > 0:
            activations = self.channel.receive(action, chunk - 1, self.chunks[chunk][0], work.batch, work.keep)
        for unit in self._in_turn(units):
            activations, visit.saved[unit] = self._call(visit, passes.forward, unit, activations)
        if chunk + 1 < len(self.chunks):
            self.channel.send(action._replace(chunk=chunk + 1), activations, chunk + 1)
        return activations

    def _backward(self, action: Action, visit: MicroBatchState) -> Iterator[Unit]:
        """Yields each unit when it is done."""
        gradient, work, chunk = Activations(), visit.work, action.chunk
        if chunk + 1 < len(self.chunks):
            gradient = self.channel.receive(action, chunk + 1, self.chunks[chunk + 1][0], work.batch, work.keep)
        for unit in self._in_turn(self.chunks[chunk][::-1]):
            if self.last_kind == "weights":
                work.deferred = visit.deferred[unit] = []
            gradient = self._call(visit, passes.backward, unit, gradient, visit.saved[unit])
            yield unit
        if chunk > 0:
            self.channel.send(action._replace(chunk=chunk - 1), gradient, chunk - 1)

    def _weights(self, action: Action, visit: MicroBatchState) -> Iterator[Unit]:
        for unit, products in visit.deferred.items():
            if products and unit.bucket:
                with self.buffers.gradients(unit.bucket):  # one reduction serves them all
                    for accumulate in products:
                        accumulate()
            yield unit
