"""The kernel interface on a `Device`: which kernel runs, on what grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from mpitrain.kernels.cuda import copies, matmul
from mpitrain.kernels.cuda.attention import AttentionLaunch
from mpitrain.kernels.cuda.delta import DeltaKernels
from mpitrain.kernels.cuda.device import Device
from mpitrain.kernels.cuda.launcher import Launcher, Matrix, blocks, dropout_struct
from mpitrain.kernels.cuda.norms import NormKernels
from mpitrain.kernels.cuda.optimizer import OptimizerKernels
from mpitrain.kernels.cuda.sums import add_partials, column_sum_grid, drop_and_sum
from mpitrain.kernels.interface import Array, Attention, Draws, Dropout, Mark, Segments, T

EMBEDDING_OWNERS = 1024
CROSS_ENTROPY_THREADS = 1024
DRAW_THREADS = 512


class DeviceKernels(DeltaKernels, NormKernels, OptimizerKernels):
    on_device = True

    def __init__(self, precision: str, device: Device) -> None:
        import ml_dtypes  # here, since it takes a second that runs on the CPU need not spend

        self.dtype = np.dtype(ml_dtypes.bfloat16 if precision == "bfloat16" else precision)
        self.sum_dtype = np.dtype(np.float32)
        self.description = f"{device.name}, {precision}"
        self.device, self.launch = device, Launcher(device, self.dtype)
        self.memory_bytes = device.memory_bytes
        self.head_elements = min(1 << 28, device.memory_bytes // 128)

    def self_check(self) -> None:
        """Compares every kernel with the reference on small inputs; raises MpitrainError for one that differs."""
        from mpitrain.kernels.cuda.check import check  # The reference needs SciPy, which is slow to import.

        check(self)

    def empty(self, count: int, dtype: Any) -> Array:
        return self.launch.empty(count, dtype)

    def upload(self, out: Array, values: np.ndarray) -> None:
        self.launch.graphs.refuse_in_capture("an upload")
        whole = out if out.flags.c_contiguous else self.empty(out.size, out.dtype).reshape(out.shape)
        values = np.ascontiguousarray(np.broadcast_to(values, out.shape), out.dtype)
        self.device.write(whole, values.reshape(-1).view(np.uint8))
        if whole is not out:
            self.copy(out, whole)

    def download(self, x: Array) -> np.ndarray:
        return self.download_all(x)[0]

    def download_all(self, *arrays: Array) -> list[np.ndarray]:
        self.launch.graphs.refuse_in_capture("a download")
        return self.device.read([self.contiguous(x) for x in arrays])

    def pinned(self, count: int, dtype: Any) -> np.ndarray:
        return self.device.pin(super().pinned(count, dtype))

    def transfer(self, x: Array, pinned: np.ndarray, to_host: bool, after: Mark) -> Mark:
        return self.device.transfer(x, pinned, to_host, after)

    def mark(self) -> Mark:
        return self.device.mark()

    def follow(self, mark: Mark) -> None:
        self.device.follow(mark)

    def contiguous(self, x: Array) -> Array:
        if x.flags.c_contiguous:
            return x
        whole = self.empty(x.size, x.dtype).reshape(x.shape)
        self.copy(whole, x)
        return whole

    def address(self, x: Array) -> int:
        return self.device.address(x)

    def capacity(self, rows: int) -> int:
        """16 sizes in each doubling."""
        return rows + -rows % (1 << max(0, int(rows).bit_length() - 5))

    def replay(self, key: Hashable, work: Callable[[], T]) -> T:
        return self.launch.graphs.replay(key, work)

    def between_graphs(self, call: Callable[[], object]) -> None:
        self.launch.graphs.between(call)

    def drop_graphs(self) -> None:
        self.launch.graphs.clear()

    def synchronize(self) -> None:
        self.launch.graphs.refuse_in_capture("waiting for the device")
        self.device.synchronize()

    def copy(self, out: Array, x: Array | None) -> None:
        copies.copy(self.launch, out, x)

    def add(self, out: Array, x: Array) -> None:
        copies.copy(self.launch, out, x, add=True)

    def scale(self, x: Array, factor: float) -> None:
        copies.scale(self.launch, x, factor)

    def place_rows(self, out: Array, x: Array, places: Array) -> None:
        vector = self.launch.vector(x.shape[1], out, x)
        self.launch("rows.place_rows", blocks(x.size // vector), out, Matrix(x), *x.shape, places, VECTOR=vector)

    def matmul(self, out: Array, a: Array, b: Array, bias: Array | None = None, add: bool = False) -> None:
        matmul.matmul(self.launch, out, a, b, bias, add)

    def sum_rows(self, dbias: Array, dy: Array) -> None:
        drop_and_sum(self.launch, None, dbias, dy, None)

    def by_vector(self, name: str, arrays: tuple, shape: tuple[int, int], *rest: Any, **settings: Any) -> None:
        """A kernel with a thread for each vector of `shape`."""
        vector = self.launch.vector(shape[1], *arrays)
        grid = blocks(shape[0] * shape[1] // vector)
        self.launch(name, grid, *arrays, *shape, *rest, VECTOR=vector, **settings)

    def residual(self, out: Array, x: Array | None, branch: Array, bias: Array | None, dropout: Dropout | None) -> None:
        self.by_vector("rows.residual", (out, x, branch, bias), out.shape, dropout_struct(dropout))

    def residual_backward(self, dbranch: Array, dbias: Array | None, dy: Array, dropout: Dropout | None) -> None:
        unchanged = dropout is None and self.device.address(dbranch) == self.device.address(dy)
        if not unchanged or dbias is not None:
            drop_and_sum(self.launch, None if unchanged else dbranch, dbias, dy, dropout)

    def activate(self, out: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        settings = {"KIND": kind, "GATED": x.shape != out.shape}
        self.by_vector("activation.activate", (out, x), out.shape, dropout_struct(dropout), **settings)

    def activate_backward(self, dx: Array, dy: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        settings = {"KIND": kind, "GATED": x.shape != dy.shape}
        self.by_vector("activation.activate_backward", (dx, dy, x), dy.shape, dropout_struct(dropout), **settings)

    def embed(self, out: Array, table: Array, ids: Array, first: int, scale: float) -> None:
        self.by_vector("rows.embed", (out, table), out.shape, ids, int(first), len(table), float(scale))

    def embed_backward(self, dtable: Array, dy: Array, ids: Array, first: int, scale: float) -> None:
        rows, width = dy.shape
        if owners := min(EMBEDDING_OWNERS, len(dtable), rows):
            vector = self.launch.vector(width, dtable, dy)
            grid = 1 << (blocks(owners, 4) - 1).bit_length(), blocks(width, 32 * vector)
            self.launch(
                "rows.embed_backward",
                grid,
                dtable,
                dy,
                rows,
                width,
                ids,
                int(first),
                len(dtable),
                float(scale),
                threads=128,
                VECTOR=vector,
            )

    def rotate(self, x: Array, positions: Array, table: Array, inverse: bool, head_width: int) -> None:
        heads, half = x.shape[1] // head_width, table.shape[1] // 2
        vector = self.launch.vector(math.gcd(half, head_width), x, table)
        grid, direction = blocks(len(x) * heads * half // vector), -1.0 if inverse else 1.0
        sizes = len(x), heads, head_width, half
        self.launch("rows.rotate", grid, Matrix(x), positions, table, *sizes, direction, VECTOR=vector)

    def attend(
        self, out: Array, lse: Array, q: Array, k: Array, v: Array, segments: Segments, attention: Attention
    ) -> None:
        AttentionLaunch(self.launch, (q, k, v), (out,), segments, attention).forward(out, lse)

    def attend_backward(
        self,
        dq: Array,
        dk: Array,
        dv: Array,
        dbias: Array | None,
        dout: Array,
        out: Array,
        lse: Array,
        q: Array,
        k: Array,
        v: Array,
        segments: Segments,
        attention: Attention,
    ) -> None:
        call = AttentionLaunch(self.launch, (q, k, v), (dq, dk, dv, dout, out), segments, attention)
        call.backward(dq, dk, dv, dbias, dout, out, lse)

    def gate(self, gates: Array, logits: Array, chosen: Array, sum_to_one: bool) -> None:
        sizes = *logits.shape, chosen.shape[1], int(sum_to_one)
        self.launch("routing.gate", blocks(32 * len(logits)), gates, logits, chosen, *sizes, VECTOR=8)

    def gate_backward(
        self,
        dlogits: Array,
        dgates: Array,
        gates: Array,
        logits: Array,
        chosen: Array,
        sum_to_one: bool,
        pressure: Array | None,
    ) -> None:
        arrays = dlogits, dgates, gates, logits, chosen, pressure
        sizes = *logits.shape, chosen.shape[1], int(sum_to_one)
        self.launch("routing.gate_backward", blocks(32 * len(logits)), *arrays, *sizes, VECTOR=8)

    def mix_rows(self, out: Array, x: Array, places: Array, gates: Array | None) -> None:
        self.by_vector("routing.mix_rows", (out, x), out.shape, places, gates, places.shape[1])

    def mix_rows_backward(self, dx: Array, dgates: Array, dout: Array, x: Array, places: Array, gates: Array) -> None:
        vector = self.launch.vector(x.shape[1], dx, dout, x)
        arguments = dx, dgates, dout, x, places, gates, *dout.shape, places.shape[1]
        self.launch("routing.mix_rows_backward", blocks(32 * places.size), *arguments, VECTOR=vector)

    def logit_statistics(self, stats: Array, logits: Array, labels: Array | None, first: int) -> None:
        rows, width = logits.shape
        self.launch("head.logit_statistics", rows, stats, Matrix(logits), labels, width, int(first))

    def loss(self, losses: Array, lse: Array, stats: Array, labels: Array, smoothing: float, vocab: int) -> None:
        parts, rows, _ = stats.shape
        self.launch("head.loss", blocks(rows), losses, lse, stats, labels, parts, rows, float(smoothing), int(vocab))

    def loss_backward(
        self, logits: Array, lse: Array, labels: Array, first: int, coefficients: Array, scale: Array
    ) -> None:
        rows, width = logits.shape
        weights = coefficients, len(coefficients), scale
        self.launch("head.loss_backward", rows, Matrix(logits), lse, labels, width, int(first), *weights)

    def divergence(
        self,
        sums: Array,
        teacher: Array,
        student: Array,
        teacher_lse: Array,
        student_lse: Array,
        weight: float,
        scale: Array,
    ) -> None:
        rows, width = student.shape
        logits = Matrix(teacher), Matrix(student)
        self.launch("head.divergence", rows, sums, *logits, teacher_lse, student_lse, width, float(weight), scale)

    def top(self, values: Array, columns: Array, logits: Array) -> None:
        rows, width = logits.shape
        self.launch("head.top", rows, values, columns, Matrix(logits), width, columns.shape[1])

    def draw(self, tokens: Array, values: Array, logits: Array, draws: Draws) -> None:
        grid, width = min(len(tokens), 2 * self.device.multiprocessors), logits.shape[1]
        temperature, top_k, top_p = draws.drawing
        self.launch(
            "head.draw",
            grid,
            *(tokens, values, self.launch.workspace(grid, width), Matrix(logits), width),
            *(len(tokens), draws.rows, draws.chances),
            *(draws.seen, draws.seen.shape[1], float(draws.penalty), draws.banned, draws.banned.shape[1]),
            *(float(temperature), int(min(top_k, width)), float(top_p)),
            threads=DRAW_THREADS,
        )

    def cross_entropy(
        self,
        losses: Array,
        lse: Array,
        stats: Array,
        logits: Array,
        labels: Array,
        smoothing: float,
        coefficients: Array,
        scale: Array,
    ) -> None:
        rows, vocab = logits.shape
        arguments = losses, lse, stats, Matrix(logits), labels, vocab, float(smoothing)
        weights = coefficients, len(coefficients), scale
        self.launch("head.cross_entropy", rows, *arguments, *weights, threads=CROSS_ENTROPY_THREADS)

    def bias_activate_backward(
        self, dx: Array, dbias: Array, dy: Array, x: Array, kind: str, dropout: Dropout | None
    ) -> None:
        if not dy.size:
            return
        rows, width = dy.shape
        vector = self.launch.vector(width, dx, dy, x)
        grid = column_sum_grid(self.launch, rows, width, vector)
        partials = self.launch.workspace(1, grid[1], len(dbias))
        macros: dict[str, Any] = {"VECTOR": vector, "KIND": kind, "GATED": x.shape != dy.shape}
        self.launch(
            "activation.bias_activate_backward",
            grid,
            dx,
            partials,
            dy,
            x,
            rows,
            width,
            dropout_struct(dropout),
            **macros,
        )
        add_partials(self.launch, partials, dbias)
