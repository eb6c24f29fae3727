"""Chooses this rank's back end: the same kind on every rank."""

from __future__ import annotations

import os

from mpitrain.comm import Communicator
from mpitrain.config import Layout
from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError
from mpitrain.kernels import Kernels, host_kernels
from mpitrain.kernels.cuda import checked_kernels, gpu_count, has_driver
from mpitrain.placement import bind_to_near_cores, choose_gpu, default_threads

UNTRIED = "The CUDA back end has never run on a GPU; its kernels are checked against the reference at each start."


def cuda_kernels(comm: Communicator, precision: str, console: Console) -> Kernels:
    count = gpu_count()
    if count:
        console.say(UNTRIED)
    index, users = choose_gpu(comm, max(count, 1))
    with comm.together(), comm.working("compiling kernels"):
        kernels = checked_kernels("bfloat16" if precision == "auto" else precision, index)
    kernels.memory_bytes = comm.all_reduce_object(kernels.memory_bytes // users, min)  # All ranks size batches alike.
    if comm.all_reduce_object(users, max) > 1:
        console.say("There are fewer GPUs than ranks, so some ranks share one.")
    console.say(comm.use_device(stream_ordered=True, half_sums=True))
    return kernels


def was_allotted_gpus() -> bool:
    """Slurm sets the first to a count, and the others to lists of indices."""
    count = os.environ.get("SLURM_GPUS_ON_NODE") or "0"
    return count != "0" or any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))


def choose_kernels(comm: Communicator, layout: Layout, console: Console) -> Kernels:
    if layout.device == "cuda":
        if layout.precision == "float64":
            raise InputError("float64 runs on the CPU only; leave out --device cuda, or choose another --precision")
        return cuda_kernels(comm, layout.precision, console)
    may_use_gpu = layout.device == "auto" and layout.precision != "float64"
    allotted = layout.device == "auto" and comm.all_reduce_object(was_allotted_gpus(), max)
    if may_use_gpu and (allotted or comm.all_reduce_object(has_driver(), min)):
        try:
            return cuda_kernels(comm, layout.precision, console)
        except MpitrainError as error:
            if allotted:
                raise InputError(f"this job was allotted GPUs, but cannot use them: {error}") from None
            console.say(f"Using the CPU, although there is an NVIDIA driver: {error}")
    elif allotted:
        raise InputError("this job was allotted GPUs, but float64 runs on the CPU only; --device cpu allows that")
    default = default_threads(comm)
    threads = layout.threads or default
    if (numa_nodes := bind_to_near_cores(comm, threads)) > 1 and threads > 1:
        console.say(f"A rank's threads span {numa_nodes} NUMA nodes. With a rank for each, their memory would be near.")
    with comm.working("compiling kernels"):
        return host_kernels("float32" if layout.precision == "auto" else layout.precision, threads)
