"""Runs every kernel once beside the reference, so that a wrong one stops a run before its first step."""

from typing import Any

import numpy as np

from mpitrain.errors import MpitrainError
from mpitrain.kernels import scenarios
from mpitrain.kernels.drawing import Drawing
from mpitrain.kernels.interface import Kernels
from mpitrain.kernels.reference import ReferenceKernels
from mpitrain.kernels.scenarios import AttentionCase, DeltaCase, RandomArrays

ROWS, WIDTH, HEAD_WIDTH, VOCAB = 70, 128, 64, 203
ATTENTION = {
    "several tiles": (AttentionCase([(135, 135), (9, 9)], 2, 2, HEAD_WIDTH, causal=True), "plain"),
    "small tiles, dropout": (AttentionCase([(5, 21), (3, 0), (30, 4)], 2, 2, HEAD_WIDTH), "dropout"),
    "relative bias": (AttentionCase([(20, 20), (7, 7)], 2, 2, HEAD_WIDTH), "bias"),
    "grouped heads, sliding window": (AttentionCase([(150, 150)], 2, 1, HEAD_WIDTH, causal=True, window=70), "plain"),
    "decoding": (AttentionCase([(1, 40), (1, 150)], 2, 1, HEAD_WIDTH, causal=True), "plain"),
    "wide heads": (AttentionCase([(70, 70)], 1, 1, 256, causal=True), "plain"),
}
ACTIVATIONS = [(kind, False) for kind in ("relu", "gelu", "gelu_tanh", "silu")] + [("gelu_tanh", True), ("silu", True)]
ACTIVATIONS += [("sigmoid", True)]
CHECKS: dict[str, tuple[Any, ...]] = {
    "matmul": (scenarios.matmul, ROWS, 72, WIDTH, False, True),
    "matmul (weight gradient)": (scenarios.matmul, 72, WIDTH, ROWS, True, False),
    "matmul (low rank)": (scenarios.matmul, ROWS, 72, 8, False, False),
    "copy, add, scale, place_rows or sum_rows": (scenarios.sums_and_copies, ROWS, WIDTH),
    "replay": (scenarios.replay, ROWS, WIDTH),
    "residual": (scenarios.residual, ROWS, WIDTH, 0.25, True),
    "embed": (scenarios.embed, ROWS, WIDTH),
    "rotate": (scenarios.rotate, ROWS, 2, HEAD_WIDTH, False),
    "norm (a warp to a row)": (scenarios.norm, 9, WIDTH, True, True),
    "norm (a block to a row)": (scenarios.norm, 9, 1024, False, False),
    "head_norm": (scenarios.head_norm, ROWS, 2, HEAD_WIDTH),
    **{f"activate {case}": (scenarios.activate, ROWS, WIDTH, *case, 0.25) for case in ACTIVATIONS},
    **{f"attend ({name})": (scenarios.attention, *case) for name, case in ATTENTION.items()},
    "gate or mix_rows": (scenarios.routing, 9, WIDTH, 40, 3),
    "grouped_matmul": (scenarios.grouped_matmul, [5, 0, 1, 33], 72, WIDTH),
    "convolve": (scenarios.convolve, [70, 2, 9], 24, 4, False),
    "delta_gates": (scenarios.delta_gates, ROWS, 3),
    "delta_rule": (scenarios.delta_rule, DeltaCase([66, 2], key_heads=1, key_width=16, value_width=8)),
    "top": (scenarios.top, np.sin(np.arange(4 * VOCAB)).reshape(4, VOCAB), 3),
    "draw": (scenarios.draw, 3, VOCAB, Drawing(0.8, 50, 0.9)),
    "loss": (scenarios.loss, 4, VOCAB, 2, 0.1),
    "divergence": (scenarios.divergence, 4, VOCAB),
    "adamw or sum_squares": (scenarios.optimizer, [7, 2993, 2003]),
}
"""By the name that an error gives, a scenario and its arguments."""


def check(kernels: Kernels) -> None:
    for name, (scenario, *arguments) in CHECKS.items():
        found, expected = RandomArrays(kernels), RandomArrays(ReferenceKernels(kernels.dtype))
        for make in found, expected:
            with np.errstate(all="ignore"):
                scenario(make.kernels, make, *arguments)
        if difference := found.difference(expected):
            raise MpitrainError(
                f"the GPU kernel {name} is wrong on {kernels.description}: {difference}. Use --device cpu or another "
                "--precision, and report this with the output of `make test-gpu`"
            )
