"""Runs one job on several threads. Worker i starts on signal 2 i, and gives signal 2 i + 1 when done."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils

from mpitrain.kernels.cpu.native.arrays import BYTES, Row
from mpitrain.kernels.cpu.native.simd import I32, TARGET, Code, call, define, function, inline
from mpitrain.kernels.cpu.target import JOB_SLOTS

JOB, SIGNALS = types.CPointer(types.int64), types.CPointer(types.voidptr)
SPINS, SPINS_A_YIELD = 30_000, 5000
"""About a millisecond: enough to bridge the Python between two kernels without going to sleep."""
FLUSH_DENORMALS = 0x8040

acquire: Any = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.voidptr, types.int32))
give: Any = types.ExternalFunction("PyThread_release_lock", types.void(types.voidptr))
yield_core: Any = types.ExternalFunction("sched_yield", types.int32())


class Thread(NamedTuple):
    """One part of a call. A worker may run several in turn, so none may wait for another."""

    id: int
    pool_size: int
    scratch: Row


@inline
def ceiling(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


@inline
def round_up(count: int, unit: int) -> int:
    return ceiling(count, unit) * unit


@function
def split(count: int, part: int, parts: int, unit: int) -> tuple[int, int]:
    """An even part of range(count), cut at multiples of `unit`."""
    units = ceiling(count, unit)
    return min(units * part // parts * unit, count), min(units * (part + 1) // parts * unit, count)


@inline
def own_range(thread: Thread, count: int) -> range:
    return range(count * thread.id // thread.pool_size, count * (thread.id + 1) // thread.pool_size)


@define(types.none, JOB, types.int64)
def work(builder: Code, job: Code, part: Code) -> None:
    """Calls the job's entry. On x86, denormals count as zero meanwhile: each would cost some 150 cycles."""
    kind = ir.FunctionType(ir.VoidType(), [job.type, part.type])
    entry = builder.inttoptr(builder.load(job), kind.as_pointer())
    if not TARGET.triple.startswith("x86"):
        builder.call(entry, [job, part])
        return
    saved, changed = (cgutils.alloca_once(builder, I32) for _ in range(2))
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(saved, BYTES))
    builder.store(builder.or_(builder.load(saved), I32(FLUSH_DENORMALS)), changed)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(changed, BYTES))
    builder.call(entry, [job, part])
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(saved, BYTES))


@function
def work_on_share(job: Any, worker: int) -> None:
    parts, workers = job[1], job[2]
    for part in range(ceiling(worker * parts, workers), ceiling((worker + 1) * parts, workers)):
        work(job, part)


@function
def wait(signal: Any) -> None:
    for spin in range(1, SPINS):
        if acquire(signal, 0):
            return
        if spin % SPINS_A_YIELD == 0:
            yield_core()  # the thread that we wait for may need this core
    acquire(signal, 1)


@function
def run_on_workers(job: Any, signals: Any, workers: int) -> None:
    for worker in range(1, workers):
        give(signals[2 * worker])
    work_on_share(job, 0)
    for worker in range(1, workers):
        if acquire(signals[2 * worker], 0):  # It has not begun: it sleeps, or waits for a core, perhaps for this one.
            work_on_share(job, worker)
        else:
            wait(signals[2 * worker + 1])


@cfunc(types.void(JOB, SIGNALS, types.int64))
def launch(job: Any, signals: Any, workers: int) -> None:
    run_on_workers(job, signals, workers)


@cfunc(types.void(JOB, SIGNALS, JOB, types.int64))
def launch_each(job: Any, signals: Any, jobs: Any, count: int) -> None:
    for number in range(count):
        for slot in range(JOB_SLOTS):
            job[slot] = jobs[number * JOB_SLOTS + slot]
        run_on_workers(job, signals, job[2])


@cfunc(types.void(JOB, SIGNALS, types.int64))
def serve(job: Any, signals: Any, worker: int) -> None:
    """Until a job has no entry."""
    wait(signals[2 * worker])
    while job[0]:
        work_on_share(job, worker)
        give(signals[2 * worker + 1])
        wait(signals[2 * worker])
