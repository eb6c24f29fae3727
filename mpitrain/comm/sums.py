"""Reduces the arrays of a node's ranks, always in their order."""

import numpy as np

from mpitrain.comm.buffers import COMBINE


@np.errstate(all="ignore")
def fold(outs: list[np.ndarray], terms: list[np.ndarray], op: str) -> None:
    """Puts the reduction of `terms` into each of `outs`, which may be among the terms."""
    combine = COMBINE[op]
    total = terms[0]
    for term in terms[1:-1]:
        total = combine(total, term, out=None if total is terms[0] else total)
    combine(total, terms[-1], out=outs[0])
    for out in outs[1:]:
        out[...] = outs[0]
