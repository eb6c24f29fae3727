"""The few kernels that CuPy writes for the transports, carried out by NumPy. The back end itself may use none."""

import ctypes
import re

import ml_dtypes
import numpy as np

ELEMENTS = {
    "bool": "?", "signed char": "b", "unsigned char": "B", "short": "h", "unsigned short": "H", "int": "i",
    "unsigned int": "I", "long long": "l", "unsigned long long": "L", "float16": "e", "float": "f", "double": "d",
    "bfloat16": ml_dtypes.bfloat16, "thrust::complex<float>": "F", "thrust::complex<double>": "D",
}  # fmt: skip
KERNELS = {"copy": lambda x: x, "add": np.add, "maximum": np.maximum, "minimum": np.minimum, "true_divide": np.divide}


def at(address, nbytes):
    return (ctypes.c_char * nbytes).from_address(address)


def argument(declaration, address):
    element, ndim, scalar = declaration
    dtype = np.dtype(ELEMENTS[element or scalar])
    if scalar:
        return np.frombuffer(at(address, dtype.itemsize), dtype)[0]
    data, _, *layout = np.frombuffer(at(address, 16 + 16 * int(ndim)), np.int64).tolist()
    shape, strides = layout[: int(ndim)], layout[int(ndim) :]
    extent = dtype.itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, at(data, extent), 0, strides)


class ElementwiseKernel:
    """It takes its inputs, its output and an indexer."""

    def __init__(self, source, name):
        self.function = KERNELS[name.removeprefix("cupy_").partition("__")[0]]
        parameters = re.search(rf"void {name}\((.*?)\) ?{{", source)[1]
        self.declared = re.findall(r"(?:const )?(?:CArray<(.+?), (\d+),[^>]*>|([\w ]+?)) _?\w+, ", parameters)

    def bind(self, grid, threads, shared, pointers):
        addresses = (ctypes.c_size_t * len(self.declared)).from_address(pointers)
        *inputs, out = map(argument, self.declared, addresses)
        return lambda: np.copyto(out, self.function(*inputs), casting="unsafe")
