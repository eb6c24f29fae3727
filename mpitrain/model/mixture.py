"""A mixture of experts in place of the feed-forward sublayer. It drops no token, however uneven the routing."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from mpitrain.kernels import Float, Index
from mpitrain.kernels.arena import Arena
from mpitrain.model.dispatch import Assignments, Dispatch
from mpitrain.model.experts import Experts, SavedExperts
from mpitrain.model.feed_forward import FeedForward
from mpitrain.model.packed_batch import Stack
from mpitrain.model.parameters import Bucket, Views
from mpitrain.model.router import Choice, Router, SigmoidGate
from mpitrain.model.spec import ModelSpec
from mpitrain.model.sublayer import EncoderOutput, Hidden, ResidualUnit, SavedBranch
from mpitrain.model.workspace import Hooks, Workspace

Rows = Annotated[Float, "rows width"]


class Routing(NamedTuple):
    """It leaves out a device's filler rows, which come last."""

    choice: Choice
    tokens: Annotated[Index, "rows*k 1"]
    """The row of each assignment."""
    places: Annotated[Index, "rows k"]
    """The assignments of each row."""
    rounds: Sequence[Dispatch]


class SavedShared(NamedTuple):
    choice: Choice
    rows: Annotated[Index, "rows 1"]
    out: Rows
    branch: SavedBranch


class SavedMixture(NamedTuple):
    x: Hidden
    routing: Routing
    results: Assignments
    experts: SavedExperts | None
    """None after several rounds, which the backward pass then repeats."""
    shared: SavedShared | None


def one_at_a_time(work: Workspace, rounds: Sequence[Dispatch]) -> Iterator[tuple[Workspace, Dispatch]]:
    """Lends each round memory that the next one takes over."""
    arena = Arena(work.kernels)
    for dispatch in rounds:
        yield dataclasses.replace(work, keep=arena, scratch=arena, deferred=None), dispatch
        arena.clear()


class SharedExpert:
    """A feed-forward network that every token passes, behind a gate. Its result stays a tensor rank's partial sum."""

    def __init__(self, spec: ModelSpec, owner: str, stack: Stack, index: int) -> None:
        config = spec.config
        shape = dataclasses.replace(config, ffn_width=config.shared_expert_width, biases=False, biased_projections=())
        self.network = network = FeedForward(dataclasses.replace(spec, config=shape), f"{owner}.shared", stack, index)
        self.gate = SigmoidGate(spec, owner, "shared_gate")
        self.parameters = [self.gate.parameter, *network.column_parallel.parameters, *network.row_parallel.parameters]

    def forward(self, work: Workspace, weights: Views, y: Rows, x: Rows) -> SavedShared:
        """Adds to `y`."""
        out, branch = self.network.branch(dataclasses.replace(work, hooks=Hooks()), weights, x, None, work.keep)
        choice = self.gate.forward(work, weights, x)
        rows = work.keep.put(np.arange(len(x))[:, None])
        gated = work.scratch.take(*y.shape)
        work.kernels.mix_rows(gated, out, rows, choice.gates)
        work.kernels.add(y, gated)
        return SavedShared(choice, rows, out, branch)

    def backward(
        self, work: Workspace, weights: Views, gradients: Views, dx: Rows, dy: Rows, x: Rows, saved: SavedShared
    ) -> None:
        """Adds to `dx`."""
        kernels = work.kernels
        dout = work.operands.take(*dy.shape)
        dgates = work.scratch.take(len(dy), 1, dtype=kernels.sum_dtype)
        kernels.mix_rows_backward(dout, dgates, dy, saved.out, saved.rows, saved.choice.gates)
        self.gate.backward(work, weights, gradients, dx, dgates, x, saved.choice)
        local, branch = dataclasses.replace(work, hooks=Hooks()), saved.branch._replace(x=x)
        kernels.add(dx, self.network.branch_backward(local, weights, gradients, dout, None, branch))


class MixtureOfExperts(ResidualUnit):
    may_overwrite_dy = False
    replayable = False
    """The host sorts the assignments, and their counts shape the matmuls."""

    def __init__(self, spec: ModelSpec, name: str, stack: Stack, index: int) -> None:
        config = spec.config
        self.router = Router(spec, name, "router", config.experts, config.experts_per_token, config.gates_sum_to_one)
        self.shared_expert = SharedExpert(spec, name, stack, index) if config.shared_expert_width else None
        shared_parameters = self.shared_expert.parameters if self.shared_expert else []
        super().__init__(spec, name, stack, index, [self.router.parameter, *shared_parameters])
        if self.shared_expert:
            self.shared_expert.network.own_buckets = self.own_buckets
        self.experts = Experts(spec, f"{name}.experts")
        self.is_spread = spec.expert.parts > 1
        self._logical_buckets = self.own_buckets + self.experts.whole_buckets
        self.own_buckets += self.experts.buckets

    @property
    def logical_buckets(self) -> tuple[Bucket, ...]:
        return self._logical_buckets

    def assignments(self, work: Workspace, choice: Choice) -> Annotated[np.ndarray, "rows*k"]:
        """The experts that the real rows chose, on the host. A dry run takes them in turn."""
        _, queries, _, keys = work.kernels.download(work.batch.sequences(self.stack).segments.table).T
        count = queries[keys > 0].sum() * self.router.k
        if work.dry_run:
            return np.arange(count) % self.config.experts
        return work.kernels.download(choice.chosen).reshape(-1)[:count]

    def route(self, work: Workspace, weights: Views, x: Rows) -> Routing:
        choice = self.router.forward(work, weights, x)
        chosen, k = self.assignments(work, choice), self.router.k
        counts = np.bincount(chosen, minlength=self.config.experts)
        if work.training and work.training.balance:
            work.training.balance.counts_of[self.name] += counts
        order, rounds = work.hooks.itinerary(chosen, counts, choice.chosen.size)
        indices = np.zeros((2, choice.chosen.size), np.int32)
        indices[0, : len(order)] = order // k
        indices[1, order] = np.arange(len(order))
        tokens, places = (row[: len(order)] for row in map(work.keep.put, indices))
        return Routing(choice, tokens.reshape(-1, 1), places.reshape(-1, k), rounds)

    def take_assignments(self, arena: Arena, routing: Routing) -> Assignments:
        return arena.take(routing.choice.chosen.size, self.config.width)[: len(routing.tokens)]

    def sorted_rows(self, work: Workspace, x: Rows, routing: Routing) -> Assignments:
        sent = self.take_assignments(work.scratch if self.is_spread else work.keep, routing)
        work.kernels.mix_rows(sent, x, routing.tokens, None)
        return sent

    def branch(
        self, work: Workspace, weights: Views, x: Hidden, encoder_output: EncoderOutput, arena: Arena
    ) -> tuple[Hidden, SavedMixture]:
        sequences = work.batch.sequences(self.stack)
        all_rows = work.hooks.copy_to_tensor_parallel_region(x, sequences, work.scratch)
        routing = self.route(work, weights, all_rows)
        sent = self.sorted_rows(work, all_rows, routing)
        results = self.take_assignments(work.keep, routing)
        saved_experts = None
        if len(routing.rounds) == 1:
            saved_experts = self.experts.forward(work, weights, routing.rounds[0], results, sent)
        else:
            for lent, dispatch in one_at_a_time(work, routing.rounds):
                self.experts.forward(lent, weights, dispatch, results[dispatch.sent], sent[dispatch.sent])

        real = len(routing.places)
        partial_sum = arena.take(*all_rows.shape)
        work.kernels.mix_rows(partial_sum[:real], results, routing.places, routing.choice.gates[:real])
        work.kernels.copy(partial_sum[real:], None)
        shared = self.shared_expert.forward(work, weights, partial_sum, all_rows) if self.shared_expert else None
        y = work.hooks.reduce_from_tensor_parallel_region(partial_sum, sequences, arena)
        return y, SavedMixture(x, routing, results, saved_experts, shared)

    def pressure(self, work: Workspace) -> Annotated[Float, "experts"]:
        """The balancing loss is whole, so only one tensor rank adds its gradient."""
        balance = work.training and work.training.balance
        if not balance or self.name not in balance.pressure or self.tensor.part > 0:
            return None
        return work.scratch.put(balance.pressure[self.name], work.kernels.sum_dtype)

    def branch_backward(
        self,
        work: Workspace,
        weights: Views,
        gradients: Views,
        dy: Hidden,
        dencoder_output: EncoderOutput,
        saved: SavedMixture,
    ) -> Hidden:
        kernels, routing = work.kernels, saved.routing
        sequences = work.batch.sequences(self.stack)
        dy = work.hooks.copy_to_tensor_parallel_region(dy, sequences, work.scratch)
        x = work.hooks.copy_to_tensor_parallel_region(saved.x, sequences, work.operands)
        real = len(routing.places)
        dresults = self.take_assignments(work.scratch if self.is_spread else work.operands, routing)
        dgates = work.scratch.take(real, self.router.k, dtype=kernels.sum_dtype)
        gates = routing.choice.gates[:real]
        kernels.mix_rows_backward(dresults, dgates, dy[:real], saved.results, routing.places, gates)

        dsent = saved.results  # It has been read for the last time.
        if saved.experts:
            self.experts.backward(work, weights, routing.rounds[0], dsent, dresults, saved.experts)
        else:
            sent = self.sorted_rows(work, x, routing)
            for lent, dispatch in one_at_a_time(work, routing.rounds):
                again = self.experts.forward(lent, weights, dispatch, dsent[dispatch.sent], sent[dispatch.sent])
                self.experts.backward(lent, weights, dispatch, dsent[dispatch.sent], dresults[dispatch.sent], again)

        dx = work.scratch.take(*dy.shape)
        kernels.mix_rows(dx[:real], dsent, routing.places, None)
        kernels.copy(dx[real:], None)
        self.router.backward(work, weights, gradients, dx[:real], dgates, x[:real], routing.choice, self.pressure(work))
        if self.shared_expert and saved.shared:
            self.shared_expert.backward(work, weights, gradients, dx, dy, x, saved.shared)
        return work.hooks.reduce_from_tensor_parallel_region(dx, sequences, work.scratch)
