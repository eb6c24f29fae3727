"""An emulated GPU: the CUDA back end's own sources and launch code, run on the host.

It checks logic, indexing, barriers and launch geometry. It says nothing of speed, the driver, CuPy or cuBLASLt.
"""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from mpitrain.kernels.cuda.device import Device
from mpitrain.kernels.cuda.kernels import DeviceKernels
from mpitrain.kernels.cuda.sources import C_TYPES

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / ".pytest_cache" / "emulator"
CHECKED = ["-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-fno-builtin-memcpy"]
ALL_MEMORY = (0, 2**63, 2**63, 2**63)
FORMS = {np.int32: "int", np.int64: "long long", np.float32: "float"}


class Fault(AssertionError):
    """What would crash on a GPU, or be left to chance."""


def build(source, *flags):
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
    library = CACHE / f"{hashlib.sha256(repr((source, headers, flags)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            common = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}", "-w"]
            compiler = ["g++", *common, *flags, "-xc++", "-", "-c", "-o", f"{folder}/o"]
            done = subprocess.run(compiler, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr
            subprocess.run(["g++", "-shared", "-Wl,-Bsymbolic", f"{folder}/o", "-o", f"{folder}/so"], check=True)
            os.replace(f"{folder}/so", library)
    return str(library)


def view(address, matrix):
    """What BLAS would find at an address."""
    assert matrix.stride >= matrix.rows and address % matrix.alignment == 0
    size = matrix.dtype.itemsize
    memory = (ctypes.c_char * (size * (matrix.stride * (matrix.columns - 1) + matrix.rows))).from_address(address)
    stored = np.ndarray((matrix.rows, matrix.columns), matrix.dtype, memory, strides=(size, size * matrix.stride))
    return stored.T if matrix.transposed else stored


def span(x):
    """The memory that a kernel may touch: start, stop, and the stride and width of rows."""
    reach = sum((n - 1) * step for n, step in zip(x.shape, x.strides, strict=True))
    start, size = x.ctypes.data, x.itemsize + reach if x.size else 0
    if x.ndim == 2 and x.strides[1] == x.itemsize and x.strides[0] > x.shape[1] * x.itemsize:
        return start, start + size, x.strides[0], x.shape[1] * x.itemsize
    return start, start + size, size, size


def arrays_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from arrays_in(argument)
        elif hasattr(argument, "strides") and not isinstance(argument, np.generic):
            yield argument


class Emulator(Device):
    name = "emulated GPU"
    memory_bytes = 1 << 30
    multiprocessors = 2  # few, so that small inputs already make blocks loop
    shared_bytes = 163 << 10

    def __init__(self):
        if not shutil.which("g++"):
            pytest.skip("the emulated GPU needs g++")
        self.runtime = ctypes.PyDLL(build((HERE / "runtime.cpp").read_text(), "-O3"), ctypes.RTLD_GLOBAL)
        self.runtime.run_grid.restype = ctypes.c_char_p
        self.reverse = False
        self.recorded = None

    def empty(self, count, dtype):
        size = count * dtype.itemsize
        if size > self.memory_bytes:
            raise MemoryError(f"{size} bytes")
        raw = np.full(size + 256, 0xFF, np.uint8)  # NaN in every floating type
        start = -raw.ctypes.data % 256
        return raw[start : start + size].view(dtype)

    def address(self, x):
        return x.ctypes.data

    def write(self, out, raw):
        ctypes.memmove(self.address(out), raw.ctypes.data, len(raw))

    def read(self, arrays):
        return [x.copy() for x in arrays]

    def transfer(self, x, pinned, to_host):
        ends = pinned.ctypes.data, self.address(x)
        self.submit(lambda: ctypes.memmove(*(ends if to_host else ends[::-1]), pinned.nbytes))

    def synchronize(self):
        pass

    def submit(self, action):
        """Like a graph's, a recorded action knows addresses and keeps no array alive."""
        self.enqueue(action) if self.recorded is None else self.recorded.append(action)

    def enqueue(self, action):
        action()

    def begin_capture(self):
        self.recorded = []

    def end_capture(self):
        actions, self.recorded = self.recorded, None
        return lambda: [self.enqueue(action) for action in actions]

    def gemm(self, gemm, out, a, b, bias, add):
        def action():
            result = view(a, gemm.a).astype(np.float32) @ view(b, gemm.b).astype(np.float32)
            if gemm.biased:
                assert bias % 16 == 0
                result += view(bias, gemm.out._replace(columns=1, alignment=16)).astype(np.float32)
            target = view(out, gemm.out)
            target[...] = result + target.astype(np.float32) if add else result

        self.submit(np.errstate(all="ignore")(action))
        return True

    def compile(self, source):
        kernels = re.findall(r"^KERNEL\((.*?)\) (\w+)\(", source, re.MULTILINE)
        exports = "".join(f"EXPORT({name}, {bounds})\n" for bounds, name in kernels)
        path = build(f'#include "hardware.h"\n{source}\n{exports}', *CHECKED)
        return lambda name: Kernel(self, path, name)


class Kernel:
    def __init__(self, device, path, name):
        module = ctypes.PyDLL(path)
        self.device, self.name, self.function = device, name, module[f"call_{name}"]
        self.most_threads = module[f"threads_{name}"]()
        self.static_shared, sizes = (ctypes.c_void_p * 2)(), (ctypes.c_int * 32)()
        module.static_shared(self.static_shared)
        describe = module[f"describe_{name}"]
        describe.restype = ctypes.c_char_p
        self.types = re.search(r"P = \{(.*)\}", describe(sizes).decode())[1].split(", ")
        self.sizes = sizes[: len(self.types)]

    def check(self, arguments, values):
        """On a GPU, a wrong type would be read as garbage."""
        if [value.nbytes for value in values] != self.sizes:
            raise Fault(f"{self.name} takes {self.types} of {self.sizes} bytes, not {values}")
        for wanted, argument, value in zip(self.types, arguments, values, strict=True):
            wanted = re.sub(r"const |(?<=\w) int\b", "", wanted)
            if isinstance(argument, tuple):
                fits = wanted[0].isupper()
            elif type(value) in FORMS:
                fits = wanted == FORMS[type(value)]
            elif argument is None or wanted == "Query*" or self.name == "copy_flat":
                fits = wanted.endswith("*")
            else:
                fits = wanted == C_TYPES.get(argument.dtype.name, argument.dtype.name) + "*"
            if not fits:
                raise Fault(f"{self.name} takes {wanted}, not {getattr(argument, 'dtype', type(argument))}")

    def __call__(self, grid, threads, shared, arguments):
        values = [self.device.encode(argument) for argument in arguments]
        self.check(arguments, values)
        spans = [span(x) for x in arrays_in(arguments)]
        if self.name == "adamw_ranges":  # It finds its arrays through a table, so only the tests' fences guard them.
            spans = [ALL_MEMORY]
        self.device.submit(self.action(grid, threads, shared, values, spans))

    def action(self, grid, threads, shared, values, spans):
        device = self.device
        assert threads % 32 == 0 and threads <= self.most_threads and shared <= device.shared_bytes
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16
        assert [value.nbytes for value in values] == self.sizes
        raw = b"".join(value.tobytes().ljust(256) for value in values)
        slots = np.frombuffer(raw, np.uint8).reshape(-1, 256)
        pointers = np.array([slot.ctypes.data for slot in slots], np.uint64)
        spans = np.array([*spans, span(slots), span(pointers)], np.uint64)
        sizes = (ctypes.c_uint * 4)(*grid, threads, shared)

        def action(slots=slots):
            device.reverse = not device.reverse
            shape = sizes, self.static_shared, spans.ctypes, len(spans), device.reverse
            if fault := device.runtime.run_grid(self.function, pointers.ctypes, *shape):
                raise Fault(f"{self.name} (emulated): {fault.decode()}")

        return action


def emulated_kernels(precision):
    return DeviceKernels(precision, Emulator())
