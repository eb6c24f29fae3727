"""The CPU kernels' machine code for processors that this host is not: AMX by trapping it, and Arm under qemu-user."""

import ctypes
import json
import mmap
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from mpitrain.kernels.cpu import CpuKernels, backend, cache, library
from mpitrain.kernels.cpu.pool import EntryPoint, Pool
from mpitrain.kernels.cpu.tapes import Tapes
from mpitrain.kernels.cpu.target import JOB_SLOTS, SCRATCH, Target

HERE = Path(__file__).parent
NEOVERSE = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+bf16", 4, 32)


def output(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def amx_kernels(folder, threads):
    host = Target.host()
    if not host.triple.startswith("x86_64") or host.matrix_unit:
        pytest.skip("needs an x86 processor without AMX")
    output("gcc", "-O3", "-march=native", "-shared", "-fPIC", HERE / "amx.c", "-o", folder / "amx.so", "-lm")
    unit = ctypes.CDLL(folder / "amx.so")
    unit.begin()
    try:
        target = host._replace(features=f"{host.features},+amx-tile,+amx-bf16".replace("-amx-bf16,", ""), lanes=16)
        yield CpuKernels(threads, target._replace(registers=32), bfloat16=True)
    finally:
        unit.end()
    assert ctypes.c_long.in_dll(unit, "products").value > 0
    assert ctypes.c_long.in_dll(unit, "configured_threads").value == 0


def owner(x):
    return owner(x.base) if isinstance(x.base, np.ndarray) else x


class EmulatedPool(Pool):
    """Copies a call's arrays into memory that the emulator shares, and back."""

    def __init__(self, process, memory, calls, threads):
        self.process, self.memory, self.calls, self.threads = process, memory, calls, threads
        self.job = (ctypes.c_int64 * JOB_SLOTS).from_buffer(memory)
        self.busy, self.tapes, self.signals, self.scratch = threading.Lock(), Tapes(None), None, None
        self.base = self.wait()
        self.scratch_address, self.scratch_size = self.base + mmap.PAGESIZE, 4 * SCRATCH

    def wait(self):
        answer = self.process.stdout.read(8)
        assert answer, f"the emulator ended with status {self.process.wait()}"
        return int.from_bytes(answer, "little")

    def reserve(self, floats):
        assert floats <= self.scratch_size

    def run(self, name, parts, *arguments):
        self.arguments, self.first_slot = arguments, self.calls[name].layout.size // 8 - len(arguments)
        super().run(name, parts, *arguments)

    def put(self, content):
        self.memory.seek(-self.memory.tell() % 64, 1)
        return self.base + self.memory.tell(), self.memory.write(content)

    def launch(self, *_):
        self.memory.seek(mmap.PAGESIZE + 4 * self.threads * self.scratch_size)
        arrays = {slot: x for slot, x in enumerate(self.arguments, self.first_slot) if isinstance(x, np.ndarray)}
        owners = {owner(x).ctypes.data: owner(x).nbytes for x in arrays.values()}
        copies = {start: self.put(ctypes.string_at(start, size)) for start, size in owners.items()}
        for slot, x in arrays.items():
            data = copies[owner(x).ctypes.data][0] + x.ctypes.data - owner(x).ctypes.data
            shape, strides = (self.put(np.int64(sizes).tobytes())[0] for sizes in (x.shape, x.strides))
            self.job[slot] = self.put(bytes(object.__basicsize__) + np.int64([data, x.ndim, shape, strides]).tobytes())[
                0
            ]
        self.process.stdin.write(b".")
        self.wait()
        for start, (copy, size) in copies.items():
            ctypes.memmove(start, ctypes.addressof(self.job) + copy - self.base, size)


@contextmanager
def arm_kernels(folder, threads, bfloat16):
    """In float32 they run on a Neoverse N1, which has nothing for bfloat16."""
    output("qemu-aarch64", "--version")
    content = cache.cached(library.file_name(NEOVERSE), lambda: library.compile_kernels(NEOVERSE))
    header, _, code = content.partition(b"\n")
    (folder / "kernels.o").write_bytes(code)
    program = folder / "kernels"
    output("aarch64-linux-gnu-gcc", "-static", HERE / "arm.c", folder / "kernels.o", "-o", program, "-lm")
    addresses = {line.split()[-1]: line.split()[0] for line in output("aarch64-linux-gnu-nm", program).splitlines()}
    calls = {
        name: EntryPoint(name, int(addresses[f"mpitrain_{name}"], 16), kinds)
        for name, kinds in json.loads(header).items()
    }
    with open(folder / "memory", "w+b") as file:
        file.truncate(1 << 28)
        memory = mmap.mmap(file.fileno(), 0)
    command = ["qemu-aarch64", "-cpu", "max" if bfloat16 else "neoverse-n1", program, folder / "memory"]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        pool = EmulatedPool(process, memory, calls, threads)
        with mock.patch.multiple(backend, Pool=lambda *_: pool, Library=SimpleNamespace(load=lambda _: None)):
            kernels = CpuKernels(threads, NEOVERSE, bfloat16)
        yield kernels
