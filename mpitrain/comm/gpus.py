"""What CuPy says of this process's GPUs. All of it raises ImportError or RuntimeError where there is none."""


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
