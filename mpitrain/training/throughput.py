"""What the log shows of a step: its epoch, loss, learning rate, tokens, speed and model FLOPs utilization (MFU)."""

from __future__ import annotations

import time

from mpitrain.batch import BatchSize
from mpitrain.console import Console
from mpitrain.cost.workload import Workload
from mpitrain.kernels import Kernels
from mpitrain.run.records import Record

MEASURE_AFTER_SECONDS = 1.0
"""A run that trains for less is not worth the few hundredths of a second that measuring takes."""
SIZES = (512, 1024, 2048)
LONG_ENOUGH_SECONDS = 0.002
REPEATS = 10


def matmul_rate(kernels: Kernels) -> float:
    """The best FLOP/s of this rank's CPU threads on square matrices, which grow until they keep all threads busy."""
    best = 0.0
    for size in SIZES:
        out, x, weight = (kernels.empty(size * size, kernels.dtype).reshape(size, size) for _ in range(3))
        x[:] = weight[:] = 1
        times = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            kernels.matmul(out, x, weight.T)
            times.append(time.perf_counter() - began)
        best = max(best, 2 * size**3 / min(times))
        if min(times) > LONG_ENOUGH_SECONDS:
            break
    return best


class Throughput:
    """Only the rank that speaks uses it, and nothing here communicates.

    MFU counts the FLOPs that the model needs, without recomputation, against `train.peak_teraflops`. Without that
    setting, a CPU is held against its own measured rate, and a GPU against nothing.
    """

    def __init__(self, workload: Workload, peak_teraflops: float, console: Console) -> None:
        self.kernels = workload.kernels
        self.workload = workload
        self.peak = peak_teraflops * 1e12
        self.console = console
        self.seconds = 0.0
        self.has_mfu = not (workload.train and workload.train.samples)
        """A step's rows do not tell the work of sampling, nor what its samples shared."""

    def mfu(self, metrics: Record) -> float:
        flops = self.workload.model_flops(BatchSize(metrics["source_rows"], metrics["target_rows"], metrics["tokens"]))
        return flops / metrics["seconds"] / (self.peak * self.workload.ranks)

    def line(self, metrics: Record) -> str:
        self.seconds += metrics["seconds"]
        if self.has_mfu and not (self.peak or self.kernels.on_device) and self.seconds > MEASURE_AFTER_SECONDS:
            self.peak = matmul_rate(self.kernels)
            self.console.say(
                f"MFU is against {self.peak / 1e9:,.0f} GFLOP/s a rank, measured just now on rank 0's matmuls. "
                "train.peak_teraflops states another rate."
            )
        speed = metrics["tokens"] / metrics["seconds"]
        mfu = f", MFU {self.mfu(metrics):.1%}" if self.has_mfu and self.peak else ""
        scores = "".join(
            f", {name} {metrics[name]:.3f}" for name in ("accuracy", "reward") if metrics.get(name) is not None
        )
        return (
            f"epoch {metrics['epoch']:.2f}, loss {metrics['loss']:.3f}{scores}, lr {metrics['lr']:.3g}, "
            f"{metrics['tokens_seen']:,} tokens seen, {speed:,.0f} tokens/s{mfu}"
        )
