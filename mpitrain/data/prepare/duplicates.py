"""Finds, by their hashes, the records that equal an earlier one, and those that the validation data has."""

import hashlib

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.comm import Communicator
from mpitrain.data.formats.prompts import SEPARATOR
from mpitrain.data.prepare.blocks import RecordBlock, Records
from mpitrain.data.prepare.pool import Series, WorkerPool

RECORD_BITS = np.uint64(32)
"""A record's place is (its block << RECORD_BITS) + its index in the block."""


class ValidationKeys:
    """Every rank holds 8 bytes for each validation example: a hash of its source or prompt, or of its whole text."""

    def __init__(self, pool: WorkerPool, valid: Series[RecordBlock]) -> None:
        """Collective."""
        joined = bytearray()
        for keys in pool.map("checking", valid, lambda block: self._of(Records(block))):
            joined += keys.data
        self._keys = pool.comm.ask_root(lambda: np.unique(np.frombuffer(joined, np.uint64)))

    @staticmethod
    def _of(records: Records) -> np.ndarray:
        texts = records.texts[:: records.width]
        if records.block.holds_prompts:
            texts = [text.partition(SEPARATOR)[0] for text in texts]
        joined = b"".join(hashlib.blake2b(text.strip().encode(), digest_size=8).digest() for text in texts)
        return np.frombuffer(joined, np.uint64)

    def drop_from(self, records: Records) -> None:
        if not len(self._keys):
            return
        keys = self._of(records)
        found = self._keys.take(np.searchsorted(self._keys, keys), mode="clip") == keys
        if records.block.whole:
            records.drop("in_validation", found)
        elif found.all() and records.texts[0].strip():  # Its document goes on in other blocks, so it is only emptied.
            records.dropped.add("in_validation", records.example(0))
            records.texts = [""]


def find_duplicates(pool: WorkerPool, blocks: Series[RecordBlock]) -> dict[int, np.ndarray]:
    """Collective. The root gets the `repeats` of each block that has any. Each rank judges its share of the hashes."""
    comm = pool.comm
    own: list[np.ndarray] = []
    pool.run("finding duplicates", blocks.numbered(), lambda item: own.append(_hashes(item[1], item[0])))
    edges = offsets_of([len(rows) for rows in own])
    rows = np.concatenate([np.empty((0, 3), np.uint64), *own])
    own.clear()
    rows = _route(comm, rows)
    with comm.working("finding duplicates"):
        rows = rows[np.lexsort(rows.T[::-1])]
        places = rows[1:, 2][(rows[1:, :2] == rows[:-1, :2]).all(axis=1)]
    found = _route(comm, np.column_stack([places >> RECORD_BITS, places.astype(np.uint32)])).astype(np.int64)
    repeated = np.zeros(edges[-1], bool)
    repeated[edges[found[:, 0] // comm.size] + found[:, 1]] = True
    repeats = {
        block: np.packbits(repeated[edges[block // comm.size] : edges[block // comm.size + 1]])
        for block in np.unique(found[:, 0]).tolist()
    }
    return {block: bits for part in comm.gather_to_root(repeats) or () for block, bits in part.items()}


def _hashes(block: RecordBlock, index: int) -> np.ndarray:
    """Two words of hash and the place of each record, as uint64 [records, 3]."""
    texts = map(str.strip, Records(block).texts if block.whole else [])
    records = zip(*[texts] * len(block.names), strict=True)
    joined = b"".join(hashlib.blake2b("\n".join(one).encode(), digest_size=16).digest() for one in records)
    keys = np.frombuffer(joined, np.uint64).reshape(-1, 2)
    return np.column_stack([keys, (np.uint64(index) << RECORD_BITS) + np.arange(len(keys), dtype=np.uint64)])


def _route(comm: Communicator, rows: np.ndarray) -> np.ndarray:
    """Takes each row to the rank that its first word names, modulo the ranks, in log(ranks) rounds (Bruck, 1997)."""
    distance = 1
    while distance < comm.size:
        to = (comm.rank + distance) % comm.size
        source = (comm.rank - distance) % comm.size
        to_go = ((rows[:, 0] % np.uint64(comm.size)).astype(np.int64) - comm.rank) % comm.size
        leaving = to_go & distance != 0
        outgoing = rows[leaving]
        sends = [comm.send(np.array([len(outgoing)]), to, wait=False), comm.send(outgoing, to, wait=False)]
        count = np.zeros(1, np.int64)
        comm.receive(count, source)
        incoming = np.empty((count[0], rows.shape[1]), np.uint64)
        comm.receive(incoming, source)
        for send in sends:
            send.wait()
        rows = np.concatenate([rows[~leaving], incoming])
        distance *= 2
    return rows
