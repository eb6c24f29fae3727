"""The kernels that CuPy writes for plain array operations, carried out by NumPy's functions of the same names."""

import ctypes
import re

import ml_dtypes
import numpy as np

ELEMENTS = {
    "bool": "?", "signed char": "b", "unsigned char": "B", "short": "h", "unsigned short": "H", "int": "i",
    "unsigned int": "I", "long long": "l", "unsigned long long": "L", "float16": "e", "float": "f", "double": "d",
    "bfloat16": ml_dtypes.bfloat16, "thrust::complex<float>": "F", "thrust::complex<double>": "D",
}  # fmt: skip


def at(address, nbytes):
    return (ctypes.c_char * nbytes).from_address(address)


def argument(declaration, address):
    element, ndim, scalar = declaration
    dtype = np.dtype(ELEMENTS[element or scalar])
    if scalar:
        return np.frombuffer(at(address, dtype.itemsize), dtype)[0]
    data, _, *layout = np.frombuffer(at(address, 16 + 16 * int(ndim)), np.int64).tolist()
    shape, strides = layout[: int(ndim)], layout[int(ndim) :]
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    return np.ndarray(shape, dtype, at(data - before, sum(map(abs, reaches)) + dtype.itemsize), before, strides)


class ElementwiseKernel:
    """It takes its inputs and its output, and then indexers. A sum's input has the summed axes first."""

    def __init__(self, source, name):
        self.name = name.removeprefix("cupy_").partition("__")[0]
        parameters = re.search(rf"void {name}\((.*?)CIndexer", source)[1]
        self.declared = re.findall(r"(?:const )?(?:CArray<(.+?), (\d+),[^>]*>|([\w ]+?)) _?\w+, ", parameters)

    def compute(self, out, x, *others):
        if self.name.startswith("sum"):
            return x.reshape(-1, *out.shape).sum(axis=0, dtype=out.dtype)
        return getattr(np, self.name)(x, *others)

    def bind(self, grid, threads, shared, pointers):
        addresses = (ctypes.c_size_t * len(self.declared)).from_address(pointers)
        *inputs, out = map(argument, self.declared, addresses)
        return lambda: np.copyto(out, self.compute(out, *inputs), casting="unsafe")
