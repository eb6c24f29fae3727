"""Seeded cases for the contract suite. Every rank draws the same case, and knows every rank's input."""

import itertools
import time

import ml_dtypes
import numpy as np

TYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, np.int16, np.uint8]
REDUCE = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}


class Case:
    def __init__(self, comm, seed, length, put=np.array, get=np.asarray):
        """`put` moves an array to where the collective finds it, and `get` reads it back."""
        self.comm, self.length, self.put, self.get = comm, length, put, get
        self.random = random = np.random.default_rng([seed, length])
        self.dtype = np.dtype(TYPES[random.integers(len(TYPES))])
        self.op = str(random.choice([op for op in REDUCE if op != "mean" or self.dtype.kind not in "iu"]))
        self.root = int(random.integers(comm.size))
        self.in_place = bool(random.integers(2))
        self.wait = bool(random.integers(2, size=comm.size)[comm.rank] if random.integers(3) == 0 else seed % 2)
        self.delay = random.choice([0, 0, 0, 0.002], comm.size)[comm.rank]
        cuts = np.sort(random.choice([0, length, *random.integers(length + 1, size=4)], comm.size - 1))
        self.counts = np.diff([0, *cuts, length]) if random.integers(2) else None
        even = [len(share) for share in np.array_split(np.empty(length, bool), comm.size)]
        edges = np.cumsum([0, *(even if self.counts is None else self.counts)])
        self.shares = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self.share = self.shares[comm.rank]
        # Whole numbers, whose sums are exact in float32 in any order, and are not in 16 bits.
        self.inputs = random.integers(-1000, 1000, (comm.size, length), np.int16).astype(self.dtype)
        self.mine = self.inputs[comm.rank]

    def reduced(self):
        wide = self.inputs.astype(np.float64 if self.dtype.itemsize == 8 else np.float32)
        return REDUCE[self.op](self.inputs if self.dtype.kind in "iu" else wide, axis=0).astype(self.dtype)

    def run(self, name, *arguments, **options):
        time.sleep(self.delay)
        getattr(self.comm, name)(*arguments, wait=self.wait, **options).wait()

    def expect(self, x, expected):
        assert np.array_equal(self.get(x), expected), vars(self)


def all_reduce(case):
    x = case.put(case.mine)
    case.run("all_reduce", x, case.op)
    case.expect(x, case.reduced())


def reduce(case):
    x = case.put(case.mine)
    case.run("reduce", x, case.op, root=case.root)
    case.expect(x, case.reduced() if case.comm.rank == case.root else case.mine)


def broadcast(case):
    x = case.put(case.mine)
    case.run("broadcast", x, root=case.root)
    case.expect(x, case.inputs[case.root])


def all_gather(case):
    out = case.put(case.mine if case.in_place else np.zeros_like(case.mine))
    x = out[case.share] if case.in_place else case.put(case.mine[case.share])
    case.run("all_gather", out, x, counts=case.counts)
    case.expect(out, np.concatenate([row[share] for row, share in zip(case.inputs, case.shares, strict=True)]))


def reduce_scatter(case):
    x, after = case.put(case.mine), case.mine.copy()
    out = x[case.share] if case.in_place else case.put(np.zeros_like(case.mine[case.share]))
    case.run("reduce_scatter", out, x, case.op, counts=case.counts)
    case.expect(out, case.reduced()[case.share])
    if case.in_place:
        after[case.share] = case.reduced()[case.share]
    case.expect(x, after)


def gather(case):
    is_root = case.comm.rank == case.root
    out = case.put(case.mine)
    x = out[case.share] if case.in_place else case.put(case.mine[case.share])
    case.run("gather", out if is_root or case.in_place else None, x, counts=case.counts, root=case.root)
    joined = np.concatenate([row[share] for row, share in zip(case.inputs, case.shares, strict=True)])
    case.expect(out, joined if is_root else case.mine)


def scatter(case):
    x = case.put(case.mine)
    out = x[case.share] if case.in_place else case.put(np.zeros_like(case.mine[case.share]))
    is_root = case.comm.rank == case.root
    case.run("scatter", out, x if is_root else None, counts=case.counts if is_root else None, root=case.root)
    case.expect(out, case.inputs[case.root][case.share])


def uneven_all_to_all(case):
    size, rank = case.comm.size, case.comm.rank
    counts = case.random.integers(case.length // size + 1, size=(size, size))
    counts[case.random.random((size, size)) < 0.4] = 0
    blocks = [np.split(row, np.cumsum(sent))[:-1] for row, sent in zip(case.inputs, counts, strict=True)]
    expected = np.concatenate([sent[rank] for sent in blocks])
    x, out = case.put(np.concatenate(blocks[rank])), case.put(np.zeros_like(expected))
    case.run("all_to_all", out, x, counts[rank], counts[:, rank] if case.in_place else None)
    case.expect(out, expected)


def fused(case):
    arrays = [case.put(case.mine[share]) for share in case.shares]
    other_type = case.put(np.full((2, 3), case.comm.rank, np.float64))
    case.run("all_reduce", [*arrays[:1], other_type, *arrays[1:]], case.op)
    for x, share in zip(arrays, case.shares, strict=True):
        case.expect(x, case.reduced()[share])
    case.expect(other_type, np.full((2, 3), REDUCE[case.op](np.arange(case.comm.size))))


def all_to_all(case):
    size, rank = case.comm.size, case.comm.rank
    blocks = case.inputs[:, : case.length // size * size].reshape(size, size, case.length // size)
    x = case.put(blocks[rank])
    out = x if case.in_place else case.put(np.zeros_like(blocks[rank]))
    case.run("all_to_all", out, x)
    case.expect(out, blocks[:, rank])


def transfer(case):
    comm = case.comm
    x, out = case.put(case.mine), case.put(np.zeros_like(case.mine))
    sent = comm.send(x, to=(comm.rank + case.root) % comm.size, wait=False)
    case.run("receive", out, source=(comm.rank - case.root) % comm.size)
    sent.wait()
    case.expect(out, case.inputs[comm.rank - case.root])


CHECKS = [
    all_reduce,
    reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    gather,
    scatter,
    all_to_all,
    uneven_all_to_all,
    fused,
    transfer,
]
