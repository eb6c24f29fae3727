"""Puts the emulator under `cupy_device.py`, in place of the parts of CuPy and cuBLASLt that need a driver.

Arrays are CuPy's own, over host memory, and descriptors are cuBLASLt's own. Queued work runs only when it is
waited for. The stand-ins follow the libraries' manuals, so this finds slips, not misreadings.
"""

import collections
import ctypes
from types import SimpleNamespace

import cupy
import ml_dtypes
import numpy as np

from mpitrain.kernels.cuda import cublaslt, cupy_device, sources
from mpitrain.kernels.cuda.cublaslt import Code
from mpitrain.kernels.cuda.device import Gemm, MatrixLayout
from tests.kernels.emulator import ALL_MEMORY, Emulator

DTYPES = {0: np.dtype(np.float32), 2: np.dtype(np.float16), 14: np.dtype(ml_dtypes.bfloat16)}


class Stream:
    ptr = 0x57

    def __init__(self):
        self.queue, self.captured, self.done, self.current = collections.deque(), None, 0, False

    def use(self):
        self.current = True

    def submit(self, action):
        (self.queue if self.captured is None else self.captured).append(action)

    def synchronize(self, up_to=float("inf")):
        assert self.captured is None
        while self.queue and self.done < up_to:
            self.done += 1
            self.queue.popleft()()

    def begin_capture(self, mode):
        self.captured = []

    def end_capture(self):
        actions, self.captured = self.captured, None
        return SimpleNamespace(launch=lambda stream: stream.queue.extend(actions))


class Event:
    def __init__(self, disable_timing):
        self.synchronize = lambda: None

    def record(self, stream):
        mark = stream.done + len(stream.queue)
        self.synchronize = lambda: stream.synchronize(mark)


class LtLibrary(cublaslt.LtLibrary):
    def __init__(self, path, gpu):
        super().__init__(path)
        self.real, self.gpu = ctypes.CDLL(path), gpu
        self.stand_in("Create", lambda handle: 0)
        self.stand_in("Matmul", self.matmul)
        self.stand_in("MatmulAlgoGetHeuristic", self.heuristic)

    def stand_in(self, name, function):
        self.functions[name] = ctypes.CFUNCTYPE(ctypes.c_int, *cublaslt.SIGNATURES[name])(function)

    def get(self, kind, handle, attribute, ctype):
        value, size = ctype(), ctypes.c_size_t(ctypes.sizeof(ctype))
        getter = self.real[f"cublasLt{kind}GetAttribute"]
        assert getter(ctypes.c_void_p(handle), attribute, ctypes.byref(value), size, None) == 0
        return value.value

    def columns(self, layout, transposed=0):
        kind = self.get("MatrixLayout", layout, 0, ctypes.c_uint32)
        rows, columns, stride = (self.get("MatrixLayout", layout, field, ctypes.c_int64) for field in (2, 3, 4))
        return MatrixLayout(DTYPES[kind], rows, columns, stride, 1, bool(transposed))

    def heuristic(self, handle, description, a, b, c, d, preference, wanted, results, found):
        found[0] = 1
        return 0

    def matmul(self, handle, description, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        def described(attribute, ctype=ctypes.c_int):
            return self.get("MatmulDesc", description, attribute, ctype)

        alpha, beta = (ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta))
        if (alpha, c, c_layout, rest[-1]) != (1, d, d_layout, Stream.ptr) or beta not in (0, 1):
            return Code.CUBLAS_STATUS_NOT_SUPPORTED
        gemm = Gemm(
            self.columns(d_layout),
            self.columns(a_layout, described(Code.CUBLASLT_MATMUL_DESC_TRANSA)),
            self.columns(b_layout, described(Code.CUBLASLT_MATMUL_DESC_TRANSB)),
            described(Code.CUBLASLT_MATMUL_DESC_EPILOGUE) == Code.CUBLASLT_EPILOGUE_BIAS,
        )
        self.gpu.gemm(gemm, d, a, b, described(Code.CUBLASLT_MATMUL_DESC_BIAS_POINTER, ctypes.c_void_p), beta)
        return 0


def emulate_driver(monkeypatch):
    gpu, stream, allocated = Emulator(), Stream(), []
    gpu.submit = stream.submit

    def empty(count, dtype):
        allocated.append(host := gpu.empty(max(1, count * dtype.itemsize), np.dtype(np.uint8)))
        memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, device_id=0)
        return cupy.ndarray((count,), dtype, cupy.cuda.MemoryPointer(memory, 0))

    def raw_module(code, options):
        find = gpu.compile(code.removeprefix(sources.read("hardware.cuh")))

        def get_function(name):
            kernel = find(name)

            def launch(grid, block, values, shared_mem, stream):
                assert shared_mem <= launch.max_dynamic_shared_size_bytes
                stream.submit(kernel.action(grid, *block, shared_mem, values, [ALL_MEMORY]))

            launch.max_dynamic_shared_size_bytes = 48 << 10
            return launch

        return SimpleNamespace(get_function=get_function)

    def new_stream(non_blocking):
        return stream

    new_stream.null, new_stream.ptds = cupy.cuda.Stream.null, cupy.cuda.Stream.ptds
    properties = {"name": gpu.name.encode(), "major": 8, "minor": 0, "totalGlobalMem": gpu.memory_bytes}
    properties |= {"multiProcessorCount": gpu.multiprocessors, "sharedMemPerBlockOptin": gpu.shared_bytes}
    stand_ins = {
        "empty": empty,
        "RawModule": raw_module,
        "cuda.Device": lambda index: SimpleNamespace(use=lambda: None, pci_bus_id="emulated"),
        "cuda.Event": Event,
        "cuda.Stream": new_stream,
        "cuda.get_current_stream": lambda: stream if stream.current else new_stream.null,
        "cuda.alloc_pinned_memory": bytearray,
        "cuda.runtime.hostRegister": lambda address, size, flags: None,
        "cuda.runtime.hostUnregister": lambda address: None,
        "cuda.runtime.getDeviceCount": lambda: 1,
        "cuda.runtime.getDeviceProperties": lambda index: properties,
        "cuda.runtime.memcpyAsync": lambda to, source, size, kind, on: stream.submit(
            lambda: ctypes.memmove(to, source, size)
        ),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(f"cupy.{name}", value)
    monkeypatch.setattr(cupy_device.cublaslt, "LtLibrary", lambda path: LtLibrary(path, gpu))
    return properties
