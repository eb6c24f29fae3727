"""How a job is laid out over ranks and devices: `[layout]`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from mpitrain.config.kinds import Positive, between
from mpitrain.config.marks import Mark, marked

MOST_RANKS = 1 << 20


@dataclass(frozen=True)
class Layout:
    device: Literal["auto", "cpu", "cuda"] = marked("auto", Mark.UNSEARCHED)
    """Where to compute."""
    precision: Literal["auto", "float64", "float32", "bfloat16", "float16"] = marked("auto", Mark.UNSEARCHED)
    """By default float32 on a CPU and bfloat16 on a GPU."""
    threads: Annotated[int, between(0, 4096)] = marked(0, Mark.UNSEARCHED)
    """Threads of each rank; 0 shares the cores out."""
    tp: Annotated[int, between(1, MOST_RANKS)] = 1
    """Tensor parallelism: ranks that split each layer."""
    sequence_parallel: bool = False
    """With `tp`, also splits the rows between the layers."""
    cp: Annotated[int, between(1, MOST_RANKS)] = 1
    """Context parallelism: ranks that split each sequence."""
    ep: Annotated[int, between(1, MOST_RANKS)] = 1
    """Expert parallelism: data-parallel ranks that share out each layer's experts."""
    pp: Annotated[int, between(1, MOST_RANKS)] = 1
    """Pipeline stages."""
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble"] = "1f1b"
    """The order in which a pipeline runs its micro-batches."""
    interleave: Annotated[int, between(2, 4096)] = 2
    """Chunks of the model on each stage, under the interleaved schedule: Megatron's virtual pipeline stages."""
    cuts: tuple[Positive, ...] = ()
    """The unit at which each chunk after the first starts; by default, chunks of equal cost."""
    micro_batches: Annotated[int, between(0, 65536)] = 0
    """Gradient accumulation, like fairseq's `--update-freq`, but the batch keeps its size; 0 picks what fits."""
    zero: Literal[0, 1, 2, 3] = 0
    """Shards optimizer state (1), gradients too (2) and weights too (3, FSDP) over the data-parallel ranks."""
    zero_group: Annotated[int, between(0, MOST_RANKS)] = 0
    """Hybrid sharding: ZeRO shards over groups of this many ranks, which replicate each other; 0 shards over all."""
    recompute: bool = False
    """Activation checkpointing: keeps only each unit's input, and repeats its forward pass in the backward one."""
    offload: Literal["none", "host", "disk"] = "none"
    """Where master weights and optimizer state live between updates."""
    offload_folder: str = marked("", Mark.UNSEARCHED)
    """For `offload = "disk"`: a folder on a local disk; by default `TMPDIR`."""
    async_save: bool = marked(True, Mark.UNSEARCHED)
    """Saves in the background, from a copy of the optimizer's state, if the memory holds one."""
    tiles: Annotated[int, between(1, 4096)] = 1
    """Parts of the embedding and head, so that ZeRO never gathers them whole."""
    auto: bool = marked(False, Mark.UNSEARCHED)
    """Lets the planner choose (`--layout auto`)."""

    @property
    def chunks(self) -> int:
        """Consecutive runs of units; chunk c lives on stage c % pp."""
        return self.pp * self.interleave if self.schedule == "interleaved" and self.pp > 1 else self.pp
