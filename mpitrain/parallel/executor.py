"""Runs a schedule's actions on this rank. Every layout goes through this one loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar

from mpitrain.config import Layout
from mpitrain.kernels import Accum, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, PackedBatch, Transformer, Unit, Workspace
from mpitrain.model.output_layer import Hidden
from mpitrain.model.positions import PositionTables
from mpitrain.model.workspace import StepContext
from mpitrain.parallel import passes
from mpitrain.parallel.collator import uploaded
from mpitrain.parallel.cuda_graphs import BetweenGraphs, fingerprint, replay_pass
from mpitrain.parallel.data_parallel import ParameterBuffers
from mpitrain.parallel.flat_buffers import FlatBuffer
from mpitrain.parallel.hooks import MeshHooks
from mpitrain.parallel.mesh import Mesh
from mpitrain.parallel.pipeline_parallel import channel_for
from mpitrain.parallel.schedules import Action, actions_of, last_kind
from mpitrain.parallel.timeline import Timeline

T = TypeVar("T")
Observer = Callable[[Unit, Activations], None]
Ending = Callable[[Workspace, Hidden], None]
"""What a forward pass does with the input of the logits."""


@dataclass
class MicroBatchState:
    """One micro-batch on one chunk, from its forward pass to its last gradient."""

    work: Workspace
    saved: dict[Unit, Any] = field(default_factory=dict)
    deferred: dict[Unit, list[Callable[[], None]]] = field(default_factory=dict)

    @cached_property
    def shape(self) -> Hashable:
        """Micro-batches of one shape share their CUDA graphs."""
        return fingerprint(self.work.batch)


class Executor:
    def __init__(
        self,
        model: Transformer,
        chunks: list[list[Unit]],
        mesh: Mesh,
        buffers: ParameterBuffers,
        kernels: Kernels,
        layout: Layout,
    ) -> None:
        self.model = model
        self.chunks = chunks
        self.mesh = mesh
        self.buffers = buffers
        self.kernels = kernels
        self.layout = layout
        self.hooks = MeshHooks(BetweenGraphs(mesh.tensor, kernels), BetweenGraphs(mesh.context, kernels), mesh.expert)
        self.tables = PositionTables(model.config, kernels)
        self.channel = channel_for(mesh.pipeline, kernels, layout, model.config.width)
        self.timeline = Timeline(kernels.synchronize, self._waits)
        self.last_kind = last_kind(layout)
        self.has_head = mesh.pipeline.rank == layout.pp - 1
        self.scratch = Arena(kernels)
        self.spare: list[Arena] = []
        self.alternating = [Arena(kernels), Arena(kernels)]
        self.metrics_arena = Arena(kernels)
        self.metrics: Annotated[Accum, "rows metrics"] = None
        """What the head recorded for the last batch, on the ranks that count it."""
        self.metrics_filled = 0

    def forward_backward(self, micro_batches: Sequence[PackedBatch], training: StepContext) -> None:
        """Leaves the metrics and the gradients, whose sync it has started."""
        self._clear_metrics(micro_batches)
        self.buffers.zero_gradients()
        completed = self._completed_gradients(actions_of(self.mesh.pipeline.rank, self.layout, len(micro_batches)))
        states: dict[tuple[int, int], MicroBatchState] = {}
        for action in self.channel.actions(len(micro_batches), backward=True):
            kind, micro, chunk = action
            with self.timeline.span(f"{kind} {micro} of chunk {chunk}"):
                if kind == "forward":
                    states[micro, chunk] = MicroBatchState(self._load(micro_batches[micro], training))
                    self._forward(action, states[micro, chunk])
                elif kind == "backward":
                    self._backward(action, states[micro, chunk], completed.get(action, ()))
                else:
                    self._weight_gradients(states[micro, chunk], completed.get(action, ()))
                if kind == self.last_kind:
                    self._finish(states.pop((micro, chunk)).work, chunk)

    def score(self, micro_batches: Sequence[PackedBatch], ending: Ending, adapts: bool = True) -> None:
        """Forward passes alone, without dropout. Leaves the metrics that `ending` records."""
        self._clear_metrics(micro_batches)
        for action in self.channel.actions(len(micro_batches), backward=False):
            work = self._load(micro_batches[action.micro], training=None)
            work.adapts = adapts
            activations = self._forward_only(action, work, self.chunks[action.chunk])
            if action.chunk == len(self.chunks) - 1:
                ending(work, activations.hidden)
            self._finish(work, action.chunk)
        self.channel.flush()

    def infer(
        self, work: Workspace, wanted: Callable[[Unit], bool], observe: Observer | None = None, key: Hashable = None
    ) -> Activations:
        """A forward pass through the wanted units. Where the head is, it returns the input of the logits.

        The hidden states last until the next pass, and those that `observe` is shown only until it returns.
        With a `key`, which must tell the shapes and addresses of the batch and the states, the pass is replayed.
        """
        for action in self.channel.actions(1, backward=False):
            units = [unit for unit in self.chunks[action.chunk] if wanted(unit)]
            activations = self._forward_only(action, work, units, observe, key)
        self.channel.flush()
        return activations

    # Memory

    def workspace(self, batch: PackedBatch, training: StepContext | None = None) -> Workspace:
        keep = self.spare.pop() if self.spare else Arena(self.kernels)
        return Workspace(self.kernels, self.buffers, self.hooks, self.tables, batch, keep, self.scratch, training)

    def release(self, work: Workspace) -> None:
        work.keep.clear()
        work.scratch.clear()
        self.spare.append(work.keep)

    def _load(self, batch: PackedBatch, training: StepContext | None) -> Workspace:
        """On a device, every micro-batch starts its arena, so that all of one shape can share their graphs."""
        work = self.workspace(batch, training)
        if self.kernels.on_device:
            work.batch = uploaded(batch, work.keep)
        return work

    def _clear_metrics(self, micro_batches: Sequence[PackedBatch]) -> None:
        counts = self.has_head and self.mesh.tensor.rank == 0
        rows = sum(len(batch.decoder) for batch in micro_batches) if counts else 0
        self.metrics_arena.clear()
        self.metrics = self.metrics_arena.take(rows, micro_batches[0].metrics.shape[1], dtype=self.kernels.sum_dtype)
        self.metrics_filled = 0

    def _finish(self, work: Workspace, chunk: int) -> None:
        if chunk == len(self.chunks) - 1 and self.mesh.tensor.rank == 0:
            start = self.metrics_filled
            self.metrics_filled += len(work.batch.metrics)
            self.kernels.copy(self.metrics[start : self.metrics_filled], work.batch.metrics)
        self.release(work)

    # The passes

    def _completed_gradients(self, actions: Sequence[Action]) -> dict[Action, set[FlatBuffer]]:
        """For each chunk's last action, the buffers to whose gradients no later action adds."""
        last_actions = {action.chunk: action for action in actions if action.kind == self.last_kind}
        remaining = set(self.buffers.trained)
        completed = {}
        for action in sorted(last_actions.values(), key=actions.index, reverse=True):
            used = {self.buffers.flat_of[bucket] for unit in self.chunks[action.chunk] for bucket in unit.buckets}
            completed[action] = used & remaining
            remaining -= used
        return completed

    def _timed(self, walk: Iterator[Unit]) -> Iterator[Unit]:
        for unit in walk:
            with self.timeline.span(unit.name):
                yield unit
            self.scratch.clear()

    def _pass(self, kind: str, unit: Unit, state: MicroBatchState, one_pass: Callable[[], T]) -> T:
        """A device replays the pass as CUDA graphs. Not so where the unit itself has ZeRO unshard a shared table."""
        if not (self.kernels.on_device and unit.replayable) or (unit.shared and self.buffers.zero >= 2):
            return one_pass()
        return replay_pass((kind, unit, state.shape, self.buffers.addresses(unit)), state.work, one_pass)

    def _receive_activations(self, action: Action, work: Workspace) -> Activations:
        if action.chunk == 0:
            return Activations()
        return self.channel.receive(action, self.chunks[action.chunk][0], work.batch, work.keep)

    def _send_activations(self, action: Action, activations: Activations) -> None:
        if (following := action.chunk + 1) < len(self.chunks):
            self.channel.send(action._replace(chunk=following), activations)

    def _forward(self, action: Action, state: MicroBatchState) -> None:
        activations = self._receive_activations(action, state.work)
        for unit in self._timed(self.buffers.walk(self.chunks[action.chunk], weights=True, gradients=False)):
            forward = partial(passes.forward, unit, state.work, activations, self.layout.recompute)
            activations, state.saved[unit] = self._pass("forward", unit, state, forward)
        self._send_activations(action, activations)

    def _forward_only(
        self,
        action: Action,
        work: Workspace,
        units: Sequence[Unit],
        observe: Observer | None = None,
        key: Hashable = None,
    ) -> Activations:
        through_units = partial(self._through, units, work, self._receive_activations(action, work), observe)
        if key is None:
            activations = through_units()
        else:
            for arena in self.alternating:
                arena.clear()
            name = key, action, *(arena.graph_key() for arena in self.alternating)
            activations = replay_pass(name, work, through_units)
        self._send_activations(action, activations)
        return activations

    def _through(
        self, units: Sequence[Unit], work: Workspace, activations: Activations, observe: Observer | None
    ) -> Activations:
        """No backward pass follows, so each unit overwrites what the one before the last has left."""
        current, other = (dataclasses.replace(work, keep=arena) for arena in self.alternating)
        for unit in self.buffers.walk(units, weights=True, gradients=False):
            current.keep.clear()
            entering = activations
            activations, _ = unit.forward(current, entering)
            if activations.encoder_output is not None and activations.encoder_output is not entering.encoder_output:
                lasting = work.keep.take(*activations.encoder_output.shape)
                self.kernels.copy(lasting, activations.encoder_output)
                activations = activations._replace(encoder_output=lasting)
            if activations.hidden is not entering.hidden:
                current, other = other, current
            self.scratch.clear()
            if observe is not None:
                observe(unit, activations)
        return activations

    def _backward(self, action: Action, state: MicroBatchState, completed: Collection[FlatBuffer]) -> None:
        work, chunk = state.work, action.chunk
        gradient = Activations()
        if chunk + 1 < len(self.chunks):
            gradient = self.channel.receive(action, self.chunks[chunk + 1][0], work.batch, work.keep)
        walk = self.buffers.walk(self.chunks[chunk][::-1], weights=True, gradients=True, completed=completed)
        for unit in self._timed(walk):
            work.deferred = [] if self.last_kind == "weights" else None
            backward = partial(self._unit_backward, unit, work, gradient, state.saved[unit])
            gradient, deferred = self._pass("backward", unit, state, backward)
            if deferred is not None:
                state.deferred[unit] = deferred
        if chunk > 0:
            self.channel.send(action._replace(chunk=chunk - 1), gradient)

    def _unit_backward(
        self, unit: Unit, work: Workspace, gradient: Activations, saved: Any
    ) -> tuple[Activations, list[Callable[[], None]] | None]:
        """What it defers is part of its result, which a replayed graph gives again."""
        return passes.backward(unit, work, gradient, saved, self.layout.recompute), work.deferred

    def _weight_gradients(self, state: MicroBatchState, completed: Collection[FlatBuffer]) -> None:
        for unit in self.buffers.walk(list(state.deferred), weights=False, gradients=True, completed=completed):
            self._pass("weights", unit, state, partial(passes.weight_gradients, unit, state.work, state.deferred[unit]))
            self.scratch.clear()

    def _waits(self) -> tuple[float, float]:
        others = [group for group in (self.mesh.world, *self.mesh.groups) if group is not self.mesh.pipeline]
        return sum(group.waited_seconds for group in others), self.mesh.pipeline.waited_seconds
