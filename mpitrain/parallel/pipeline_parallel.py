"""Pipeline parallelism: sends activations, and their gradients, between stages. `schedules.py` says when."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mpitrain.comm import Communicator, Pending
from mpitrain.config import Layout
from mpitrain.kernels import Array, Kernels
from mpitrain.kernels.arena import Arena
from mpitrain.model import Activations, PackedBatch, Unit
from mpitrain.model.embedding import Embedding
from mpitrain.parallel.schedules import Action, actions_of
from mpitrain.parallel.simulator import needs, simulate


def activation_rows(unit: Unit, batch: PackedBatch) -> tuple[int | None, int | None]:
    """The rows of the hidden states and of the encoder output that enter a unit; None for one that is absent."""
    hidden = None if isinstance(unit, Embedding) else batch.sequences(unit.stack).own_rows
    has_encoder_output = unit.stack == "decoder" and unit.config.is_encoder_decoder
    return hidden, len(batch.encoder) if has_encoder_output else None


def own_actions(stage: int, layout: Layout, micros: int, backward: bool) -> list[Action]:
    return [action for action in actions_of(stage, layout, micros) if backward or action.kind == "forward"]


def source_of(action: Action, layout: Layout) -> int | None:
    """The stage that sends an action its input, if another does."""
    needed = needs(action, layout.chunks)
    return None if needed is None or needed.chunk == action.chunk else needed.chunk % layout.pp


@functools.lru_cache(8)
def timetable(layout: Layout, micros: int, backward: bool) -> list[dict[int, Action]]:
    """What each stage does in each turn, if every action takes one."""
    schedule = [own_actions(stage, layout, micros, backward) for stage in range(layout.pp)]
    turns: defaultdict[float, dict[int, Action]] = defaultdict(dict)
    for action, (start, _) in simulate(schedule, lambda action: 1.0).spans.items():
        turns[start][action.chunk % layout.pp] = action
    return [turns[start] for start in sorted(turns)]


class PipelineChannel:
    """Sending never blocks: activations wait in a send buffer of their own until the receiver fetches them."""

    def __init__(self, pipeline: Communicator, kernels: Kernels, layout: Layout, width: int) -> None:
        self.pipeline = pipeline
        self.kernels = kernels
        self.layout = layout
        self.width = width
        self.sending: list[tuple[Arena, Pending]] = []

    def actions(self, micros: int, backward: bool) -> Iterator[Action]:
        """This stage's, each of which must be run before the next is asked for."""
        return iter(own_actions(self.pipeline.rank, self.layout, micros, backward))

    def send(self, receiver: Action, activations: Activations) -> None:
        arena = self._free_arena()
        self._post(receiver, self._joined([part for part in activations if part is not None], arena), arena)

    def receive(self, action: Action, entering: Unit, batch: PackedBatch, arena: Arena) -> Activations:
        """What enters a unit, or the gradient of that."""
        hidden_rows, encoder_rows = activation_rows(entering, batch)
        boundary = hidden_rows or 0
        message = arena.take(boundary + (encoder_rows or 0), self.width)
        source = source_of(action, self.layout)
        assert source is not None
        self._fetch(action, message, source).wait()
        return Activations(
            hidden=None if hidden_rows is None else message[:boundary],
            encoder_output=None if encoder_rows is None else message[boundary:],
        )

    def flush(self) -> None:
        for _, pending in self.sending:
            pending.wait()

    def _post(self, receiver: Action, message: Array, arena: Arena) -> None:
        self.sending.append((arena, self.pipeline.post(receiver, message, to=receiver.chunk % self.layout.pp)))

    def _fetch(self, action: Action, out: Array, source: int) -> Pending:
        return self.pipeline.fetch(action, out, source)

    def _joined(self, parts: Sequence[Array], arena: Arena) -> Array:
        message = arena.take(sum(map(len, parts)), self.width)
        start = 0
        for part in parts:
            self.kernels.copy(message[start : start + len(part)], part)
            start += len(part)
        return message

    def _free_arena(self) -> Arena:
        for index, (arena, pending) in enumerate(self.sending):
            if pending.done():
                del self.sending[index]
                pending.wait()
                arena.clear()
                return arena
        return Arena(self.kernels)


class OrderedChannel(PipelineChannel):
    """For NCCL, which may deadlock unless all ranks launch all their calls in one order.

    The stages follow one timetable. Before each turn, all that the turn's actions need travels in one all-to-all, so
    opposite sends and receives are grouped. Only the hosts keep in step: a card waits for its own peers alone.
    """

    def __init__(self, pipeline: Communicator, kernels: Kernels, layout: Layout, width: int) -> None:
        super().__init__(pipeline, kernels, layout, width)
        self.posted: dict[Action, tuple[Array, Arena]] = {}
        self.spare: list[Arena] = []
        self.outgoing = Arena(kernels)
        self.turn: dict[int, Action] = {}
        self.nothing = kernels.empty(0, kernels.dtype)
        self.travelling = self.nothing
        """Kept, since the pool would hand its memory on while NCCL still reads it."""

    def actions(self, micros: int, backward: bool) -> Iterator[Action]:
        own = self.pipeline.rank
        for self.turn in timetable(self.layout, micros, backward):  # noqa: B020
            receivers = [stage for stage, action in self.turn.items() if source_of(action, self.layout) is not None]
            if receivers and own not in receivers:
                self._exchange(self.nothing, own)
            if own in self.turn:
                yield self.turn[own]

    def _post(self, receiver: Action, message: Array, arena: Arena) -> None:
        self.posted[receiver] = message, arena

    def _fetch(self, action: Action, out: Array, source: int) -> Pending:
        return self._exchange(out, source)

    def _exchange(self, out: Array, source: int) -> Pending:
        stages = range(self.layout.pp)
        due = {stage: self.posted.pop(self.turn[stage]) for stage in stages if self.turn.get(stage) in self.posted}
        self.flush()
        self.outgoing.clear()
        self.travelling = self._joined([message for message, _ in due.values()], self.outgoing)
        send_counts = [due[stage][0].size if stage in due else 0 for stage in stages]
        receive_counts = [out.size * (stage == source) for stage in stages]
        pending = self.pipeline.all_to_all(out, self.travelling, send_counts, receive_counts, wait=False)
        self.sending = [(self.outgoing, pending)]
        self.spare += [arena for _, arena in due.values()]
        return pending

    def _free_arena(self) -> Arena:
        arena = self.spare.pop() if self.spare else Arena(self.kernels)
        arena.clear()
        return arena


def channel_for(pipeline: Communicator, kernels: Kernels, layout: Layout, width: int) -> PipelineChannel:
    kind = OrderedChannel if pipeline.size > 1 and pipeline.uses_nccl else PipelineChannel
    return kind(pipeline, kernels, layout, width)
