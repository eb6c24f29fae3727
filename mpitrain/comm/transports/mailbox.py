"""Remote access by key, on point-to-point messages.

A post sends a short offer, and the data right behind it. The fetch that matches the offer answers with what
it expected, so both ends learn of a mismatch, and then receives. Inside a node MPI lets the receiver copy the
data by itself, so a fetch does not wait for a poster that is computing. NCCL never carries a transfer:
its ends may come in any order, and NCCL would deadlock on that.
"""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mpitrain.comm import mpi
from mpitrain.comm.buffers import Array, as_bytes, pieces, shape_name, type_name
from mpitrain.comm.errors import CommError
from mpitrain.comm.progress import Ready, Steps, interleave
from mpitrain.comm.selection import CHUNK_BYTES
from mpitrain.comm.transports.memory import HostMemory
from mpitrain.comm.transports.messages import Messages

HEADER_BYTES = 4096
KEY_BYTES = 1024
PIECES_IN_FLIGHT = 32
HEADER = 0  # the tag of offers and aborts; an answer has the first tag of its transfer


class Address(NamedTuple):
    context: str
    peer: int  # in the world
    key: Hashable


class End(NamedTuple):
    """One side of a transfer."""

    address: Address
    array: Array
    memory: HostMemory
    mark: Any
    """Stands for the caller's work on the array."""


class ArrayForm(NamedTuple):
    shape: str
    size: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype}"

    def fits(self, other: "ArrayForm") -> bool:
        """A flat array fits any shape with as many elements."""
        shapes = {self.shape, other.shape} - {str(self.size)}
        return (self.size, self.dtype) == (other.size, other.dtype) and len(shapes) <= 1


class Offer(NamedTuple):
    contents: ArrayForm
    nbytes: int
    piece_bytes: int
    first_tag: int


class Mailbox:
    """One for the process: all communicators share it, under their own contexts."""

    def __init__(self, messages: Messages, world: Any) -> None:
        self.on_abort: Callable[[str, str], None] = lambda context, reason: None
        self.data = world.Dup()
        self._headers = world.Dup()
        self._messages = messages
        self._rank = world.rank
        self._tags = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._tags_used = 0
        self._offers: dict[Address, Offer] = {}
        self._open: set[tuple[str, Address]] = set()
        self._inbox = bytearray(HEADER_BYTES)
        self._listen()
        messages.engine.on_completion = self._read_header

    def post(self, end: End, limit: int) -> Steps:
        peer = end.address.peer
        with self._reserved("posted", end.address):
            length = min(limit, CHUNK_BYTES)
            offer = Offer(_contents(end.array), end.array.nbytes, length, self._tags_used)
            self._tags_used += offer.nbytes // length + 2
            self._write(peer, (end.address.context, self._rank, end.address.key, tuple(offer.contents), *offer[1:]))
            answer = bytearray(HEADER_BYTES)
            answered = self._messages.receive(self._headers, answer, peer, self._tag(offer.first_tag))
            yield from self._move(end, end.memory.send, self._messages.send, offer)
            yield answered
            _compare(end.address.key, self._rank, offer.contents, peer, ArrayForm(*pickle.loads(answer)))

    def fetch(self, end: End) -> Steps:
        address = end.address
        with self._reserved("fetched", address):
            if address not in self._offers:
                yield lambda: address in self._offers
            offer = self._offers.pop(address)
            wanted = _contents(end.array)
            answer = pickle.dumps(tuple(wanted))
            answered = self._messages.send(self._headers, answer, address.peer, self._tag(offer.first_tag))
            if not offer.contents.fits(wanted):  # The data is on its way, and must go somewhere.
                end = End(address, np.empty(offer.nbytes, np.uint8), HostMemory(), mark=None)
            yield from self._move(end, end.memory.receive, self._messages.receive, offer)
            yield answered
            _compare(address.key, address.peer, offer.contents, self._rank, wanted)

    def tell_abort(self, context: str, peer: int, reason: str) -> None:
        self._write(peer, (context, reason.encode()[: HEADER_BYTES - KEY_BYTES].decode(errors="ignore")))

    def close(self) -> None:
        if self._listening:
            self._listening.Cancel()
            self._listening.Wait()

    @contextlib.contextmanager
    def _reserved(self, verb: str, address: Address) -> Iterator[None]:
        if (verb, address) in self._open:
            raise CommError(f"key {address.key!r} was {verb} twice; wait for its first transfer, or use another key")
        self._open.add((verb, address))
        try:
            yield
        finally:
            self._open.discard((verb, address))

    def _tag(self, number: int) -> int:
        return 1 + number % self._tags

    def _move(self, end: End, move: Callable[..., Steps], start: Callable[..., Ready], offer: Offer) -> Steps:
        def through(tag: int) -> Callable[[Any], Ready]:
            return lambda buffer: start(self.data, buffer, end.address.peer, tag)

        yield from end.memory.follow(end.mark)
        parts = pieces(as_bytes(end.array.ravel()), offer.piece_bytes)
        moves = (move(part, through(self._tag(offer.first_tag + index))) for index, part in enumerate(parts))
        yield from next(moves) if len(parts) == 1 else interleave(moves, PIECES_IN_FLIGHT)

    def _write(self, peer: int, contents: tuple) -> None:
        self._messages.send(self._headers, pickle.dumps(contents), peer, HEADER)

    def _listen(self) -> None:
        self._listening = self._headers.Irecv(self._inbox, mpi.ANY_SOURCE, HEADER)
        self._messages.engine.track(self._listening)

    def _read_header(self) -> None:
        if self._listening:
            return
        header = pickle.loads(self._inbox)
        self._listen()
        if len(header) == 2:
            self.on_abort(*header)
        else:
            self._offers[Address(*header[:3])] = Offer(ArrayForm(*header[3]), *header[4:])


def check_key(key: Hashable) -> None:
    try:
        packed = pickle.dumps(key)
        arrives_equal = key in {pickle.loads(packed)}
    except (TypeError, AttributeError, pickle.PickleError):
        arrives_equal = False
    if not arrives_equal:
        raise CommError(f"{key!r} cannot be a key; use strings, numbers and tuples of them")
    if len(packed) > KEY_BYTES:
        raise CommError(f"the key is too long: it takes {len(packed)} bytes, and the limit is {KEY_BYTES}")


def _contents(x: Array) -> ArrayForm:
    return ArrayForm(shape_name(x), x.size, type_name(x.dtype))


def _compare(key: Hashable, poster: int, offered: ArrayForm, fetcher: int, wanted: ArrayForm) -> None:
    if not offered.fits(wanted):
        raise CommError(
            f"the ends of transfer {key!r} disagree: world rank {poster} offers {offered}, "
            f"but world rank {fetcher} expects {wanted}; nothing was written"
        )
