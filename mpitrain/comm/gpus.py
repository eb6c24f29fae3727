"""What CuPy says of this process's GPUs. Where there is none, asking raises ImportError or RuntimeError."""

import contextlib
import ctypes
import sys

from mpitrain.comm import launcher


def names() -> list[str]:
    import cupy

    runtime = cupy.cuda.runtime
    return [runtime.getDeviceProperties(index)["name"].decode() for index in range(runtime.getDeviceCount())]


def bus_id(index: int) -> str:
    """This tells cards apart. Under Slurm's device isolation, every rank's own card has index 0."""
    import cupy

    return cupy.cuda.Device(index).pci_bus_id


def current() -> int:
    import cupy

    return cupy.cuda.Device().id


def use(index: int) -> None:
    import cupy

    cupy.cuda.Device(index).use()


def open_before_mpi() -> None:
    """Opens the card that this rank's place on its node suggests, if MPI is still to start.

    Open MPI 5 drops its GPU transport if it starts without a CUDA context, and UCX picks its network adapter by the
    card. Whatever goes wrong here is found again, and explained, when the back end is chosen.
    """
    local_rank = launcher.local_rank()
    if local_rank is None or launcher.launch().size == 1 or "mpi4py.MPI" in sys.modules:
        return
    with contextlib.suppress(Exception):
        ctypes.CDLL("libcuda.so.1")  # This fails at once where importing CuPy would take a second.
        import cupy

        use(local_rank % cupy.cuda.runtime.getDeviceCount())
        cupy.cuda.runtime.free(0)  # The customary way to make the context.
