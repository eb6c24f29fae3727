"""Saves a file while one rank is held up, or killed, just before one phase of the save.

As a program: python -m tests.storage.faults PATH RANK PHASE
"""

import contextlib
import os
import signal
import sys
from unittest import mock

import numpy as np

from mpitrain import storage
from mpitrain.comm import world
from mpitrain.storage import skeleton, writer

COUNT = 6000
ROOT_PHASES = ["create", "publish"]
PHASES = ["open", "fill", "fill more", "table", "seal", "sync", "close", *ROOT_PHASES]


@contextlib.contextmanager
def interrupted(comm, phase, action):
    def before(name, function):
        def wrapped(*arguments):
            if name == phase:
                action()
            return function(*arguments)

        return wrapped

    @contextlib.contextmanager
    def open_shared(path, real=comm.open_file):
        with before("open", real)(path) as file:
            names = iter(["fill", "fill more", "table", "seal"])
            yield mock.Mock(
                write_all=lambda *runs: before(next(names), file.write_all)(*runs), sync=before("sync", file.sync)
            )
            before("close", lambda: None)()

    with (
        mock.patch.object(comm, "open_file", open_shared),
        mock.patch.object(skeleton, "write", before("create", skeleton.write)),
        mock.patch.object(writer, "publish", before("publish", writer.publish)),
    ):
        yield


def save(comm, path, value):
    share = COUNT // comm.size
    with storage.create(
        path, {"a": ((share * comm.size,), "i4"), "b": ((comm.size,), "i4")}, comm, kind="corpus", version=1
    ) as file:
        file.write_pieces([("a", (), comm.rank * share, np.full(share, value))])
        file.write_pieces([("b", (), comm.rank, [value])])


def value_of(path):
    """What a reader finds now: the one value of a whole file, or None for a partial one."""
    try:
        with storage.open(path) as file:
            file.verify()
            (value,) = {*file.read("a").tolist(), *file.read("b").tolist()}
    except Exception:
        return None
    return value


if __name__ == "__main__":
    everyone = world()
    target, victim, when = sys.argv[1:]
    with interrupted(everyone, everyone.rank == int(victim) and when, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        save(everyone, target, 2)
