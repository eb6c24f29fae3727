"""The CUDA back end. CuPy is imported only when a GPU is asked for."""

import ctypes
import importlib
import warnings

from mpitrain.errors import InputError
from mpitrain.kernels.cuda.kernels import DeviceKernels

__all__ = ["CudaKernels", "gpu_count", "has_driver"]

PRECISIONS = ("bfloat16", "float16", "float32")
INSTALL = "run `make install CUDA=13` or `pip install 'mpitrain[cuda13]'` (12 for a driver older than 580)"
NO_DEVICE = 100  # cudaErrorNoDevice


def has_driver() -> bool:
    """Answers at once, where importing CuPy takes a second."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def visible_gpus() -> int:
    """At least one, or an error that says why there is none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            cupy = importlib.import_module("cupy")
    except Exception as error:  # a broken installation raises all kinds
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "is not installed" if missing else f"does not load ({' '.join(str(error).split())})"
        raise InputError(f"--device cuda needs CuPy, which {cause}: {INSTALL}, or use --device cpu") from None
    try:
        if count := cupy.cuda.runtime.getDeviceCount():
            return count
    except Exception as error:
        if getattr(error, "status", None) != NO_DEVICE:
            raise InputError(
                f"--device cuda found no NVIDIA driver that CuPy can use ({error}). Run on a GPU node or use "
                f"--device cpu; if nvidia-smi works here, {INSTALL}"
            ) from None
    raise InputError(
        "--device cuda found no GPU: ask for one (--gpus-per-node), check CUDA_VISIBLE_DEVICES, or use --device cpu"
    )


def gpu_count() -> int:
    """0 without CuPy, a driver or a card."""
    try:
        return visible_gpus()
    except InputError:
        return 0


class CudaKernels(DeviceKernels):
    """The kernels on GPU number `index`. Its stream becomes CuPy's current one in this thread."""

    def __init__(self, precision: str, index: int = 0) -> None:
        if precision not in PRECISIONS:
            raise InputError(
                f"a GPU has no {precision} kernels: set --precision to one of {', '.join(PRECISIONS)}, "
                "or use --device cpu"
            )
        if not 0 <= index < (count := visible_gpus()):
            raise InputError(f"there is no GPU {index}: {count} can be seen; check CUDA_VISIBLE_DEVICES")
        from mpitrain.kernels.cuda.cupy_device import CupyDevice

        super().__init__(precision, CupyDevice(index))
