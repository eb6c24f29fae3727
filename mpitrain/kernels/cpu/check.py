"""AMX and BFMMLA have only run in emulation, so a wrong product must stop a run before its first step."""

import itertools

import numpy as np

from mpitrain.errors import MpitrainError
from mpitrain.kernels.interface import Kernels


def check_products(kernels: Kernels) -> None:
    """Small whole numbers have exact sums in any order. The shapes end inside tiles, and take every loop."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-8, 9, shape).astype(np.float32) for shape in [(163, 547), (547, 67)])
    exact = np.einsum("ik,kj->ij", a, b)
    orders = (np.ascontiguousarray, np.asfortranarray)
    for rows, a_order, b_order in itertools.product((3, 13, len(a)), orders, orders):
        found = np.full_like(exact[:rows], np.nan)
        kernels.matmul(found, a_order(a[:rows]), b_order(b))
        if not np.array_equal(found, exact[:rows]):
            raise MpitrainError(f"a matmul is wrong on {kernels.description}. Use --precision float32, and report this")
