"""What a call's arguments settle: that they fit, how it is described, and how it is carried out.

A plan is kept for the next call with the same shapes and options, so it holds none of the caller's arrays.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from mpitrain.comm import buffers, selection
from mpitrain.comm.agreement import Cargo, InputTable
from mpitrain.comm.algorithms import dispatch, exact, objects
from mpitrain.comm.buffers import COMBINE, Array, Edges, counts_of, describe, even_edges, root_edges, share
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import Call, Group, nothing_more
from mpitrain.comm.progress import Steps
from mpitrain.system.hashing import splitmix64

Counts = tuple[int, ...] | None


class MisfitError(CommError):
    """Sizes often come from the data, and so are wrong on some ranks only. The others must hear of it."""


class CallPlan:
    """`run` and `pick` get flat arrays. For a call in place, `out` is `x`."""

    what: str
    table: InputTable | None = None
    is_cargo = False
    needs_agreement = False

    def __init__(self, group: Group) -> None:
        self.rank = group.rank
        self.size = group.size

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        raise NotImplementedError

    def input_lengths(self, x: Array) -> list[int] | None:
        """Each rank's, if `pick` can make the result from all ranks' inputs."""
        return [x.size] * self.size

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        raise NotImplementedError

    def cargo(self, x: Array) -> Cargo | None:
        return None

    def take_shortcuts(self, group: Group, x: np.ndarray) -> None:
        """Lets a small array travel with the agreement."""
        self.is_cargo = x.nbytes <= selection.CARGO_BYTES
        lengths = self.input_lengths(x) if group.one_node else None
        if group.window and lengths and max(lengths) * x.itemsize * self.size <= selection.TABLE_BYTES:
            self.table = InputTable(group.window, self.what, x.dtype, lengths)


class Barrier(CallPlan):
    what = "barrier"
    needs_agreement = True

    def __init__(self, group: Group, out: Array, x: Array) -> None:
        super().__init__(group)

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        return nothing_more(call)

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        """There is no result."""


class AllReduce(CallPlan):
    def __init__(self, group: Group, out: Array, x: Array, op: str) -> None:
        super().__init__(group)
        buffers.check_reduction(op, x.dtype)
        self.what = f"all_reduce ({op}) of {describe(x)}"
        self.op = op
        self._combine = COMBINE[op]
        self._is_half = buffers.is_half(x.dtype)

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        if call.cargo:
            call.memory.run(self._finish, out, call.cargo.total)
        else:
            yield from dispatch.all_reduce(call, x, self.op)

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        total = inputs[0]
        room = out
        if self._is_half:
            total = room = total.astype(np.float32)
        for term in inputs[1:]:
            total = self._combine(total, term, out=room)
        if total is not out or self.op == "mean":
            self._finish(out, total)

    def cargo(self, x: Array) -> Cargo | None:
        return Cargo(x, self.op) if self.is_cargo else None

    def _finish(self, out: np.ndarray, total: np.ndarray) -> None:
        out[...] = total / self.size if self.op == "mean" else total


class ExactAllReduce(AllReduce):
    def __init__(self, group: Group, out: Array, x: Array, op: str) -> None:
        super().__init__(group, out, x, op)
        self.what = f"all_reduce (exact {op}) of {describe(x)}"
        self._rounds = op in ("sum", "mean") and x.dtype.kind not in "iu"
        if self._rounds and x.dtype.char in "gG":
            raise CommError(f"cannot take the exact {op} of {x.dtype}; convert the array to float64")

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        return (exact if self._rounds else dispatch).all_reduce(call, x, self.op)

    def take_shortcuts(self, group: Group, x: np.ndarray) -> None:
        """They add floats."""


class ReduceScatter(AllReduce):
    def __init__(self, group: Group, out: Array, x: Array, op: str, counts: Counts) -> None:
        super().__init__(group, out, x, op)
        self.what, self._edges = _shares(group, f"reduce_scatter ({op})", x, out, counts)

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        return dispatch.reduce_scatter(call, out, x, self._edges, self.op)

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        super().pick(out, [share(x, self._edges, self.rank) for x in inputs])

    def cargo(self, x: Array) -> None:
        return None


class Reduce(AllReduce):
    def __init__(self, group: Group, out: Array, x: Array, op: str, root: int) -> None:
        super().__init__(group, out, x, op)
        self.what = f"reduce ({op}, root {root}) of {describe(x)}"
        self._root = root

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        edges = root_edges(x.size, self.size, self._root)
        return dispatch.reduce_scatter(call, share(x, edges, self.rank), x, edges, self.op)

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        if self.rank == self._root:
            super().pick(out, inputs)

    def cargo(self, x: Array) -> None:
        return None


class Broadcast(CallPlan):
    def __init__(self, group: Group, out: Array, x: Array, root: int) -> None:
        super().__init__(group)
        self.what = f"broadcast (root {root}) of {describe(x)}"
        self._root = root

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        return dispatch.broadcast(call, x, self._root)

    def input_lengths(self, x: Array) -> list[int]:
        return counts_of(root_edges(x.size, self.size, self._root))

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        if self.rank != self._root:
            out[...] = inputs[self._root]


class AllGather(CallPlan):
    def __init__(self, group: Group, out: Array, x: Array, counts: Counts) -> None:
        super().__init__(group)
        self.what, self._edges = _shares(group, "all_gather", out, x, counts)

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        return dispatch.all_gather(call, out, x, self._edges)

    def input_lengths(self, x: Array) -> list[int]:
        return counts_of(self._edges)

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        np.concatenate(inputs, out=out)


class AllToAll(CallPlan):
    """Equal blocks."""

    def __init__(self, group: Group, out: Array, x: Array) -> None:
        super().__init__(group)
        if out.size != x.size or x.size % self.size:
            raise MisfitError(f"all_to_all of {x.size} elements into {out.size}; both must be {self.size} equal blocks")
        self.what = f"all_to_all of {describe(x)}"
        self._edges = even_edges(x.size, self.size)

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        return dispatch.all_to_all(call, "all_to_all", out, x, self._edges, self._edges)

    def pick(self, out: np.ndarray, inputs: list[np.ndarray]) -> None:
        np.concatenate([share(x, self._edges, self.rank) for x in inputs], out=out)


class Exchange(CallPlan):
    """Blocks whose lengths only their two ends know.

    The agreement adds up a key for each element that is sent, and subtracts it for each that is expected. Unless
    that comes to zero, the ranks tell each other their counts, to name a pair that differs.
    """

    needs_agreement = True
    collective = "exchange"

    def __init__(self, group: Group, out: Array, x: Array, send_counts: Counts, receive_counts: Counts) -> None:
        what = f"all_to_all of uneven blocks of {buffers.kind_name(x)}"
        if send_counts is None and x.size % group.size:
            raise MisfitError(f"all_to_all of {x.size} elements, which are not {group.size} equal blocks")
        edges = _edges("all_to_all", x, group.size, send_counts)
        if receive_counts is None:
            self._settle(group, f"{what}, to be counted", out, None, edges)
        else:
            self._settle(group, what, out, _edges("all_to_all", out, group.size, receive_counts), edges)

    def _settle(self, group: Group, what: str, out: Array, out_edges: Edges | None, edges: Edges) -> None:
        super().__init__(group)
        if self.size == 1 and out.size != edges[-1]:
            raise MisfitError(f"{what} from {edges[-1]} elements into {out.size}")
        self.what = what
        self._name = group.name
        self._edges = edges
        self._out_edges = out_edges
        senders, receivers = splitmix64(0, np.arange(1, 2 * self.size + 1, dtype=np.uint64)).reshape(2, -1) | 1
        sent = receivers @ np.diff(edges).astype(np.uint64)
        expected = senders @ np.diff(out_edges or edges).astype(np.uint64)
        self._balance = senders[[self.rank]] * sent - receivers[[self.rank]] * expected

    def input_lengths(self, x: Array) -> None:
        return None

    def cargo(self, x: Array) -> Cargo:
        return Cargo(self._balance, "sum")

    def run(self, call: Call, out: Array, x: Array) -> Steps:
        out_edges = self._out_edges
        assert call.cargo
        if out_edges is None or call.cargo.total[0]:
            out_edges = yield from self._count(dataclasses.replace(call, memory=call.group.transports.host), out.size)
        yield from dispatch.all_to_all(call, self.collective, out, x, out_edges, self._edges)

    def _count(self, call: Call, room: int) -> Steps:
        """Gives the edges of what the ranks send to this one, or raises on all if one does not expect its own."""
        coming = np.empty(self.size, np.int64)
        each = even_edges(self.size, self.size)
        yield from dispatch.all_to_all(call, "all_to_all", coming, np.diff(self._edges), each, each)
        own = objects.pack(self._complaint(coming, room))
        if complaint := objects.unpack((yield from objects.all_reduce_packed(call, own, lambda a, b: a or b))):
            raise CommError(f"ranks disagree on {self.what}: {complaint}; nothing was written")
        return buffers.edges_from(coming.tolist())

    def _complaint(self, coming: np.ndarray, room: int) -> str | None:
        me = self._name(self.rank)
        if self._out_edges is None:
            return f"{me} is sent {coming.sum()} elements, but has room for {room}" if coming.sum() != room else None
        for source, due in enumerate(counts_of(self._out_edges)):
            if coming[source] != due:
                return f"{self._name(source)} sends {coming[source]} elements, but {me} expects {due} from it"
        return None


class Gather(Exchange):
    collective = "rooted exchange"

    def __init__(self, group: Group, out: Array, x: Array, counts: Counts, root: int) -> None:
        out_edges = _edges("gather", out, group.size, counts if group.rank == root else None)
        what = f"gather (root {root}) of {buffers.kind_name(x)}"
        self._settle(group, what, out, out_edges, root_edges(x.size, group.size, root))


class Scatter(Exchange):
    collective = "rooted exchange"

    def __init__(self, group: Group, out: Array, x: Array, counts: Counts, root: int) -> None:
        edges = _edges("scatter", x, group.size, counts if group.rank == root else None)
        what = f"scatter (root {root}) of {buffers.kind_name(x)}"
        self._settle(group, what, out, root_edges(out.size, group.size, root), edges)


def _edges(name: str, whole: Array, size: int, counts: Counts) -> Edges:
    if counts is None:
        return even_edges(whole.size, size)
    if len(counts) != size or min(counts) < 0 or sum(counts) != whole.size:
        raise MisfitError(
            f"{name} with counts {_listed(counts)}: they must be {size} numbers of elements that add up to {whole.size}"
        )
    return buffers.edges_from(counts)


def _shares(group: Group, name: str, whole: Array, own: Array, counts: Counts) -> tuple[str, Edges]:
    """The description of a call in which each rank has a share of one whole array, and the shares' edges."""
    edges = _edges(name, whole, group.size, counts)
    if own.size != (due := edges[group.rank + 1] - edges[group.rank]):
        raise MisfitError(f"{name} with a share of {own.size} elements, where {due} of {whole.size} are due")
    what = f"{name} of {describe(whole)}"
    if counts is not None and edges != even_edges(whole.size, group.size):
        what += f" with counts {_listed(counts)}"
    elif whole.size and whole.size % group.size == 0:
        what += f" in shares of {buffers.shape_name(own)}"
    return what, edges


def _listed(counts: tuple[int, ...]) -> str:
    return buffers.shortened(str(list(counts)), 64)
