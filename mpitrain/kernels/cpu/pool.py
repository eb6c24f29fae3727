"""Calls kernels, on this thread alone or on a pool of them. `native/threads.py` is the other side."""

import ctypes
import struct
import threading
import weakref
from functools import partial
from typing import Any

import numpy as np

from mpitrain.kernels.cpu.library import Library
from mpitrain.kernels.cpu.tapes import Tapes
from mpitrain.kernels.cpu.target import JOB_SLOTS, SCRATCH

OPERANDS = {"matmul": (1, 2), "matmul_by_depth": (2, 3)}
"""The only arguments that may be transposed."""


class EntryPoint:
    """Lays a kernel's arguments out in 8-byte slots. An array goes as its object's address, None as 0."""

    def __init__(self, name: str, address: int, signature: list[str]) -> None:
        self.name, self.address = name, address
        self.arrays = [(i, np.dtype(kind[0]), int(kind[1])) for i, kind in enumerate(signature) if kind[1:]]
        self.layout = struct.Struct("5Q" + "".join("Q" if kind[1:] else kind for kind in signature))

    def slots(self, arguments: tuple[Any, ...]) -> list[Any]:
        slots = list(arguments)
        for i, dtype, dimensions in self.arrays:
            x = slots[i]
            if x is None:
                slots[i] = 0
            elif not isinstance(x, np.ndarray) or x.dtype != dtype or x.ndim != dimensions:
                raise TypeError(f"{self.name}: argument {i} must be a {dimensions}-d {dtype} array, not {x!r}")
            elif x.strides[-1] != dtype.itemsize and x.size and x.shape[-1] > 1 and not self.flipped(i, x):
                raise ValueError(f"{self.name}: argument {i} has gaps in its rows (strides {x.strides})")
            else:
                slots[i] = id(x)
        return slots

    def flipped(self, i: int, x: np.ndarray) -> bool:
        return i in OPERANDS.get(self.name, ()) and (x.strides[0] == x.itemsize or len(x) == 1)


class Pool:
    """Workers wait and work in native code, so a call costs microseconds and never needs the GIL."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library, self.threads = library, threads
        self.calls = {
            name: EntryPoint(name, library.address(name), kinds) for name, kinds in library.signatures.items()
        }
        self.job = (ctypes.c_int64 * JOB_SLOTS)()
        self.busy = threading.Lock()
        self.scratch_size = 0
        self.reserve(SCRATCH)
        self.signals = (ctypes.c_void_p * (2 * threads))(*(new_signal() for _ in range(2 * threads)))
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self.launch, serve = entry(library.address("launch")), entry(library.address("serve"))
        each = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(library.address("launch_each"))
        self.tapes = Tapes(partial(run_jobs, each, self.job, self.signals, self.busy))
        workers = [
            threading.Thread(target=serve, args=(self.job, self.signals, part), name="kernels", daemon=True)
            for part in range(1, threads)
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, dismiss, workers, self.job, self.signals, self.busy, library)

    def reserve(self, floats: int) -> None:
        """Gives each thread this much scratch memory, or more."""
        if floats > self.scratch_size:
            with self.busy:
                self.scratch_size = -(-floats // SCRATCH) * SCRATCH
                self.scratch = np.empty(self.threads * self.scratch_size + 16, np.float32)
                self.scratch_address = self.scratch.ctypes.data + -self.scratch.ctypes.data % 64

    def run(self, name: str, parts: int, *arguments: Any) -> None:
        call, workers = self.calls[name], min(parts, self.threads)
        with self.busy:
            header = call.address, parts, workers, self.scratch_address, self.scratch_size
            call.layout.pack_into(self.job, 0, *header, *call.slots(arguments))
            if tape := self.tapes.recording:
                tape.add_job(name, bytes(self.job), (arguments, self.scratch))
            self.launch(self.job, self.signals, workers)


def run_jobs(launch_each: Any, job: Any, signals: Any, busy: Any, jobs: bytes) -> None:
    with busy:
        launch_each(job, signals, jobs, len(jobs) // ctypes.sizeof(job))


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def new_signal() -> int:
    """One of Python's own locks, held: they are portable semaphores, and work without the GIL."""
    signal = python_function("PyThread_allocate_lock", ctypes.c_void_p)()
    python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(signal, 0)
    return signal


def dismiss(workers: list[threading.Thread], job: Any, signals: Any, busy: Any, _code: Library) -> None:
    """Ends the workers before the code that they run is unloaded."""
    with busy:
        job[0] = 0
        for part, worker in enumerate(workers, 1):
            python_function("PyThread_release_lock", None, ctypes.c_void_p)(signals[2 * part])
            worker.join()
