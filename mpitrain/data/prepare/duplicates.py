"""Finds, by their hashes, the records that equal an earlier one, and those that the validation data has."""

import hashlib
from dataclasses import replace

import numpy as np

from mpitrain.batch import offsets_of
from mpitrain.comm import Communicator
from mpitrain.data.prepare.blocks import RecordBlock, Records
from mpitrain.data.prepare.pool import Sharded, WorkerPool

RECORD_BITS = np.uint64(32)
"""A record's place is (its block << RECORD_BITS) + its index in the block."""


class ValidationKeys:
    """Every rank holds 8 bytes for each validation example: a hash of its source, or of its whole text."""

    def __init__(self, pool: WorkerPool, valid: Sharded[RecordBlock]) -> None:
        """Collective."""
        keys = pool.gather(pool.map("checking", valid, lambda block: self._of(Records(block))))
        self._keys = pool.comm.ask_root(lambda: np.unique(np.concatenate([np.empty(0, np.uint64), *keys])))

    @staticmethod
    def _of(records: Records) -> np.ndarray:
        texts = records.texts[:: records.width]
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


def mark_duplicates(pool: WorkerPool, blocks: Sharded[RecordBlock]) -> Sharded[RecordBlock]:
    """Collective. Each rank judges its share of the hashes, which have 128 bits."""
    comm = pool.comm
    own = pool.map("finding duplicates", blocks.zip(pool.indices(blocks.count)), lambda item: _hashes(*item)).own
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
    marked = [
        replace(block, repeats=np.packbits(repeated[edges[at] : edges[at + 1]])) if block.whole else block
        for at, block in enumerate(blocks.own)
    ]
    return Sharded(blocks.count, marked)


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
