"""Runs pytest on the real CuPy, over a CUDA runtime on host memory: `mpiexec -n 2 python -m tests.comm.cardless ...`.

CuPy's arrays, pools, streams and checks are its own. Its modules reach the runtime through capsules, which are pointed
here before they load, and for good: hence a process of its own. Work on a stream runs only once somebody has waited
for it, so a missing wait gives wrong values. The few elementwise kernels of the transports are carried out by NumPy.
"""

import atexit
import collections
import ctypes
import functools
import itertools
import os
import re
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest

NOT_READY = 600
C_TYPES = {"int": ctypes.c_int, "unsigned int": ctypes.c_uint, "PyObject *": ctypes.py_object}
ELEMENTS = {
    "bool": "?", "signed char": "b", "unsigned char": "B", "short": "h", "unsigned short": "H", "int": "i",
    "unsigned int": "I", "long long": "l", "unsigned long long": "L", "float16": "e", "float": "f", "double": "d",
    "bfloat16": ml_dtypes.bfloat16, "thrust::complex<float>": "F", "thrust::complex<double>": "D",
}  # fmt: skip
KERNELS = {"copy": lambda x: x, "add": np.add, "maximum": np.maximum, "minimum": np.minimum, "true_divide": np.divide}


class Card:
    """The methods in camel case stand for the runtime's and the driver's functions."""

    def __init__(self, bus_id):
        self.bus_id = bus_id
        self.queues = collections.defaultdict(collections.deque)
        self.events = {}
        """The stream of each that has been recorded, and a list that is empty until it has happened."""
        self.memory = {}
        self.source = ""
        self.kernels = {}
        self.lock = threading.RLock()
        self.handles = itertools.count(0x1000, 16)

    def enqueue(self, stream, work):
        self.queues[stream].append(work)

    def later(self, stream, function, *arguments):
        def work():
            yield from ()
            function(*arguments)

        self.enqueue(stream, work())

    def mark(self, stream):
        self.later(stream, (happened := []).append, True)
        return stream, happened

    def advance(self, stream, happened):
        queue = self.queues[stream]
        with self.lock, np.errstate(all="ignore"):
            while not happened and next(queue[0], "done") == "done":
                queue.popleft()
        return bool(happened)

    def finish(self, *marks):
        while not all([self.advance(*mark) for mark in marks]):  # noqa: C419  Every stream must have its turn.
            time.sleep(1e-4)

    def new(self, *_):
        return next(self.handles)

    def malloc(self, nbytes, *_):
        """It is never returned, since CuPy's pools keep what they have been given."""
        memory = np.full(nbytes + 512, 0x55, np.uint8)
        self.memory[memory.ctypes.data] = memory
        return -(-memory.ctypes.data // 512) * 512

    def memcpyAsync(self, target, source, nbytes, kind, stream):
        if not self.pointerGetMemoryType(source):  # CUDA stages pageable memory before it returns.
            source = ctypes.string_at(source, nbytes)
        self.later(stream, ctypes.memmove, target, source, nbytes)

    def pointerGetMemoryType(self, address):
        return int(any(0 <= address - start < memory.size for start, memory in self.memory.copy().items()))

    def eventRecord(self, event, stream):
        self.events[event] = self.mark(stream)

    def eventQuery(self, event):
        return 0 if self.advance(*self.events[event]) else NOT_READY

    def eventSynchronize(self, event):
        self.finish(self.events[event])

    def streamWaitEvent(self, stream, event):
        self.enqueue(stream, iter(functools.partial(self.advance, *self.events[event]), True))

    def streamSynchronize(self, stream):
        self.finish(self.mark(stream))

    def deviceSynchronize(self):
        self.finish(*map(self.mark, list(self.queues)))

    def moduleGetFunction(self, module, name):
        parameters = re.search(rf"void {name}\((.*?)\) ?{{", self.source)[1]
        self.kernels[handle := self.new()] = KERNELS[name.removeprefix("cupy_").partition("__")[0]], parameters
        return handle

    def launchKernel(self, handle, *configuration):
        """An elementwise kernel takes its inputs, its output and an indexer."""
        function, parameters = self.kernels[handle]
        stream, pointers, _ = configuration[-3:]
        declared = re.findall(r"(?:const )?(?:CArray<(.+?), (\d+),[^>]*>|([\w ]+?)) _?\w+, ", parameters)
        addresses = (ctypes.c_size_t * len(declared)).from_address(pointers)
        *inputs, out = map(_argument, declared, addresses)
        self.later(stream, lambda: np.copyto(out, function(*inputs), casting="unsafe"))


def _at(address, nbytes):
    return (ctypes.c_char * nbytes).from_address(address)


def _argument(declaration, address):
    element, ndim, scalar = declaration
    dtype = np.dtype(ELEMENTS[element or scalar])
    if scalar:
        return np.frombuffer(_at(address, dtype.itemsize), dtype)[0]
    data, _, *layout = np.frombuffer(_at(address, 16 + 16 * int(ndim)), np.int64).tolist()
    shape, strides = layout[: int(ndim)], layout[int(ndim) :]
    extent = dtype.itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, _at(data, extent), 0, strides)


def _redirect(module, name, function, kept):
    capsule = module.__pyx_capi__[name]
    declared = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    result, _, listed = declared.decode().removesuffix(")").partition("(")
    words = [word for word in listed.split(", ") if word != "void"]
    count = len(list(itertools.takewhile(lambda word: "skip_dispatch" not in word, words)))
    types = [C_TYPES.get(word.strip(), ctypes.c_size_t) for word in [result, *words]]
    kept.append(ctypes.PYFUNCTYPE(*types)(lambda *arguments: function(*arguments[:count])))
    point = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    point(capsule, ctypes.cast(kept[-1], ctypes.c_void_p))
    setattr(module, name, function)


def install(card):
    from cupy_backends.cuda.api import driver, runtime

    answers = {
        "getDevice": 0,
        "getDeviceCount": 1,
        "streamIsCapturing": 0,
        "deviceGetAttribute": 9,
        "deviceGetPCIBusId": card.bus_id,
    }
    idle = ["setDevice", "_ensure_context", "free", "freeHost", "streamDestroy", "eventDestroy", "moduleUnload"]
    functions = {name: lambda *_, answer=answer: answer for name, answer in (answers | dict.fromkeys(idle)).items()}
    functions |= dict.fromkeys(["streamCreateWithPriority", "eventCreateWithFlags", "moduleLoadData"], card.new)
    functions |= {name: getattr(card, name) for name in vars(Card) if re.fullmatch(r"[a-z]+[A-Z]\w+", name)}
    functions |= {"malloc": card.malloc, "hostAlloc": card.malloc}
    card.callbacks = []
    for name, function in functions.items():
        _redirect(runtime if name in runtime.__pyx_capi__ else driver, name, function, card.callbacks)

    import cupy

    def note_source(source, *_, **__):
        card.source = source
        (module := cupy.cuda.function.Module()).load(b"not compiled")
        return module

    cupy.cuda.compiler._compile_module_with_cache = note_source
    return cupy


class RealCupy:
    """Takes the place of the fixture that gives the stand-in."""

    __name__ = "cardless"

    def __init__(self):
        from mpitrain.comm import launcher

        self.card = Card(f"card {launcher.launch().rank}")
        self.cupy = install(self.card)

    @pytest.fixture
    def real_cupy(self, monkeypatch):
        from tests.comm.fake_nccl import Nccl

        monkeypatch.setattr(self.cupy.cuda, "nccl", Nccl(self.card.enqueue), raising=False)
        yield self.cupy
        self.cupy.cuda.Stream.null.use()


if __name__ == "__main__":
    status = pytest.main(sys.argv[1:], plugins=[RealCupy()])
    atexit._run_exitfuncs()
    sys.modules["mpi4py.MPI"].Finalize()
    sys.stdout.flush()
    os._exit(status)  # CuPy's destructors would call functions that Python has already dropped.
