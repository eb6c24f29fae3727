"""As much of CuPy as the transports use, on host memory.

Streams are lazy: queued work runs only once somebody has waited for it. A missing wait gives wrong results.
As in CuPy 14, each thread has its own current device and stream, and leaving `with stream` forgets `use`.
"""

import functools
import threading
import time
from collections import deque
from types import SimpleNamespace

import numpy as np

from tests.comm.fake_nccl import Nccl


class Stream:
    def __init__(self, cupy, non_blocking=False):
        self.cupy, self.ptr, self.queue = cupy, len(cupy.streams), deque()
        cupy.streams.append(self)

    def __enter__(self):
        self.cupy.local.stack.append(self)
        self.use()
        return self

    def __exit__(self, *_):
        self.cupy.local.stack.pop()
        [self.cupy.default_stream, *self.cupy.local.stack][-1].use()

    def use(self):
        self.cupy.local.stream = self

    def record(self):
        return Event(self)

    def wait_event(self, event):
        def work():
            while not event.advance():
                yield

        self.queue.append(work())

    def later(self, function):
        def work():
            yield from ()
            function()

        self.queue.append(work())

    def synchronize(self):
        event = self.record()
        while not event.advance():
            time.sleep(1e-4)


class Event:
    def __init__(self, stream):
        self.stream, self.queries, self.ptr, self.happened = stream, 0, self, False
        stream.later(lambda: setattr(self, "happened", True))

    def advance(self):
        """Runs the stream up to here, or up to work that has to wait."""
        queue = self.stream.queue
        with self.stream.cupy.lock, np.errstate(all="ignore"):
            while not self.happened and next(queue[0], "done") == "done":
                queue.popleft()
        return self.happened

    def query(self):
        self.queries += 1
        self.stream.cupy.host_waits += threading.current_thread().name != "mpitrain-watchdog"
        return self.stream.cupy.fault if self.queries > 2 and self.advance() else 600


class Array:
    """NumPy cannot read it and MPI cannot take it, except by its pointer."""

    __cuda_array_interface__ = None

    def __init__(self, cupy, memory):
        self.cupy, self.memory, self.device = cupy, memory, SimpleNamespace(id=cupy.index)
        self.data = SimpleNamespace(ptr=memory.ctypes.data)
        for name in ("dtype", "flags", "itemsize", "nbytes", "shape", "size"):
            setattr(self, name, getattr(memory, name))

    def _later(self, function, *arguments, stream=None):
        plain = [value.memory if isinstance(value, Array) else value for value in arguments]
        (stream or self.cupy.current_stream()).later(lambda: function(*plain))

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion of a device array")

    def __array_ufunc__(self, ufunc, method, *inputs, out):
        assert not any(isinstance(value, np.ndarray) for value in (*inputs, *out))
        self._later(functools.partial(ufunc, out=out[0].memory), *inputs)
        return out[0]

    def __array_function__(self, *_):
        raise TypeError("CuPy's versions of NumPy's functions differ in their details; use the array's methods")

    def __getitem__(self, index):
        return Array(self.cupy, self.memory[index])

    def __setitem__(self, index, value):
        assert not isinstance(value, np.ndarray)
        self._later(functools.partial(np.copyto, casting="unsafe"), self[index], value)

    def reshape(self, shape):
        return Array(self.cupy, self.memory.reshape(shape))

    def ravel(self):
        return self.reshape(-1)

    def view(self, dtype):
        return Array(self.cupy, self.memory.view(dtype))

    def astype(self, dtype):
        result = self.cupy.empty(self.shape, dtype)
        result[...] = self
        return result

    def copy(self):
        return self.astype(self.dtype)

    def get(self, stream=None, out=None, blocking=True):
        out = np.empty_like(self.memory) if out is None else out
        self._later(np.copyto, out, self, stream=stream)
        if blocking:
            (stream or self.cupy.current_stream()).synchronize()
        return out

    def set(self, source, stream):
        self._later(np.copyto, self, source, stream=stream)


class Local(threading.local):
    def __init__(self):
        self.stack, self.stream, self.index = [], None, 0


class FakeCupy:
    def __init__(self, card):
        self.card, self.streams, self.fault = card, [], 0
        self.index, self.selected = 0, set()  # the device of all arrays, and those that have a context
        self.host_waits = self.device_synchronizations = 0
        self.pool = deque(maxlen=32)  # CuPy's pool, too, keeps what is dropped while a kernel has its pointer.
        self.local, self.lock = Local(), threading.RLock()
        self.default_stream = Stream(self)
        self.cuda = SimpleNamespace(
            Device=functools.partial(Device, self),
            Stream=functools.partial(Stream, self),
            get_current_stream=self.current_stream,
            alloc_pinned_memory=lambda nbytes: bytearray(b"\x55" * nbytes),
            nccl=Nccl(lambda stream, work: self.streams[stream].queue.append(work)),
            runtime=SimpleNamespace(eventQuery=Event.query, CUDARuntimeError=RuntimeError),
        )

    def current_stream(self):
        return self.local.stream or self.default_stream

    def empty(self, shape, dtype):
        self.pool.append(memory := np.full(shape, 85, dtype))
        return Array(self, memory)

    def asarray(self, host):
        """Like a kernel's result, it is there only once the current stream has run."""
        result = self.empty(host.shape, host.dtype)
        result.set(host.copy(), self.current_stream())
        return result


class Device:
    def __init__(self, cupy, index=None):
        self.cupy, self.id, self.pci_bus_id = cupy, cupy.local.index if index is None else index, cupy.card

    def use(self):
        self.cupy.local.index = self.id
        self.cupy.selected.add(self.id)

    def __enter__(self):
        self.before = Device(self.cupy)
        self.use()
        return self

    def __exit__(self, *_):
        self.before.use()

    def synchronize(self):
        self.cupy.device_synchronizations += 1
        events = [stream.record() for stream in self.cupy.streams]
        while events := [event for event in events if not event.advance()]:
            time.sleep(1e-4)
