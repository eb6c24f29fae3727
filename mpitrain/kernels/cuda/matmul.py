"""Matmuls. BLAS counts by columns, so it is given out' = b' a'."""

from mpitrain.errors import MpitrainError
from mpitrain.kernels.cuda.copies import copy
from mpitrain.kernels.cuda.device import Gemm, MatrixLayout
from mpitrain.kernels.cuda.launcher import Launcher
from mpitrain.kernels.interface import Array

BEST_ALIGNMENT = 256


def transpose(x: Array, address: int) -> MatrixLayout:
    """Describes x'. The stride of an axis of length 1 means nothing, and BLAS refuses one that is too short."""
    alignment = min(address & -address, BEST_ALIGNMENT)
    for inner, outer in (1, 0), (0, 1):
        if x.shape[inner] == 1 or x.strides[inner] == x.itemsize:
            stride = x.strides[outer] // x.itemsize if x.shape[outer] > 1 else x.shape[inner]
            return MatrixLayout(x.dtype, x.shape[inner], x.shape[outer], stride, alignment, inner == 0)
    raise ValueError(f"an operand needs neighbours along one axis, but its strides are {x.strides}")


def matmul(launch: Launcher, out: Array, a: Array, b: Array, bias: Array | None, add: bool) -> None:
    if a.shape[1] != b.shape[0] or out.shape != (a.shape[0], b.shape[1]):
        raise ValueError(f"cannot multiply {a.shape} by {b.shape} into {out.shape}")
    if not out.size or not a.size:
        if not add:
            copy(launch, out, bias)
        return
    device, arrays = launch.device, (out, b, a)
    at_out, at_b, at_a = addresses = [device.address(x) for x in arrays]
    gemm = Gemm._make([*map(transpose, arrays, addresses), False])
    if gemm.out.transposed:
        raise ValueError("a matmul's output cannot be a transposed view")
    launch.graphs.count_launch()
    if bias is not None:
        # cuBLASLt takes a bias to be aligned and of the output's type, and does not check.
        fused = bias.dtype == out.dtype and launch.aligned(bias)
        if fused and device.gemm(gemm._replace(biased=True), at_out, at_b, at_a, device.address(bias), False):
            return
        copy(launch, out, bias)
    if not device.gemm(gemm, at_out, at_b, at_a, 0, add or bias is not None):
        raise MpitrainError(f"cuBLASLt has no algorithm for {gemm}; try --precision float32")
