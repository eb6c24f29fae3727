"""CUDA's runtime and driver, on host memory. The methods in camel case stand for their functions.

Streams are lazy: work runs only once somebody has waited for it, so a missing wait gives wrong values.
"""

import collections
import ctypes
import functools
import itertools
import mmap
import threading
import time
from typing import NamedTuple

import numpy as np

from tests.kernels.emulator.compiler import Fault, kernel_of
from tests.kernels.emulator.counting import MAP_NORESERVE, Counts
from tests.kernels.emulator.elementwise import ElementwiseKernel

OUT_OF_MEMORY, NOT_READY = 2, 600
TO_DEVICE, TO_HOST = 1, 2
MAJOR, MINOR = 75, 76
UNASKED_SHARED_BYTES = 48 << 10
A100_SHARED_BYTES = 163 << 10


class Mark(NamedTuple):
    """A place in a stream."""

    stream: int
    reached: list
    """Empty until then."""


def ignored(*arguments):
    pass


def holds(ranges, address, size):
    return any(start <= address <= start + length - size for start, length in ranges.copy().items())


class Card:
    streamDestroy = eventDestroy = graphDestroy = moduleUnload = _ensure_context = staticmethod(ignored)

    def __init__(self, bus_id):
        self.bus_id = bus_id
        self.present = False
        self.properties = {"name": b"emulated GPU", "major": 8, "minor": 0, "totalGlobalMem": 4 << 30}
        # With few multiprocessors, small inputs already make blocks loop.
        self.properties |= {"multiProcessorCount": 2, "sharedMemPerBlockOptin": A100_SHARED_BYTES}
        self.fault = 0
        """The status of every event."""
        self.crash = None
        """A kernel's fault. No other runs until a wait has raised it."""
        self.counts = Counts()
        self.device_synchronizations = 0
        self.selected = set()
        """The cards that some thread has made its own."""
        self.thread = threading.local()
        self.lock = threading.RLock()
        self.handles = itertools.count(0x1000, 16)
        self.queues = collections.defaultdict(collections.deque)
        """A stream's work: each piece is called until it says that it has finished."""
        self.captures, self.graphs, self.events = {}, {}, {}
        self.pages, self.on_card, self.pinned = {}, {}, {}
        self.sources, self.kernels, self.granted = {}, {}, {}

    def new(self, *_):
        return next(self.handles)

    streamCreateWithPriority = eventCreateWithFlags = new

    # Cards

    def getDeviceCount(self):
        return 4

    def getDevice(self):
        return getattr(self.thread, "index", 0)

    def setDevice(self, index):
        self.thread.index = index
        self.selected.add(index)

    def getDeviceProperties(self, index):
        return self.properties

    def deviceGetAttribute(self, attribute, index):
        return {MAJOR: self.properties["major"], MINOR: self.properties["minor"]}.get(attribute, 1)

    def deviceGetPCIBusId(self, index):
        return self.bus_id

    # Streams

    def enqueue(self, stream, work):
        self.captures.get(stream, self.queues[stream]).append(work)

    def later(self, stream, function, *arguments):
        def work():
            function(*arguments)
            return True

        self.enqueue(stream, work)

    def mark(self, stream):
        self.refuse_in_capture(stream)
        self.later(stream, (reached := []).append, True)
        return Mark(stream, reached)

    def advance(self, mark):
        """Runs the stream up to the mark, or up to work that has to wait."""
        queue = self.queues[mark.stream]
        with self.lock, np.errstate(all="ignore"):
            while not mark.reached:
                if not (work := queue.popleft())():
                    queue.appendleft(work)
                    break
        return bool(mark.reached)

    def finish(self, *marks):
        self.counts.waits += 1
        while not all([self.advance(mark) for mark in marks]):  # noqa: C419  Every stream must have its turn.
            time.sleep(5e-4)
        if crash := self.crash:
            self.crash = None
            raise crash

    def follow(self, stream, mark):
        self.refuse_in_capture(stream)
        self.enqueue(stream, functools.partial(self.advance, mark))

    def eventRecord(self, event, stream):
        self.events[event] = self.mark(stream)

    def eventQuery(self, event):
        self.counts.waits += threading.current_thread().name != "mpitrain-watchdog"
        return self.fault if self.advance(self.events[event]) else NOT_READY

    def eventSynchronize(self, event):
        if event in self.events:
            self.finish(self.events[event])

    def streamWaitEvent(self, stream, event):
        if event in self.events:
            self.follow(stream, self.events[event])

    def streamSynchronize(self, stream):
        self.finish(self.mark(stream))

    def deviceSynchronize(self):
        self.device_synchronizations += 1
        self.finish(*(self.mark(stream) for stream, queue in list(self.queues.items()) if queue))

    # Graphs. As on a GPU, one knows addresses and keeps no array alive.

    def refuse_in_capture(self, stream):
        if stream in self.captures:
            raise Fault("a stream that is being captured was waited for, or made to wait")

    def streamIsCapturing(self, stream):
        return int(stream in self.captures)

    def streamBeginCapture(self, stream):
        self.refuse_in_capture(stream)
        self.captures[stream] = []

    def streamEndCapture(self, stream):
        self.counts.captures += 1
        self.graphs[graph := self.new()] = self.captures.pop(stream)
        return graph

    def graphInstantiate(self, graph):
        return graph

    def graphExecDestroy(self, graph):
        del self.graphs[graph]

    def graphLaunch(self, graph, stream):
        self.refuse_in_capture(stream)
        self.counts.graph_launches += 1
        self.queues[stream].extend(self.graphs[graph])

    # Memory

    def allocate(self, ranges, size):
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.pages[address], ranges[address] = pages, size
        self.spoil(address, size)
        return address

    def spoil(self, address, size):
        ctypes.memset(address, 0xFF, size)  # NaN in every floating type

    def malloc(self, size):
        from cupy_backends.cuda.api.runtime import CUDARuntimeError

        if size + sum(self.on_card.copy().values()) > self.properties["totalGlobalMem"]:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        return self.allocate(self.on_card, size)

    def hostAlloc(self, size, flags):
        return self.allocate(self.pinned, size)

    def free(self, address):
        """The real one waits for the card. Here the work that is queued holds on to the pages."""
        self.on_card.pop(address, None)
        self.pinned.pop(address, None)
        pages = self.pages.pop(address, None)
        for queue in filter(None, list(self.queues.values())):
            queue.append(lambda pages=pages: True)

    freeHost = hostUnregister = free

    def hostRegister(self, address, size, flags):
        self.pinned[address] = size

    def is_on_card(self, address, size=1):
        return holds(self.on_card, address, size)

    def pointerGetMemoryType(self, address):
        return int(holds(self.pinned, address, 1)) or 2 * self.is_on_card(address)

    def memcpyAsync(self, target, source, size, kind, stream):
        """With pageable memory at one end, the host waits."""
        ends = {TO_DEVICE: [target], TO_HOST: [source]}.get(kind, [])
        if not all(self.is_on_card(address, size) for address in ends):
            raise Fault("a copy out of bounds")
        if kind == TO_HOST:
            self.counts.downloaded += size
        is_pageable = bool(ends) and not holds(self.pinned, source if kind == TO_DEVICE else target, size)
        self.later(stream, self.move, target, source, size)
        if is_pageable:
            self.streamSynchronize(stream)

    def move(self, target, source, size):
        ctypes.memmove(target, source, size)

    # Kernels

    def moduleLoadData(self, source):
        self.sources[module := self.new()] = source.decode()
        return module

    def moduleGetFunction(self, module, name):
        load = ElementwiseKernel if name.startswith("cupy_") else kernel_of
        self.kernels[kernel := self.new()] = load(self.sources[module], name)
        return kernel

    def funcSetAttribute(self, kernel, attribute, shared_bytes):
        self.granted[kernel] = shared_bytes

    def launchKernel(self, kernel, blocks_x, blocks_y, blocks_z, threads, threads_y, threads_z, shared, stream, at, _):
        assert 0 < blocks_x < 2**31 and 0 < blocks_y < 2**16 and blocks_z == threads_y == threads_z == 1
        assert shared <= self.granted.get(kernel, UNASKED_SHARED_BYTES) <= self.properties["sharedMemPerBlockOptin"]
        self.launch(stream, self.kernels[kernel].bind((blocks_x, blocks_y), threads, shared, at))

    def launch(self, stream, run):
        self.counts.launches += stream not in self.captures
        self.later(stream, self.run, run)

    def run(self, kernel):
        try:
            self.crash or kernel()
        except Fault as crash:
            self.crash = crash
