import ml_dtypes

from mpitrain.kernels import host_kernels
from mpitrain.kernels.reference import ReferenceKernels


def narrow_kernels(precision, threads=1):
    """As `host_kernels`, but in bfloat16 the arrays have 16 bits, as a GPU's do."""
    return ReferenceKernels(ml_dtypes.bfloat16) if precision == "bfloat16" else host_kernels(precision, threads)
