"""Checks that all ranks make the same call, before any of them writes to a buffer.

A signature is the call's description in words, padded to a fixed size. Two facts travel with it that may
differ between ranks and only select a faster route: whether the caller blocks, and where in shared memory its
array lies. So does the data of a small call, which then needs no round of its own.
"""

from __future__ import annotations

import contextvars
import functools
import hashlib
import struct
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm.buffers import shortened, sum_type
from mpitrain.comm.progress import Steps
from mpitrain.comm.selection import CARGO_BYTES
from mpitrain.comm.sums import fold
from mpitrain.comm.transports.messages import Messages
from mpitrain.comm.transports.regions import NOWHERE, PLACE
from mpitrain.comm.transports.window import SharedWindow

TEXT_BYTES = 160
SIGNATURE = struct.Struct(f"{TEXT_BYTES}s?{PLACE.size}s")
CONSENSUS = struct.Struct(f"{TEXT_BYTES}si{TEXT_BYTES}si?{PLACE.size}s")
LONGEST_MESSAGE = CONSENSUS.size + 2 * CARGO_BYTES
"""16-bit floats travel widened."""
TAG = 0


class Signature(NamedTuple):
    packed: bytes
    mark: int
    """Its hash, by which a node's ranks compare it at a glance."""


class Consensus(NamedTuple):
    """The two signatures of some ranks that lie furthest apart, and what all those ranks have in common."""

    low: bytes
    low_rank: int
    high: bytes
    high_rank: int
    blocking: bool
    place: bytes

    @classmethod
    def of(cls, rank: int, signature: bytes | memoryview) -> Consensus:
        text, blocking, place = SIGNATURE.unpack_from(signature)
        return cls(text, rank, text, rank, blocking, place)

    @classmethod
    def of_notes(cls, ranks: list[int], notes: list[memoryview]) -> Consensus:
        return functools.reduce(cls.merge, map(cls.of, ranks, notes))

    def holds(self) -> bool:
        return self.low == self.high

    def merge(self, other: Consensus) -> Consensus:
        place = self.place if self.place == other.place else NOWHERE
        low = min(self[:2], other[:2])
        high = max(self[2:4], other[2:4])
        return Consensus(*low, *high, self.blocking and other.blocking, place)

    def sides(self) -> list[tuple[int, str]]:
        """The two ranks, and what each called."""
        sides = sorted([(self.low_rank, self.low), (self.high_rank, self.high)])
        return [(rank, text.rstrip(b"\0").decode()) for rank, text in sides]


class Cargo:
    """A small array that the agreement reduces on its way. It is read when the call's turn comes, and never written."""

    def __init__(self, x: np.ndarray, op: str) -> None:
        self.total = x
        self.op = op

    def load(self) -> None:
        self.total = self.total.astype(sum_type(self.total.dtype))

    def view(self, memory: Any, offset: int = 0) -> np.ndarray:
        return np.ndarray(self.total.size, self.total.dtype, memory, offset)


class InputTable:
    """A small call on one node. Each rank lays its input beside its signature, and picks its result from all inputs."""

    def __init__(self, window: SharedWindow, what: str, dtype: np.dtype, lengths: list[int]) -> None:
        self.what = what
        self.signature = sign(what, False, NOWHERE)
        self.inputs = [
            [np.ndarray(length, dtype, slot) for length, slot in zip(lengths, slots, strict=True)]
            for slots in window.halves
        ]
        self.has_input = lengths[window.rank] > 0
        # NumPy keeps its handling of overflow in the context. Entering `errstate` would take longer than the sum.
        context = contextvars.Context()
        context.run(np.seterr, all="ignore")
        self.quietly = context.run


@functools.lru_cache(256)
def sign(what: str, blocking: bool, place: bytes) -> Signature:
    packed = SIGNATURE.pack(shortened(what, TEXT_BYTES).encode("ascii", "replace"), blocking, place)
    return Signature(packed, int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), signed=True))


def in_node(window: SharedWindow, ranks: list[int], signature: Signature, cargo: Cargo | None, adds: bool) -> Steps:
    """Gives the consensus of a node's `ranks`. A rank that `adds` gets the node's total of the cargo."""
    slots = window.halves[window.half]
    if cargo:
        cargo.view(slots[window.rank])[:] = cargo.total
    yield window.sign(signature)
    notes = window.differing_notes()
    consensus = Consensus.of_notes(ranks, notes) if notes else Consensus.of(ranks[window.rank], signature.packed)
    if cargo and adds and window.size > 1 and consensus.holds():
        fold([cargo.total], list(map(cargo.view, slots)), cargo.op)
    return consensus


def by_messages(messages: Messages, handle: Any, consensus: Consensus, cargo: Cargo | None) -> Steps:
    """Recursive doubling. Each rank beyond the largest power of two is stood in for by one below it."""
    incoming = bytearray(LONGEST_MESSAGE)
    rank = handle.rank
    size = handle.size
    doubling = 1 << size.bit_length() - 1

    def send(peer: int) -> Any:
        return messages.send(handle, CONSENSUS.pack(*consensus) + (cargo.total.tobytes() if cargo else b""), peer, TAG)

    def merge(peer: int) -> Steps:
        nonlocal consensus
        yield messages.receive(handle, incoming, peer, TAG)
        consensus = consensus.merge(Consensus(*CONSENSUS.unpack_from(incoming)))
        if cargo and consensus.holds():
            terms = [cargo.total, cargo.view(incoming, CONSENSUS.size)]
            fold([cargo.total], terms if rank < peer else terms[::-1], cargo.op)

    if rank >= doubling:
        yield send(rank - doubling)
        yield messages.receive(handle, incoming, rank - doubling, TAG)
        return _read(incoming, incoming, CONSENSUS.size, cargo)
    stands_in = rank + doubling < size
    if stands_in:
        yield from merge(rank + doubling)
    for power in range(doubling.bit_length() - 1):
        sent = send(rank ^ 1 << power)
        yield from merge(rank ^ 1 << power)
        if not sent():
            yield sent
    if stands_in:
        yield send(rank + doubling)
    return consensus


def from_first_in_node(window: SharedWindow, consensus: Consensus, cargo: Cargo | None) -> Steps:
    """Gives the consensus that the node's first rank holds, and its total."""
    note = window.notes()[0]
    slot = window.halves[window.half][0]
    if window.rank == 0:
        CONSENSUS.pack_into(note, 0, *consensus)
        if cargo:
            cargo.view(slot)[:] = cargo.total
    yield window.barrier()
    return _read(note, slot, 0, cargo)


def _read(note: Any, memory: Any, offset: int, cargo: Cargo | None) -> Consensus:
    if cargo:
        cargo.total[:] = cargo.view(memory, offset)
    return Consensus(*CONSENSUS.unpack_from(note))
