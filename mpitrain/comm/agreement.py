"""Checks that all ranks make the same call, before any of them touches a buffer.

A signature is the call's description in words, padded to a fixed size. Two facts travel with it that may
differ between ranks and only select a faster route: whether the caller blocks, and where in shared memory its
array lies.
"""

from __future__ import annotations

import functools
import struct
from typing import Any, NamedTuple

from mpitrain.comm.buffers import shortened
from mpitrain.comm.progress import Steps
from mpitrain.comm.transports.messages import Messages
from mpitrain.comm.transports.regions import NOWHERE, PLACE
from mpitrain.comm.transports.window import SharedWindow

TEXT_BYTES = 160
SIGNATURE = struct.Struct(f"{TEXT_BYTES}s?{PLACE.size}s")
SUMMARY = struct.Struct(f"{TEXT_BYTES}si{TEXT_BYTES}si?{PLACE.size}s")
TAG = 0


class Consensus(NamedTuple):
    """The two signatures of some ranks that lie furthest apart, and what all those ranks have in common."""

    low: bytes
    low_rank: int
    high: bytes
    high_rank: int
    blocking: bool
    place: bytes

    @classmethod
    def of(cls, rank: int, signature: bytes) -> Consensus:
        text, blocking, place = SIGNATURE.unpack(signature)
        return cls(text, rank, text, rank, blocking, place)

    def merge(self, other: Consensus) -> Consensus:
        place = self.place if self.place == other.place else NOWHERE
        low = min(self[:2], other[:2])
        high = max(self[2:4], other[2:4])
        return Consensus(*low, *high, self.blocking and other.blocking, place)

    def sides(self) -> list[tuple[int, str]]:
        """The two ranks, and what each called."""
        sides = sorted([(self.low_rank, self.low), (self.high_rank, self.high)])
        return [(rank, text.rstrip(b"\0").decode()) for rank, text in sides]


def sign(what: str, blocking: bool, place: bytes) -> bytes:
    return SIGNATURE.pack(shortened(what, TEXT_BYTES).encode("ascii", "replace"), blocking, place)


def in_node(window: SharedWindow, ranks: list[int], signature: bytes) -> Steps:
    """Gives the summary of a node's `ranks`, or None when their signatures are equal, as they nearly always are."""
    notes = window.notes()
    notes[window.rank][: SIGNATURE.size] = signature
    yield window.barrier()
    signatures = [note[: SIGNATURE.size].tobytes() for note in notes]
    if signatures.count(signature) == window.size:
        return None
    return functools.reduce(Consensus.merge, map(Consensus.of, ranks, signatures))


def by_messages(messages: Messages, handle: Any, summary: Consensus) -> Steps:
    """Each round doubles the number of ranks that the summary covers."""
    incoming = bytearray(SUMMARY.size)
    rank = handle.rank
    size = handle.size
    distance = 1
    while distance < size:
        sent = messages.send(handle, SUMMARY.pack(*summary), (rank + distance) % size, TAG)
        yield messages.receive(handle, incoming, (rank - distance) % size, TAG)
        if not sent():
            yield sent
        summary = summary.merge(Consensus(*SUMMARY.unpack(incoming)))
        distance *= 2
    return summary


def from_first_in_node(window: SharedWindow, summary: Consensus) -> Steps:
    """Gives the summary that the node's first rank holds."""
    note = window.notes()[0]
    if window.rank == 0:
        SUMMARY.pack_into(note, 0, *summary)
    yield window.barrier()
    return Consensus(*SUMMARY.unpack_from(note))
