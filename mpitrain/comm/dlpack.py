"""Views other libraries' arrays through DLPack.

A GPU's go to CuPy. The host's are read here, since `np.from_dlpack` refuses bfloat16.
"""

import ctypes
from typing import Any

import numpy as np

from mpitrain.comm.errors import CommError

ON_THE_HOST = (1, 3)
"""DLPack's device types for ordinary and for pinned memory."""
ON_A_GPU = (2, 13)
"""And for CUDA's own and its managed memory."""
TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
READ_ONLY = 1
COPIED = 2


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Loan:
    """Keeps the capsule, and with it the memory, for as long as NumPy has a view of it."""

    def __init__(self, capsule: Any, tensor: _Tensor, read_only: bool) -> None:
        self.capsule = capsule
        itemsize = tensor.bits // 8
        strides = tuple(step * itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data + tensor.byte_offset, read_only),
            "shape": tuple(tensor.shape[: tensor.ndim]),
            "strides": strides,
            "typestr": f"|V{itemsize}",
        }


def view_of(x: Any) -> Any:
    """A NumPy or CuPy array on the same memory."""
    if not hasattr(x, "__dlpack__"):
        raise CommError(f"expected an array of NumPy, CuPy or any library with DLPack, not {type(x).__name__}")
    try:
        device = x.__dlpack_device__()[0]
        if device in ON_THE_HOST:
            return _on_the_host(x)
        if device in ON_A_GPU:
            import cupy

            return cupy.from_dlpack(x)
    except (BufferError, ImportError, ValueError) as error:
        raise CommError(f"cannot use this {type(x).__name__} in place: {error}") from error
    raise CommError(f"this {type(x).__name__} lies neither on the host nor on a CUDA GPU")


def _on_the_host(x: Any) -> np.ndarray:
    try:
        capsule = x.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # This is how the protocol tells a producer from before version 1.
        capsule = x.__dlpack__()
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_of(capsule, name))
        tensor = managed.tensor
        read_only = bool(managed.flags & (READ_ONLY | COPIED))
    else:
        tensor = _Tensor.from_address(_pointer_of(capsule, name))
        read_only = False
    dtype = _type_of(tensor)
    if not tensor.data:
        return np.empty(tensor.shape[: tensor.ndim], dtype)
    return np.asarray(_Loan(capsule, tensor, read_only)).view(dtype)


def _type_of(tensor: _Tensor) -> np.dtype:
    kind = TYPE_CODES.get(tensor.code)
    if kind == "bfloat":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    name = "bool" if kind == "bool" else f"{kind}{tensor.bits}"
    if tensor.lanes != 1 or tensor.bits % 8 or name not in np.sctypeDict:
        raise BufferError("NumPy does not have its type; pass a view of it as uint8")
    return np.dtype(name)
