"""Compiles the `.cu` files for the host, and runs their kernels with every access checked (`runtime.cpp`)."""

import ctypes
import fcntl
import functools
import hashlib
import itertools
import os
import re
import subprocess
import threading
from pathlib import Path

import numpy as np

from mpitrain.kernels.cuda import sources

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("MPITRAIN_EMULATOR_CACHE", HERE.parents[2] / ".pytest_cache" / "emulator"))
CHECKED = ["-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-fno-builtin-memcpy"]
ALL_MEMORY = (0, 2**63, 2**63, 2**63)
FORMS = {np.int32: "int", np.int64: "long long", np.float32: "float"}
SLOT_BYTES = 256

launching = threading.local()
"""The `arguments` that the back end has just handed to CuPy, and their encoded `values`."""
turns = itertools.count()


class Fault(AssertionError):
    """What would crash on a GPU, or be left to chance."""


def build(source, *flags):
    """Of ranks that want the same library, one compiles it."""
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
    library = CACHE / f"{hashlib.sha256(repr((source, headers, flags)).encode()).hexdigest()[:24]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            compiled, linked = library.with_suffix(".o"), library.with_suffix(".new")
            common = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}", "-w"]
            compiler = ["g++", *common, *flags, "-xc++", "-", "-c", "-o", compiled]
            done = subprocess.run(compiler, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr
            subprocess.run(["g++", "-shared", "-Wl,-Bsymbolic", compiled, "-o", linked], check=True)
            compiled.unlink()
            linked.replace(library)
    return str(library)


@functools.cache
def grid_runner():
    runtime = ctypes.PyDLL(build((HERE / "runtime.cpp").read_text(), "-O3"), ctypes.RTLD_GLOBAL)
    runtime.run_grid.restype = ctypes.c_char_p
    return runtime.run_grid


def kernel_of(source, name):
    source = source.removeprefix(sources.read("hardware.cuh"))
    kernels = re.findall(r"^KERNEL\((.*?)\) (\w+)\(", source, re.MULTILINE)
    exports = "".join(f"EXPORT({each}, {bounds})\n" for bounds, each in kernels)
    grid_runner()
    return Kernel(build(f'#include "hardware.h"\n{source}\n{exports}', *CHECKED), name)


def span(start, x):
    """The memory that a kernel may touch: start, stop, and the stride and width of rows."""
    reach = sum((n - 1) * step for n, step in zip(x.shape, x.strides, strict=True))
    size = x.itemsize + reach if x.size else 0
    if x.ndim == 2 and x.strides[1] == x.itemsize and x.strides[0] > x.shape[1] * x.itemsize:
        return start, start + size, x.strides[0], x.shape[1] * x.itemsize
    return start, start + size, size, size


def arrays_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from arrays_in(argument)
        elif hasattr(argument, "strides") and not isinstance(argument, np.generic):
            yield argument


class Kernel:
    def __init__(self, path, name):
        module = ctypes.PyDLL(path)
        self.name, self.function = name, module[f"call_{name}"]
        self.most_threads = module[f"threads_{name}"]()
        self.static_shared, sizes = (ctypes.c_void_p * 2)(), (ctypes.c_int * 32)()
        module.static_shared(self.static_shared)
        describe = module[f"describe_{name}"]
        describe.restype = ctypes.c_char_p
        types = re.search(r"P = \{(.*)\}", describe(sizes).decode())[1].split(", ")
        self.types = [re.sub(r"const |(?<=\w) int\b", "", each) for each in types]
        self.sizes = sizes[: len(types)]

    def check(self, arguments, values):
        """On a GPU, a wrong type would be read as garbage."""
        if [value.nbytes for value in values] != self.sizes:
            raise Fault(f"{self.name} takes {self.types} of {self.sizes} bytes, not {values}")
        for wanted, argument, value in zip(self.types, arguments, values, strict=True):
            if isinstance(argument, tuple):
                fits = wanted[0].isupper()
            elif type(value) in FORMS:
                fits = wanted == FORMS[type(value)]
            elif argument is None or wanted == "Query*" or self.name == "copy_flat":
                fits = wanted.endswith("*")
            else:
                element = argument.dtype.type.__name__
                fits = wanted == sources.C_TYPES.get(element, element) + "*"
            if not fits:
                raise Fault(f"{self.name} takes {wanted}, not {getattr(argument, 'dtype', type(argument))}")

    def bind(self, grid, threads, shared, pointers):
        """Copies the parameters, as the driver does. The result runs the grid."""
        assert threads % 32 == 0 and threads <= self.most_threads
        self.check(launching.arguments, launching.values)
        spans = [span(x.data.ptr, x) for x in arrays_in(launching.arguments)]
        if self.name == "adamw_ranges":  # It finds its arrays through a table, so only the tests' fences guard them.
            spans = [ALL_MEMORY]
        given = map(ctypes.string_at, (ctypes.c_size_t * len(self.sizes)).from_address(pointers), self.sizes)
        slots = np.frombuffer(b"".join(value.ljust(SLOT_BYTES) for value in given), np.uint8)
        places = slots.ctypes.data + np.arange(0, len(slots), SLOT_BYTES, dtype=np.uint64)
        spans = np.array([*spans, span(slots.ctypes.data, slots), span(places.ctypes.data, places)], np.uint64)
        sizes = (ctypes.c_uint * 4)(*grid, threads, shared)

        def run(slots=slots):
            shape = sizes, self.static_shared, spans.ctypes, len(spans), next(turns) % 2
            if fault := grid_runner()(self.function, places.ctypes, *shape):
                raise Fault(f"{self.name} (emulated): {fault.decode()}")

        return run
