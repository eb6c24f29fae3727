"""The ways in which bytes move: MPI messages, a node's shared memory, and a GPU's memory."""

from typing import Any

from mpitrain.comm.buffers import Array, on_device
from mpitrain.comm.progress import ProgressEngine, Ready, at_once
from mpitrain.comm.transports.mailbox import Mailbox
from mpitrain.comm.transports.memory import DeviceMemory, HostMemory
from mpitrain.comm.transports.messages import Messages
from mpitrain.comm.transports.regions import Regions


class Transports:
    """One for the process, which all its groups share."""

    def __init__(self, engine: ProgressEngine, world: Any) -> None:
        self.engine = engine
        self.messages = Messages(engine)
        self.mailbox = Mailbox(self.messages, world)
        self.regions = Regions()
        self.host = HostMemory()
        self.devices: dict[int, DeviceMemory] = {}
        self.nccl_ranks: tuple[frozenset[int], ...] = ()
        """Sets of world ranks among which NCCL passed its check."""
        self.last_on_nccl: Ready = at_once

    def memory_of(self, x: Array) -> HostMemory:
        return self.device(x.device.id) if x is not None and on_device(x) else self.host

    def device(self, index: int) -> DeviceMemory:
        if index not in self.devices:
            self.devices[index] = DeviceMemory(index)
            self.engine.select_gpu = self.devices[index].select
        return self.devices[index]
