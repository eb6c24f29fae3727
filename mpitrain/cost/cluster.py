"""The hardware that a step is priced on: a rank's rates, the links, and the places to offload to."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from mpitrain.config.kinds import Amount, Positive, PositiveAmount, Rule
from mpitrain.errors import InputError
from mpitrain.kernels import Kernels, host_kernels
from mpitrain.kernels.work import KernelCall

SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I?B)?|B)?")
Size = Annotated[str, Rule('a size such as "80GB"', lambda value: SIZE.fullmatch(value.strip().upper()))]
Fraction = Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)]
Efficiency = Annotated[float, Rule("above 0 and at most 1", lambda value: 0 < value <= 1)]


def parse_size(text: str) -> int:
    """G and GiB are powers of 1,024, as in Slurm; GB is a power of 1,000."""
    if not (found := SIZE.fullmatch(text.strip().upper())):
        raise InputError(f"{text!r} is not a size; write it like 512M, 16GiB or 80GB")
    number, prefix, ending = found.groups()
    base = 1000 if ending == "B" else 1024
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * base**power)


class KernelRate(NamedTuple):
    """A kernel's seconds for each call, each operation and each byte."""

    call: Amount
    flop: Amount
    byte: Amount


HOST_WORK = {"take": KernelRate(3e-4, 0, 1e-8), "pack": KernelRate(4e-4, 0, 1e-7)}
"""Reading a batch and packing a micro-batch, whose sizes count tokens; assumed, where they were not measured."""


@dataclass(frozen=True, kw_only=True)
class Rank:
    device: Literal["cpu", "cuda"]
    precision: Literal["float64", "float32", "bfloat16", "float16"]
    memory: Size
    teraflops: PositiveAmount
    efficiency: Efficiency = 0.7
    attention_efficiency: Efficiency = 0.3
    memory_gb_per_s: PositiveAmount
    call_microseconds: Amount = 20.0


@dataclass(frozen=True)
class Link:
    gb_per_s: PositiveAmount
    """Each way: inside a node for each rank, and between nodes for the whole node."""
    microseconds: Amount = 10.0
    overlap: Fraction = 0.0
    """How much of a transfer's time can hide behind computing."""
    state_gb_per_s: Amount = 0.0
    """For weights and gradients, if they have a faster path."""


@dataclass(frozen=True)
class Offload:
    """For a whole node. A place without space or a rate is not used."""

    host_memory: Size = "0"
    host_gb_per_s: Amount = 0.0
    disk_space: Size = "0"
    disk_gb_per_s: Amount = 0.0


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str = "a described cluster"
    source: Literal["data sheet", "measured"] = "data sheet"
    nodes: Positive = 1
    ranks_per_node: Positive
    rank: Rank
    inside_node: Link | None = None
    between_nodes: Link | None = None
    offload: Offload = Offload()
    kernels: Mapping[str, KernelRate] = field(default_factory=dict)
    """Measured rates. Any other kernel is priced from `rank`."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def seconds(self, call: KernelCall) -> float:
        rank = self.rank
        if (rate := self.kernels.get(call.kernel) or HOST_WORK.get(call.kernel)) is None:
            efficiency = rank.efficiency if call.kernel == "matmul" else rank.attention_efficiency
            rate = KernelRate(
                rank.call_microseconds / 1e6, 1e-12 / rank.teraflops / efficiency, 1e-9 / rank.memory_gb_per_s
            )
        return rate.call + rate.flop * call.flops + rate.byte * call.nbytes

    def resized(self, nodes: int, ranks_per_node: int) -> "Cluster":
        """A rank keeps its GPU; on CPUs, the ranks divide the node's cores and memory anew."""
        rank, rates, part = self.rank, self.kernels, self.ranks_per_node / ranks_per_node
        if rank.device == "cpu" and part != 1:
            speeds = {"teraflops": rank.teraflops * part, "memory_gb_per_s": rank.memory_gb_per_s * part}
            rank = dataclasses.replace(rank, memory=str(int(parse_size(rank.memory) * part)), **speeds)  # type: ignore[arg-type]
            rates = {
                name: rate if name in HOST_WORK else KernelRate(rate.call, rate.flop / part, rate.byte / part)
                for name, rate in rates.items()
            }
        return dataclasses.replace(self, nodes=nodes, ranks_per_node=ranks_per_node, rank=rank, kernels=rates)

    def with_links(self) -> "Cluster":
        """A link that the ranks need, and that nobody has measured or described, gets a typical rate."""
        inside = Link(25, overlap=0.9) if self.rank.device == "cuda" else Link(min(self.rank.memory_gb_per_s / 4, 8))
        return dataclasses.replace(
            self,
            inside_node=self.inside_node or (inside if self.ranks_per_node > 1 else None),
            between_nodes=self.between_nodes or (Link(12.5, 20, overlap=0.5) if self.nodes > 1 else None),
        )

    def idle_kernels(self) -> Kernels:
        """With the types and sizes of a rank's back end, and no need of its hardware or a compiler."""
        if self.rank.device == "cuda":
            from mpitrain.kernels.cuda.kernels import DeviceKernels

            card: Any = SimpleNamespace(name=self.name, memory_bytes=parse_size(self.rank.memory), empty=np.empty)
            return DeviceKernels(self.rank.precision, card)
        from mpitrain.kernels.cpu import CpuKernels

        if self.rank.precision in ("float32", "bfloat16"):
            return CpuKernels.__new__(CpuKernels)
        return host_kernels(self.rank.precision)
