"""The CUDA back end. CuPy is imported only when a GPU is asked for."""

import ctypes
import importlib
import os
import warnings

from mpitrain.errors import InputError, MpitrainError
from mpitrain.kernels.cpu.cache import folders
from mpitrain.kernels.cuda.kernels import DeviceKernels

__all__ = ["CudaKernels", "checked_kernels", "gpu_count", "has_driver"]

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
    # Importing CuPy makes its cache, by default in a home folder that may be read-only.
    if "CUPY_CACHE_DIR" not in os.environ and (writable := [each for each in folders() if os.access(each, os.W_OK)]):
        os.environ["CUPY_CACHE_DIR"] = str(writable[0] / "cupy")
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


def checked_kernels(precision: str, index: int) -> DeviceKernels:
    """The kernels of a card on which they have just run, and have agreed with the reference."""
    try:
        kernels = CudaKernels(precision, index)
        kernels.self_check()
    except (MpitrainError, MemoryError):
        raise
    except Exception as error:  # The driver, the compiler and cuBLASLt each raise their own kinds.
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"GPU {index} cannot run the kernels ({type(error).__name__}: {cause}). If CUDA's headers or libraries are "
            f"missing, {INSTALL}; otherwise check the card with nvidia-smi, or use --device cpu"
        ) from None
    return kernels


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
