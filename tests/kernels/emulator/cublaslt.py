"""cuBLASLt with its own descriptors, and NumPy for the matmuls, which need a driver."""

import ctypes
import functools

import ml_dtypes
import numpy as np

from mpitrain.kernels.cuda import cublaslt
from mpitrain.kernels.cuda.cublaslt import Code
from mpitrain.kernels.cuda.device import Gemm, MatrixLayout
from tests.kernels.emulator.elementwise import at

DTYPES = {0: np.dtype(np.float32), 2: np.dtype(np.float16), 14: np.dtype(ml_dtypes.bfloat16)}
INVALID_VALUE = 7
ALIGNMENTS = [getattr(Code, f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{operand}_BYTES") for operand in "DAB"]


def view(address, matrix):
    """What BLAS would find at an address."""
    size = matrix.dtype.itemsize
    memory = at(address, size * (matrix.stride * (matrix.columns - 1) + matrix.rows))
    stored = np.ndarray((matrix.rows, matrix.columns), matrix.dtype, memory, strides=(size, size * matrix.stride))
    return stored.T if matrix.transposed else stored


def multiply(gemm, out, a, b, bias, add):
    result = view(a, gemm.a).astype(np.float32) @ view(b, gemm.b).astype(np.float32)
    if gemm.biased:
        result += view(bias, gemm.out._replace(columns=1)).astype(np.float32)
    target = view(out, gemm.out)
    target[...] = result + target.astype(np.float32) if add else result


class EmulatedLibrary(cublaslt.LtLibrary):
    def __init__(self, card, path):
        super().__init__(path)
        self.card, self.real = card, ctypes.CDLL(path)
        self.gemms = {}
        """By their descriptions, as they were planned."""
        self.functions |= {"Create": lambda handle: 0, "MatmulAlgoGetHeuristic": self.plan, "Matmul": self.matmul}

    def get(self, kind, handle, attribute, ctype=ctypes.c_int):
        value, size = ctype(), ctypes.c_size_t(ctypes.sizeof(ctype))
        assert self.real[f"cublasLt{kind}GetAttribute"](handle, attribute, ctypes.byref(value), size, None) == 0
        return value.value

    def matrix(self, layout, alignment, transposed):
        kind = self.get("MatrixLayout", layout, 0)
        rows, columns, stride = (self.get("MatrixLayout", layout, field, ctypes.c_int64) for field in (2, 3, 4))
        assert stride >= rows
        return MatrixLayout(DTYPES[kind], rows, columns, stride, alignment, bool(transposed))

    def plan(self, handle, description, a, b, c, d, preference, wanted, results, found):
        described = functools.partial(self.get, "MatmulDesc", description)
        alignments = (self.get("MatmulPreference", preference, attribute) for attribute in ALIGNMENTS)
        transposed = 0, described(Code.CUBLASLT_MATMUL_DESC_TRANSA), described(Code.CUBLASLT_MATMUL_DESC_TRANSB)
        biased = described(Code.CUBLASLT_MATMUL_DESC_EPILOGUE) == Code.CUBLASLT_EPILOGUE_BIAS
        self.gemms[description.value] = Gemm(*map(self.matrix, (d, a, b), alignments, transposed), biased), (a, b, c, d)
        found._obj.value = 1
        return 0

    def matmul(self, handle, description, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *means):
        gemm, layouts = self.gemms[description.value]
        bias = self.get("MatmulDesc", description, Code.CUBLASLT_MATMUL_DESC_BIAS_POINTER, ctypes.c_void_p) or 0
        alpha, beta = alpha._obj.value, beta._obj.value
        misaligned = d % gemm.out.alignment or a % gemm.a.alignment or b % gemm.b.alignment or bias % 16
        if misaligned or (alpha, c, (a_layout, b_layout, c_layout, d_layout)) != (1, d, layouts) or beta not in (0, 1):
            return INVALID_VALUE
        self.card.launch(means[-1], functools.partial(multiply, gemm, d, a, b, bias, beta))
        return 0
