"""Carries out a call in place on a list of arrays. Short ones travel together in buckets, and long ones as they lie."""

import dataclasses
import itertools
from collections.abc import Iterator

from mpitrain.comm.buffers import Array, address, copy, edges_from, on_device, shares
from mpitrain.comm.errors import CommError
from mpitrain.comm.group import Call
from mpitrain.comm.plans import CallPlan
from mpitrain.comm.progress import Steps
from mpitrain.comm.transports.regions import NOWHERE

BUCKET_BYTES = 4 << 20
ALONE_BYTES = 1 << 20
"""From this length, copying an array twice costs more than a round of its own."""


def check(arrays: list[Array]) -> None:
    if len({x.device.id if on_device(x) else None for x in arrays}) > 1:
        raise CommError("the arrays of a list must all lie on the host, or all on one GPU")
    spans = sorted((address(x), x.nbytes, index) for index, x in enumerate(arrays) if x.size)
    for (start, nbytes, first), (following, _, second) in itertools.pairwise(spans):
        if start + nbytes > following:
            raise CommError(f"arrays {first} and {second} of the list share memory; pass each element once")


def run(call: Call, plans: dict[object, CallPlan], arrays: list[Array], written: bool) -> Steps:
    """`plans` has one for each type."""
    call = dataclasses.replace(call, place=NOWHERE)
    memory = call.memory
    for dtype, plan in plans.items():
        for bucket in _buckets([x.ravel() for x in arrays if x.dtype == dtype]):
            if len(bucket) == 1:
                yield from plan.run(call, bucket[0], bucket[0])
                continue
            edges = edges_from(x.size for x in bucket)
            joined = memory.empty(edges[-1], dtype)
            memory.run(_copy_all, shares(joined, edges), bucket)
            yield from plan.run(call, joined, joined)
            if written:
                memory.run(_copy_all, bucket, shares(joined, edges))


def _buckets(arrays: list[Array]) -> Iterator[list[Array]]:
    bucket: list[Array] = []
    nbytes = 0
    for x in arrays:
        if x.nbytes >= ALONE_BYTES:
            yield [x]
            continue
        bucket.append(x)
        nbytes += x.nbytes
        if nbytes >= BUCKET_BYTES:
            yield bucket
            bucket = []
            nbytes = 0
    if bucket:
        yield bucket


def _copy_all(outs: list[Array], arrays: list[Array]) -> None:
    for out, x in zip(outs, arrays, strict=True):
        copy(out, x)
