"""Jobs that go wrong: `python -m tests.comm.faults NAME`. Rank 1 is the culprit."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

from mpitrain.comm import CommError, loading, runtime, world
from mpitrain.comm.launcher import launch
from mpitrain.comm.supervision import limits
from mpitrain.ending import end_job
from tests.kernels.emulator import emulated_card

RANK = launch().rank


def one_rank_does(fault, others=lambda comm: time.sleep(100), timeout=100):
    comm = world(timeout)
    comm.barrier()
    print(f"fault at {time.time()}", flush=True)
    fault() if comm.rank == 1 else others(comm)


def reduce_gradients(comm):
    comm.all_reduce(np.ones(5, np.float32))


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_with_sentinel():
    for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        os.kill(int(child), signal.SIGKILL)
    freeze()


def stuck_in_a_loader():
    time.sleep(100)


def exception():
    one_rank_does(lambda: 1 / 0)


def exit_3():
    one_rank_does(lambda: sys.exit(3))


def killed():
    one_rank_does(lambda: os.kill(os.getpid(), signal.SIGKILL), reduce_gradients)


def early_return():
    one_rank_does(lambda: None, reduce_gradients)


def disagreement():
    one_rank_does(lambda: world().barrier(), reduce_gradients)


def hang():
    one_rank_does(stuck_in_a_loader, reduce_gradients, timeout=1)


def frozen():
    one_rank_does(freeze, reduce_gradients, timeout=1)


def frozen_inside_busy():
    def work():
        with world().busy("a user's work"):
            freeze()

    one_rank_does(work, reduce_gradients, timeout=1)


def frozen_starting_mpi():
    os.environ["MPITRAIN_TIMEOUT"] = "1"
    if RANK == 1:
        loading.initialize = freeze
    world()


def frozen_before_exit():
    one_rank_does(freeze, lambda _: None, timeout=1)


def lost_before_exit():
    """As when a whole node freezes, sentinel and all."""
    os.environ["MPITRAIN_SLOW_TIMEOUT"] = "1"
    one_rank_does(freeze_with_sentinel, lambda _: None, timeout=0.5)


def frozen_ending_mpi():
    if RANK == 1:
        atexit.register(freeze)  # This runs after the communicator's own handler.
    world(timeout=1)


def never_starts_mpi():
    os.environ["MPITRAIN_SLOW_TIMEOUT"] = "2"
    limits.LEAST_MPI_SECONDS = 0
    stuck_in_a_loader() if RANK == 1 else world()


def bounded_work(work, others):
    os.environ["MPITRAIN_SLOW_TIMEOUT"] = "2"

    def save(_=None):
        with world().busy("saving", bounded=True):
            work()

    one_rank_does(save, others or save, timeout=1)


def bounded_work_stuck_on_all():
    bounded_work(stuck_in_a_loader, others=None)


def bounded_work_holds_the_gil():
    bounded_work(lambda: ctypes.PyDLL(None).sleep(100), reduce_gradients)


def on_nccl(fault):
    """The host has left a collective to its GPU, and blocks as it would in a read-back."""
    card = emulated_card()
    import cupy

    from tests.kernels.emulator.nccl import Nccl

    comm = world(timeout=1)
    cupy.cuda.nccl = Nccl(card)
    with comm.busy("starting NCCL"):
        comm.use_device(stream_ordered=True)
    if RANK == 1:
        fault(cupy)
    comm.all_reduce(cupy.asarray(np.ones(9)))
    time.sleep(100)


def nccl_error():
    on_nccl(lambda cupy: setattr(cupy.cuda.nccl, "async_error", "the link is down"))


def gpu_never_finishes():
    on_nccl(lambda cupy: emulated_card().enqueue(0, lambda: False))


def abort_past_idle_ranks():
    """Not a fault. On 8 ranks, rank 7 hears of rank 0's abort only through two ranks that make no call."""
    comm = world()
    group = comm.split(0)
    comm.barrier()
    began = time.monotonic()
    if comm.rank == 0:
        group.abort("enough")
    if comm.rank < 7:
        time.sleep(4)
        return
    with contextlib.suppress(CommError):
        group.barrier()
    assert time.monotonic() - began < 3.5


def polled_for_ever():
    def poll(comm):
        pending = comm.fetch("activations", np.ones(1), source=1)
        while not pending.done():
            time.sleep(0.01)

    one_rank_does(stuck_in_a_loader, poll, timeout=1)


def deadlock_inside_busy():
    with world().busy("waiting, in fact"):
        one_rank_does(lambda: world().receive(np.ones(1), source=0), reduce_gradients, timeout=1)


def error_on_all():
    one_rank_does(lambda: end_job("stopped", 75), lambda _: end_job("stopped", 75))


def error_on_some():
    one_rank_does(
        lambda: end_job("bad input", 2), lambda comm: end_job("bad input", 2) if comm.rank else comm.barrier()
    )


def error_before_mpi():
    end_job("bad option", 2)


def error_before_mpi_on_one():
    end_job("bad option", 2) if RANK == 1 else world().barrier()


def other_version():
    runtime.__version__ = f"0.{RANK}"
    world()


def busy_then_fine():
    """Not a fault. Work that holds the GIL for longer than both time-outs, and an exit that was caught."""
    os.environ["MPITRAIN_SLOW_TIMEOUT"] = "2.5"
    comm = world(timeout=1)
    if comm.rank == 1:
        with comm.busy("training the vocabulary"):
            ctypes.PyDLL(None).sleep(4)
        time.sleep(0.3)
        try:
            sys.exit(3)
        except SystemExit as caught:
            assert caught.code == 3
    reduce_gradients(comm)


def never_fetched():
    """Not a fault. The ranks end with their posts under way."""
    comm = world()
    comm.post("unwanted", np.ones(400_000), to=1 - comm.rank)


def own_finalize():
    """Not a fault. A program that also uses mpi4py itself."""
    from mpi4py import MPI

    reduce_gradients(world())
    MPI.Finalize()
    time.sleep(0.5)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
