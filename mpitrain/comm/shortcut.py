"""A blocking float32 sum inside a node, taken past the queue and the progress engine.

Those cost a quarter of the time of a bucket of 4 MiB. The rounds in the shared window are the usual ones, so each
rank decides alone whether to come this way, and a wait that is not over at once goes to the engine after all.
"""

import functools
import time

import numpy as np

from mpitrain.comm import agreement
from mpitrain.comm.algorithms import dispatch, fused
from mpitrain.comm.group import Collective, Group
from mpitrain.comm.progress import Pending, Ready, Steps

POLLS = 1000


def try_all_reduce(group: Group, x: np.ndarray, op: str) -> bool:
    """Says whether it has done the call."""
    window = group.window
    if not (window and group.one_node and group.is_idle()) or group.engine.crowded or group.background:
        return False
    place = group.transports.regions.place_of(x)
    if not fused.serves(group, x, op, place):
        return False
    group.check_usable()
    began = time.monotonic()
    waited_before = group.waited_seconds
    group.calls += 1
    what, signature = _signed(x.size, place)
    notes = agreement.show_in_node(window, signature)
    try:
        _wait(group, what, window.barrier())
        summary = agreement.read_in_node(notes, group.ranks_on_node, signature)
        for ready in () if summary else fused.all_reduce(group, x, place):
            _wait(group, what, ready)
    except BaseException as error:
        group.abort(f"{what} failed with {error!r}")
        raise
    if summary:
        call = Collective(group, group.transports.host, "auto")
        group.accept(call, group.calls, summary)
        _drive(group, what, dispatch.all_reduce(call, x, op))
    group.waited_seconds = waited_before + time.monotonic() - began
    return True


@functools.lru_cache(256)
def _signed(count: int, place: bytes) -> tuple[str, bytes]:
    what = f"all_reduce (sum) of {count} float32"
    return what, agreement.sign(what, blocking=True, place=place)


def _wait(group: Group, what: str, ready: Ready) -> None:
    for _ in range(POLLS):
        if ready():
            return
    _drive(group, what, (each for each in [ready]))


def _drive(group: Group, what: str, steps: Steps) -> None:
    group.engine.start(Pending(group, steps, what, group.calls), wait=True)
