"""Collectives over packed rows, of which each rank may hold another number."""

from __future__ import annotations

from typing import Annotated, Any

from mpitrain.comm import Communicator
from mpitrain.kernels import Float
from mpitrain.kernels.arena import Arena
from mpitrain.parallel.cuda_graphs import BetweenGraphs

Group = Communicator | BetweenGraphs


def all_gather_rows(
    group: Group, x: Annotated[Float, "rows/ranks width"], rows: tuple[int, ...], arena: Arena, dtype: Any = None
) -> Annotated[Float, "rows width"]:
    width = x.shape[1]
    first = sum(rows[: group.rank])
    out = arena.take(sum(rows), width, dtype=dtype)
    own = out[first : first + len(x)]
    arena.kernels.copy(own, x)
    group.all_gather(out, own, counts=[count * width for count in rows])
    return out


def reduce_scatter_rows(
    group: Group, x: Annotated[Float, "rows width"], rows: tuple[int, ...], arena: Arena
) -> Annotated[Float, "rows/ranks width"]:
    width = x.shape[1]
    own = arena.take(rows[group.rank], width)
    group.reduce_scatter(own, x, counts=[count * width for count in rows])
    return own
