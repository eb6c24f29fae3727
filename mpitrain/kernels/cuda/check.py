"""Runs every kernel once beside the reference, so that a wrong one stops a run before its first step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mpitrain.errors import MpitrainError
from mpitrain.kernels.interface import NO_LABEL, Adam, AdamRange, Array, Attention, Dropout, Kernels, Segments
from mpitrain.kernels.reference import ReferenceKernels

TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
"""As a share of an array's largest value."""
ROWS, WIDTH, HEAD_WIDTH, VOCAB = 70, 128, 64, 203

Calls = Iterator[tuple[str, list[Array]]]
"""After each call, its name and its outputs."""


class RandomArrays:
    """The same arrays on any back end."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.random = kernels, np.random.default_rng(0)

    def put(self, values: Any, dtype: Any = np.int32) -> Array:
        out = self.kernels.empty(np.size(values), dtype).reshape(np.shape(values))
        self.kernels.upload(out, np.asarray(values))
        return out

    def values(self, *shape: int) -> Array:
        return self.put(self.random.normal(size=shape), self.kernels.dtype)

    def sums(self, *shape: int) -> Array:
        return self.put(self.random.normal(size=shape), self.kernels.sum_dtype)

    def dropout(self, rows: int) -> Dropout:
        key = self.put(np.array([0xF123456789ABCDEF], np.uint64), np.uint64)
        return Dropout(0.25, key, 3, self.put(self.random.permutation(rows)), 5)


def matmuls(kernels: Kernels, make: RandomArrays) -> Calls:
    x, weight, y = make.values(ROWS, WIDTH), make.values(72, WIDTH), make.values(ROWS, 72)
    dweight, dbias, bias = make.sums(72, WIDTH), make.sums(72), make.values(72)

    def work() -> None:
        kernels.matmul(y, x, weight.T, bias)
        kernels.between_graphs(lambda: kernels.scale(y, 0.5))
        kernels.matmul(dweight, y.T, x, add=True)
        kernels.sum_rows(dbias, y)

    key = object()
    for name in "matmul or sum_rows", "replay", "replay":
        kernels.upload(x, make.random.normal(size=x.shape))
        kernels.replay(key, work)
        yield name, [y, dweight, dbias]
    kernels.matmul(x, y, weight)
    yield "matmul", [x]
    down, up, low_rank = make.values(8, WIDTH), make.values(72, 8), make.values(ROWS, 8)
    kernels.matmul(low_rank, x, down.T)
    kernels.matmul(y, low_rank, up.T, add=True)
    yield "matmul (low rank)", [low_rank, y]
    kernels.copy(weight, dweight)
    kernels.copy(y[:, 8:], None)
    yield "copy", [weight, y]
    kernels.add(dbias, make.sums(72))
    yield "add", [dbias]
    kernels.scale(x, 0.3)
    kernels.scale(dweight, 0.3)
    yield "scale", [x, dweight]
    gram = make.values(WIDTH, WIDTH)
    kernels.matmul(gram, x.T, x)
    yield "matmul (Gram matrix, as in Muon)", [gram]


def rows(kernels: Kernels, make: RandomArrays) -> Calls:
    x, y, dx, dy = (make.values(ROWS, WIDTH) for _ in range(4))
    bias, dbias, dropout = make.values(WIDTH), make.sums(WIDTH), make.dropout(ROWS)
    kernels.residual(y, x, dy, bias, dropout)
    yield "residual", [y]
    kernels.residual_backward(dx, dbias, dy, dropout)
    yield "residual_backward", [dx, dbias]
    ids, dtable = make.put(make.random.integers(0, 20, ROWS)), make.sums(12, WIDTH)
    kernels.embed(y, make.values(12, WIDTH), ids, 4, 1.5)
    yield "embed", [y]
    kernels.embed_backward(dtable, dy, ids, 4, 1.5)
    yield "embed_backward", [dtable]
    kernels.rotate(x, ids, make.sums(20, 64), False)
    yield "rotate", [x]


def norms(kernels: Kernels, make: RandomArrays) -> Calls:
    """A warp takes a narrow row, and a block a wide one."""
    for name, width, center in ("layer", WIDTH, True), ("RMS", 1024, False):
        x, y, dx, dy = (make.values(9, width) for _ in range(4))
        weight, dweight, stats = make.values(width), make.sums(width), make.sums(9, 2)
        bias, dbias = (make.values(width), make.sums(width)) if center else (None, None)
        kernels.norm(y, stats, x, weight, bias, 1e-5, center)
        yield f"norm ({name})", [y, stats]
        kernels.norm_backward(dx, dweight, dbias, dy, x, stats, weight, center, True)
        yield f"norm_backward ({name})", [dx, dweight, dbias] if center else [dx, dweight]
    x, y, dy = (make.values(ROWS, 3 * HEAD_WIDTH)[:, HEAD_WIDTH:] for _ in range(3))
    weight, dweight, inverse_rms = make.values(HEAD_WIDTH), make.sums(HEAD_WIDTH), make.sums(ROWS, 2)
    kernels.head_norm(y, inverse_rms, x, weight, 1e-5)
    yield "head_norm", [y, inverse_rms]
    kernels.head_norm_backward(dy, dweight, dy, x, inverse_rms, weight)
    yield "head_norm_backward", [dy, dweight]


def activations(kernels: Kernels, make: RandomArrays) -> Calls:
    y, dy, dropout = make.values(ROWS, WIDTH), make.values(ROWS, WIDTH), make.dropout(ROWS)
    plain = [(kind, kind, WIDTH) for kind in ("relu", "gelu", "gelu_tanh", "silu")]
    gated = [(f"gated {kind}", kind, 2 * WIDTH) for kind in ("gelu_tanh", "silu")]
    for name, kind, width in plain + gated:
        x, dx, dbias = make.values(ROWS, width), make.values(ROWS, width), make.sums(width)
        kernels.activate(y, x, kind, dropout)
        yield f"activate ({name})", [y]
        kernels.activate_backward(dx, dy, x, kind, dropout)
        yield f"activate_backward ({name})", [dx]
        kernels.bias_activate_backward(dx, dbias, dy, x, kind, dropout)
        yield f"bias_activate_backward ({name})", [dx, dbias]


class AttentionCase(NamedTuple):
    name: str
    sizes: list[tuple[int, int]]
    """Each segment's queries and keys."""
    causal: bool = True
    kv_heads: int = 2
    window: int = 0
    dropout: bool = False
    bias: bool = False


ATTENTION_CASES = [
    AttentionCase("several tiles", [(135, 135), (9, 9)]),
    AttentionCase("small tiles, dropout", [(5, 21), (3, 0), (30, 4)], causal=False, dropout=True),
    AttentionCase("relative bias", [(20, 20), (7, 7)], causal=False, bias=True),
    AttentionCase("grouped heads, sliding window", [(150, 150)], kv_heads=1, window=70),
    AttentionCase("decoding", [(1, 40)], kv_heads=1),
]


def attention(kernels: Kernels, make: RandomArrays) -> Calls:
    for case in ATTENTION_CASES:
        queries, keys = np.array(case.sizes).T
        table = np.stack([queries.cumsum() - queries, queries, keys.cumsum() - keys, keys], axis=1)
        positions = np.concatenate([np.arange(q) + max(0, k - q) for q, k in case.sizes])
        segments = Segments(make.put(table), make.put(positions), int(queries.max()), int(keys.max()))
        settings = Attention(
            head_width=HEAD_WIDTH,
            scale=HEAD_WIDTH**-0.5,
            causal=case.causal,
            dropout=make.dropout(len(positions)) if case.dropout else None,
            bias=make.values(6, 2) if case.bias else None,
            buckets=make.put(make.random.integers(0, 6, 21)) if case.bias else None,
            window=case.window,
        )
        q, out, dq, dout = (make.values(len(positions), 2 * HEAD_WIDTH) for _ in range(4))
        k, v, dk, dv = (make.values(int(keys.sum()), case.kv_heads * HEAD_WIDTH) for _ in range(4))
        lse, dbias = make.sums(len(positions), 2), make.sums(6, 2) if case.bias else None
        kernels.attend(out, lse, q, k, v, segments, settings)
        yield f"attend ({case.name})", [out, lse]
        kernels.attend_backward(dq, dk, dv, dbias, dout, out, lse, q, k, v, segments, settings)
        yield f"attend_backward ({case.name})", [dq, dk, dv, dbias] if case.bias else [dq, dk, dv]


def head(kernels: Kernels, make: RandomArrays) -> Calls:
    logits, labels = make.values(4, VOCAB), make.put([0, NO_LABEL, VOCAB - 1, 77])
    stats, losses, lse = make.sums(1, 4, 4), make.sums(4, 2), make.sums(4)
    values, columns = make.sums(4, 3), make.put(np.zeros((4, 3)))
    kernels.top(values, columns, logits)
    yield "top", [values, columns]
    kernels.logit_statistics(stats[0], logits, labels, 0)
    yield "logit_statistics", [stats]
    kernels.loss(losses, lse, stats, labels, 0.1, VOCAB)
    yield "loss", [losses, lse]
    kernels.loss_backward(logits, lse, labels, 0, make.sums(4, 3), make.sums(1))
    yield "loss_backward", [logits]
    logits = make.values(4, VOCAB)
    kernels.cross_entropy(losses, lse, stats, logits, labels, 0.1, make.sums(1, 3), make.sums(1))
    yield "cross_entropy", [losses, lse, logits]


def optimizer(kernels: Kernels, make: RandomArrays) -> Calls:
    count = 5003
    master, first, gradient, rounded = make.sums(count), make.sums(count), make.sums(count), make.values(count)
    second, total = make.put(np.ones(count), kernels.sum_dtype), make.put([1.0], np.float64)
    kernels.sum_squares(total, gradient)
    yield "sum_squares", [total]
    adam = Adam(lr=0.5, beta1=0.8, beta2=0.7, epsilon=1e-9, weight_decay=0.5, step=2, gradient_scale=0.7)
    kernels.adamw(master, rounded, first, second, gradient, adam, decay_from=100)
    yield "adamw", [master, rounded, first, second]
    spans = slice(0, 7), slice(7, 3000), slice(3000, count)
    ranges = tuple(AdamRange(master[at], rounded[at], first[at], second[at], gradient[at], 3, 0.5) for at in spans)
    kernels.adamw_ranges(ranges, adam)
    yield "adamw_ranges", [master, rounded, first, second]


CHECKS = matmuls, rows, norms, activations, attention, head, optimizer


def check(kernels: Kernels) -> None:
    pair = kernels, ReferenceKernels(kernels.dtype)
    for calls in CHECKS:
        for (name, found), (_, expected) in zip(*(calls(side, RandomArrays(side)) for side in pair), strict=True):
            for mine, right in zip(found, expected, strict=True):
                tolerance = 0 if right.dtype.kind == "i" else TOLERANCE[kernels.dtype.name]
                wide = right.astype(np.float64)
                error = np.abs(kernels.download(mine).astype(np.float64) - wide).max() / np.abs(wide).max()
                if not error <= tolerance:
                    raise MpitrainError(
                        f"the GPU kernel {name} is wrong on {kernels.description}: it differs from the reference "
                        f"by {error:.2g} of the largest value. Use --device cpu or another --precision, and report "
                        "this with the output of `make test-gpu`"
                    )
