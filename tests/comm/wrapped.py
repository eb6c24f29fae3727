"""mpi4py programs that wrap some of their ranks: `python -m tests.comm.wrapped NAME`. The last rank stays out."""

import os
import sys
import threading
import time

import numpy as np
from mpi4py import MPI

import mpitrain
from mpitrain.comm import CommError, runtime, world, wrap

WORLD = MPI.COMM_WORLD
INSIDE = WORLD.rank < WORLD.size - 1
OWN = WORLD.Split(INSIDE)


def say(line):
    os.write(1, f"{line}\n".encode())


def stuck_in_a_loader(seconds):
    time.sleep(seconds)


def beside_the_program():
    before = sys.excepthook, sys.exit, dict(os.environ)
    if not INSIDE:
        say(f"outsider got {WORLD.recv(source=0)}")
        return
    awaited = OWN.irecv()  # It would take any message of ours that strayed.
    for _ in range(3):
        comm = wrap(OWN)
        comm.all_reduce(x := np.ones(100_000))
        assert comm.on_root(lambda: "root") == "root" and wrap(comm) is comm
    assert threading.active_count() == 3
    assert (sys.excepthook, sys.exit, dict(os.environ)) == before
    OWN.send("own", (OWN.rank + 1) % OWN.size)
    assert awaited.wait() == "own"
    OWN.Free()
    comm.barrier()
    if comm.rank == 0:
        time.sleep(0.5)  # The others are at their exit meanwhile.
        WORLD.send(x[0], WORLD.size - 1)


def trains():
    if INSIDE:
        mpitrain.train(
            comm=OWN,
            data=sys.argv[2],
            out=sys.argv[3],
            preset="tiny",
            steps=1,
            threads=1,
            settings={"train.timeout": 99},
        )
    WORLD.Barrier()


def one_is_late():
    if INSIDE:
        comm = wrap(OWN, timeout=1)
        stuck_in_a_loader(3 * (comm.rank == 1))
        try:
            comm.all_reduce(np.ones(5))
        except CommError as error:
            say(error if comm.rank == 0 else "raised")
    WORLD.Barrier()
    say("went on")


def outsider_works_on():
    """Open MPI 4.1's launcher at times crashes or hangs if a job is aborted while a rank is in MPI_Finalize."""
    time.sleep(0 if INSIDE else 100)


def one_never_comes():
    outsider_works_on()
    comm = wrap(OWN, timeout=1)
    stuck_in_a_loader(100 * (comm.rank == 1))
    comm.barrier()


def one_never_wraps():
    outsider_works_on()
    stuck_in_a_loader(100 * (OWN.rank == 1))
    wrap(OWN, timeout=1)


def one_fails():
    if "mpi4py.run" in sys.modules:  # Otherwise no rank is stuck and none aborts, so the job waits for the outsider.
        outsider_works_on()
    if INSIDE:
        comm = wrap(OWN)
        assert comm.rank != 1, "a fault of the program"
        comm.barrier()


def world_on_some():
    runtime.LEAST_CONTACT_SECONDS = 0
    outsider_works_on()
    world(timeout=1)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
