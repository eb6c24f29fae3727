"""Chooses this rank's back end: the same kind on every rank."""

from __future__ import annotations

from mpitrain.comm import Communicator
from mpitrain.config import Layout
from mpitrain.console import Console
from mpitrain.errors import InputError, MpitrainError
from mpitrain.kernels import Kernels, host_kernels
from mpitrain.kernels.cuda import CudaKernels, gpu_count, has_driver
from mpitrain.placement import choose_gpu, default_threads

UNTRIED = "The CUDA back end has never run on a GPU; its kernels are checked against the reference at each start."


def cuda_kernels(comm: Communicator, precision: str, console: Console) -> Kernels:
    if count := gpu_count():
        console.say(UNTRIED)
    index, users = choose_gpu(comm, max(count, 1))
    with comm.together(), comm.busy("compiling kernels"):
        kernels = CudaKernels("bfloat16" if precision == "auto" else precision, index)
        kernels.self_check()
    kernels.memory_bytes //= users
    if max(comm.gather_objects(users)) > 1:
        console.say("There are fewer GPUs than ranks, so some ranks share one.")
    console.say(comm.use_device())
    return kernels


def choose_kernels(comm: Communicator, layout: Layout, console: Console) -> Kernels:
    if layout.device == "cuda":
        if layout.precision == "float64":
            raise InputError("float64 runs on the CPU only; leave out --device cuda, or choose another --precision")
        return cuda_kernels(comm, layout.precision, console)
    if layout.device == "auto" and layout.precision != "float64" and all(comm.gather_objects(has_driver())):
        try:
            return cuda_kernels(comm, layout.precision, console)
        except MpitrainError as error:
            console.say(f"Using the CPU, although there is an NVIDIA driver: {error}")
    threads = default_threads(comm)
    with comm.busy("compiling kernels"):
        return host_kernels("float32" if layout.precision == "auto" else layout.precision, layout.threads or threads)
