"""A real GPU, through CuPy."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from cupy.cuda import runtime

from mpitrain.errors import InputError
from mpitrain.kernels.cuda import cublaslt, sources
from mpitrain.kernels.cuda.device import Device, Gemm, Launch
from mpitrain.kernels.interface import Array, Mark

OLDEST = (8, 0)
OUT_OF_MEMORY = 2  # to both the runtime and the driver
UNASKED_SHARED_BYTES = 48 << 10
PINNED_BUFFERS, PINNED_BYTES = 4, 4 << 20


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """CuPy's pool raises MemoryError itself; contexts, modules and graphs take their memory past it."""
    try:
        yield
    except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        if error.status == OUT_OF_MEMORY:
            raise MemoryError(str(error)) from error
        raise


def find_library(name: str) -> str:
    try:
        return load_nvidia_dynamic_lib(name).abs_path
    except (RuntimeError, OSError) as error:
        raise InputError(
            f"--device cuda needs NVIDIA's lib{name} ({str(error).splitlines()[0]}): load your site's CUDA module, "
            "or `pip install 'mpitrain[cuda13]'` (or cuda12), which brings it"
        ) from None


def pinned_buffer() -> np.ndarray:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(PINNED_BYTES), np.uint8, PINNED_BYTES)


class PinnedRing:
    """Uploads fill page-locked buffers in turn, so the host waits only once it is a whole ring ahead."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.buffers = [pinned_buffer() for _ in range(PINNED_BUFFERS)]
        self.emptied = [cupy.cuda.Event(disable_timing=True) for _ in self.buffers]
        self.turn = self.used = 0

    def send(self, address: int, raw: np.ndarray) -> None:
        for start in range(0, len(raw), PINNED_BYTES):
            piece = raw[start : start + PINNED_BYTES]
            if self.used + len(piece) > PINNED_BYTES:
                self.emptied[self.turn].record(self.stream)
                self.turn, self.used = (self.turn + 1) % PINNED_BUFFERS, 0
                self.emptied[self.turn].synchronize()  # returns at once if it was never recorded
            pinned = self.buffers[self.turn][self.used : self.used + len(piece)]
            pinned[:] = piece
            self.used += len(piece) + -len(piece) % 256
            runtime.memcpyAsync(
                address + start, pinned.ctypes.data, len(piece), runtime.memcpyHostToDevice, self.stream.ptr
            )


class CupyDevice(Device):
    @memory_errors()
    def __init__(self, index: int) -> None:
        properties = runtime.getDeviceProperties(index)
        self.name = properties["name"].decode()
        if (capability := (properties["major"], properties["minor"])) < OLDEST:
            raise InputError(
                f"{self.name} has compute capability {capability[0]}.{capability[1]}, and the kernels need 8.0 "
                "(A100) or later: ask for a newer GPU, or use --device cpu"
            )
        self.memory_bytes = properties["totalGlobalMem"]
        self.multiprocessors = properties["multiProcessorCount"]
        self.shared_bytes = properties["sharedMemPerBlockOptin"]
        find_library("nvrtc")
        library = cublaslt.LtLibrary(find_library("cublasLt"))

        cupy.cuda.Device(index).use()
        self.stream = cupy.cuda.get_current_stream()
        if self.stream.ptr in (cupy.cuda.Stream.null.ptr, cupy.cuda.Stream.ptds.ptr):  # else it is another CupyDevice's
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self.stream.use()
        self.transfer_streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        """To the card, and from it."""
        self.ring = PinnedRing(self.stream)
        self.landing = pinned_buffer()
        self.workspace = self.empty(cublaslt.WORKSPACE_BYTES, np.dtype(np.uint8))
        self.multiplier = cublaslt.Multiplier(library, self.stream.ptr, self.address(self.workspace))

    def empty(self, count: int, dtype: np.dtype) -> Array:
        return cupy.empty(count, dtype)

    def trim(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def address(self, x: Array) -> int:
        return x.data.ptr

    def write(self, out: Array, raw: np.ndarray) -> None:
        self.ring.send(out.data.ptr, raw)

    def read(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """A copy to ordinary memory would make the host wait by itself, so small arrays land in a pinned buffer."""
        copies, used = [], 0
        for x in arrays:
            if used + x.nbytes <= PINNED_BYTES:
                values = self.landing[used : used + x.nbytes].view(x.dtype).reshape(x.shape)
                used += x.nbytes + -x.nbytes % 256
            else:
                values = np.empty(x.shape, x.dtype)
            if x.size:
                runtime.memcpyAsync(
                    values.ctypes.data, x.data.ptr, x.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
                )
            copies.append(values)
        self.synchronize()
        return [values if values.flags.owndata else values.copy() for values in copies]

    @memory_errors()
    def pin(self, host: np.ndarray) -> np.ndarray:
        """CuPy's pool of pinned memory would round the size up to a power of two."""

        def unpin(address: int) -> None:
            for stream in self.transfer_streams:
                stream.synchronize()
            runtime.hostUnregister(address)

        if host.size:
            runtime.hostRegister(host.ctypes.data, host.nbytes, 0)
            weakref.finalize(host, unpin, host.ctypes.data).atexit = False
        return host

    def transfer(self, x: Array, pinned: np.ndarray, to_host: bool, after: Mark) -> Mark:
        stream = self.transfer_streams[to_host]
        stream.wait_event(after)
        if to_host:
            runtime.memcpyAsync(pinned.ctypes.data, x.data.ptr, x.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
        else:
            runtime.memcpyAsync(x.data.ptr, pinned.ctypes.data, x.nbytes, runtime.memcpyHostToDevice, stream.ptr)
        return stream.record(cupy.cuda.Event(disable_timing=True))

    def mark(self) -> Mark:
        return self.stream.record(cupy.cuda.Event(disable_timing=True))

    def follow(self, mark: Mark) -> None:
        self.stream.wait_event(mark)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def compile(self, source: str) -> Callable[[str], Launch]:
        """CuPy keeps the result on disk, published by renaming and checked by its hash, so ranks may race."""
        module = cupy.RawModule(code=sources.read("hardware.cuh") + source, options=sources.NVRTC_OPTIONS)

        def find(name: str) -> Launch:
            try:
                with memory_errors():
                    kernel = module.get_function(name)
            except OSError as error:
                raise InputError(
                    f"cannot store compiled kernels ({error}): set CUPY_CACHE_DIR to a folder that has room"
                ) from None
            granted = UNASKED_SHARED_BYTES

            def launch(grid: tuple[int, int], threads: int, shared: int, arguments: Sequence[Any]) -> None:
                nonlocal granted
                if shared > granted:
                    kernel.max_dynamic_shared_size_bytes = granted = shared
                kernel(grid, (threads,), tuple(map(self.encode, arguments)), shared_mem=shared, stream=self.stream)

            return launch

        return find

    def gemm(self, gemm: Gemm, out: int, a: int, b: int, bias: int, add: bool) -> bool:
        return self.multiplier(gemm, out, a, b, bias, add)

    def begin_capture(self) -> None:
        self.stream.begin_capture(runtime.streamCaptureModeRelaxed)  # Other threads may be moving gradients.

    def end_capture(self) -> Callable[[], None]:
        with memory_errors():
            graph = self.stream.end_capture()

        @memory_errors()
        def run() -> None:
            graph.launch(self.stream)

        return run
