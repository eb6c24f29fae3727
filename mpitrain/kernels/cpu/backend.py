"""The kernel interface over the native kernels: chooses how many threads share a call, and joins sums."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from mpitrain.kernels.cpu.arguments import ACTIVATIONS, NO_WINDOW, as_floats, flat, is_narrow, mask, pattern, wide
from mpitrain.kernels.cpu.check import check_products
from mpitrain.kernels.cpu.library import Library
from mpitrain.kernels.cpu.pool import Pool
from mpitrain.kernels.cpu.target import KEY_SPAN, Target
from mpitrain.kernels.fixed_point import BLOCK
from mpitrain.kernels.interface import (
    CHUNK,
    Adam,
    AdamRange,
    Array,
    Attention,
    DeltaRule,
    Dropout,
    Kernels,
    Segments,
    Spans,
    T,
)

GRAIN = 8192
"""Elements that make a thread worth waking."""
BITWISE_PARTS = 16
"""Under `bitwise`, a call has up to this many parts, however many threads there are to run them."""
PARTIAL_RESULTS = 1 << 19
"""Floats in all threads' copies of a matmul's result; with more, adding them up would cost too much."""
PAGE = 1024
"""Floats between two threads' sums: prefetchers would pull closer ones back and forth."""


class CpuKernels(Kernels):
    """Results depend on the number of threads only through the order of sums over rows; under `bitwise`, not at all.

    With `bfloat16`, the operands of products are rounded to it. Their sums, and all arrays, stay in float32.
    """

    dtype = sum_dtype = np.dtype(np.float32)
    reads_bfloat16_weights = True

    def __init__(self, threads: int = 1, target: Target | None = None, bfloat16: bool = False) -> None:
        self.threads = threads
        self.bfloat16 = bfloat16
        self.precision = "bfloat16" if bfloat16 else "float32"
        self.description = f"CPU, {self.precision}{' products' * bfloat16}, {threads} thread{'s' * (threads != 1)}"
        self.target = target or Target.host()
        self.pool = Pool(Library.load(self.target), threads)
        self.run = self.pool.run
        self.partial_results = self.empty(PARTIAL_RESULTS, np.float32)
        self.processor = f"{self.target.cpu} with {32 * self.target.lanes}-bit vectors"
        self.spare = self.empty(0, np.float32)
        if bfloat16 and self.target.matrix_unit:
            self.description += f", with {self.target.matrix_unit} (only emulated so far, and so checked at each start)"
            check_products(self)

    def parts(self, elements: int) -> int:
        if self.bitwise:  # A lone thread pays for every part too, so they are larger.
            return min(BITWISE_PARTS, elements // (2 * GRAIN)) or 1
        return min(self.threads, elements // GRAIN) or 1

    def matmul_parts(self, rows: int, depth: int, width: int) -> int:
        """No sum is cut between them, so they may follow the threads."""
        return min(self.threads, (rows + 16) * width * depth // 32 // GRAIN) or 1

    def row_stride(self, width: int) -> int:
        """Rows that lie whole kibibytes apart crowd into a few sets of each cache."""
        return width if width % 256 else width + 16

    def replay(self, key: Hashable, work: Callable[[], T]) -> T:
        return self.pool.tapes.replay(key, work)

    def between_graphs(self, call: Callable[[], object]) -> None:
        self.pool.tapes.between(call)

    def drop_graphs(self) -> None:
        self.pool.tapes.by_key.clear()

    def own_sums(self, total: Array | None, parts: int) -> Array | None:
        """A row for each thread to add to, in place of `total`; `join` adds them up in a fixed order."""
        if total is None:
            return None
        if parts == 1:
            return total.reshape(1, -1)
        sums = np.empty((parts, total.size + PAGE), total.dtype)[:, : total.size]
        sums.fill(0)
        return sums

    def join(self, total: Array | None, sums: Any) -> None:
        if total is not None and len(sums) > 1:
            self.run("sum_rows", 1, total.reshape(1, -1), sums)

    def copy(self, out: Array, x: Array | None) -> None:
        parts = self.parts(out.size // 8)
        if parts > 1 and flat(out) and (x is None or (flat(x) and x.shape == out.shape)):
            self.run("add", parts, out.ravel(), None if x is None else x.ravel(), None)
        else:
            self.between_graphs(partial(super().copy, out, x))

    def add(self, out: Array, x: Array) -> None:
        parts = self.parts(out.size // 2)
        # Only the kernel flushes denormals, and under `bitwise` a shard's length must not decide that.
        if (parts > 1 or self.bitwise) and flat(out) and flat(x) and x.shape == out.shape:
            self.run("add", parts, out.ravel(), out.ravel(), x.ravel())
        else:
            self.between_graphs(partial(super().add, out, x))

    def scale(self, x: Array, factor: float) -> None:
        self.between_graphs(partial(super().scale, x, factor))

    def place_rows(self, out: Array, x: Array, places: Array) -> None:
        self.run("place_rows", self.parts(x.size), out, x, places)

    def matmul(self, out: Array, a: Array, b: Array, bias: Array | None = None, add: bool = False) -> None:
        (rows, depth), width = a.shape, b.shape[1]
        if out.shape != (rows, width) or len(b) != depth:
            raise ValueError(f"{a.shape} @ {b.shape} does not give {out.shape}")
        if not out.size:
            return
        parts = self.matmul_parts(rows, depth, width)
        b, narrow = as_floats(b)
        small = flat(out) and out.size * parts <= min(PARTIAL_RESULTS, (a.size + b.size) // 2)
        if parts > 1 and add and small and a.strides[1] > a.itemsize and not (narrow or self.bitwise):
            # A weight's gradient: each thread takes the rows that it has in its cache already.
            sums = self.partial_results[: (parts - 1) * out.size].reshape(parts - 1, -1)
            self.run("matmul_by_depth", parts, out, sums, a, b, self.bfloat16)
            self.run("sum_rows", 1, out.reshape(1, -1), sums)
        else:
            self.run("matmul", parts, out, a, b, wide(bias), add, self.bfloat16, narrow)

    def sum_rows(self, dbias: Array, dy: Array) -> None:
        parts = self.parts(dy.size)
        sums = self.own_sums(dbias, parts)
        self.run("sum_rows", parts, sums, dy)
        self.join(dbias, sums)

    def norm(
        self,
        out: Array,
        stats: Array,
        x: Array,
        weight: Array,
        bias: Array | None,
        epsilon: float,
        center: bool,
    ) -> None:
        self.run("norm", self.parts(x.size), out, stats, x, wide(weight), wide(bias), epsilon, center)

    def norm_backward(
        self,
        dx: Array,
        dweight: Array | None,
        dbias: Array | None,
        dy: Array,
        x: Array,
        stats: Array,
        weight: Array,
        center: bool,
        add: bool,
    ) -> None:
        parts = self.parts(x.size)
        weight_sums, bias_sums = self.own_sums(dweight, parts), self.own_sums(dbias, parts)
        self.run("norm_backward", parts, dx, weight_sums, bias_sums, dy, x, stats, wide(weight), center, add)
        self.join(dweight, weight_sums)
        self.join(dbias, bias_sums)

    def residual(self, out: Array, x: Array | None, branch: Array, bias: Array | None, dropout: Dropout | None) -> None:
        self.run("residual", self.parts(out.size), out, x, branch, wide(bias), *mask(dropout))

    def residual_backward(self, dbranch: Array, dbias: Array | None, dy: Array, dropout: Dropout | None) -> None:
        parts = self.parts(dy.size)
        sums = self.own_sums(dbias, parts)
        self.run("residual_backward", parts, dbranch, sums, dy, *mask(dropout))
        self.join(dbias, sums)

    def activate(self, out: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        self.run("activate", self.parts(x.size), out, x, ACTIVATIONS.index(kind), *mask(dropout))

    def activate_backward(self, dx: Array, dy: Array, x: Array, kind: str, dropout: Dropout | None) -> None:
        self.run("activate_backward", self.parts(x.size), dx, dy, x, ACTIVATIONS.index(kind), *mask(dropout))

    def embed(self, out: Array, table: Array, ids: Array, first: int, scale: float) -> None:
        narrow = is_narrow(table) and table.shape[1] % 2 == 0
        table = table.view(np.float32) if narrow else wide(table)
        self.run("embed", self.parts(out.size), out, table, ids, first, scale, narrow)

    def embed_backward(self, dtable: Array, dy: Array, ids: Array, first: int, scale: float) -> None:
        self.run("embed_backward", self.parts(dy.size), dtable, dy, ids, first, scale)

    def head_norm(self, out: Array, inverse_rms: Array, x: Array, weight: Array, epsilon: float) -> None:
        self.run("head_norm", self.parts(x.size), out, inverse_rms, x, wide(weight), epsilon)

    def head_norm_backward(
        self, dx: Array, dweight: Array | None, dy: Array, x: Array, inverse_rms: Array, weight: Array
    ) -> None:
        parts = self.parts(x.size)
        sums = self.own_sums(dweight, parts)
        self.run("head_norm_backward", parts, dx, sums, dy, x, inverse_rms, wide(weight))
        self.join(dweight, sums)

    def rotate(self, x: Array, positions: Array, table: Array, inverse: bool, head_width: int) -> None:
        self.run("rotate", self.parts(x.size), x, positions, table, -1.0 if inverse else 1.0, head_width)

    def attend(
        self, out: Array, lse: Array, q: Array, k: Array, v: Array, segments: Segments, attention: Attention
    ) -> None:
        parts, arguments = self.parts(q.size * segments.most_keys // 4), pattern(segments, attention)
        if segments.most_queries <= 2 and attention.dropout is None:
            spans = -(-min(segments.most_keys, attention.window or NO_WINDOW) // KEY_SPAN)
            self.pool.reserve(max((lse.shape[1] + 2) * KEY_SPAN, 2 * spans + 16))
            if spans <= 1:
                self.run("attend_by_span", parts, out, lse, q, k, v, *arguments)
                return
            results = np.hsplit(self.room(len(q) * spans, q.shape[1] + lse.shape[1]), [q.shape[1]])
            self.run("attend_by_span", parts, *results, q, k, v, *arguments)
            self.run("join_spans", self.parts(q.size * spans), out, lse, *results, *arguments)
        else:
            self.reserve_tiles(attention)
            self.run("attend", parts, out, lse, q, k, v, *arguments, *mask(attention.dropout), self.bfloat16)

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
        parts = self.parts(q.size * segments.most_keys // 4)
        sums, visible = self.own_sums(dbias, parts), pattern(segments, attention)
        spills = self.room(parts, 2 * segments.most_keys * attention.head_width) if parts > 1 else None
        spilled_tasks = np.empty(parts, np.int32)
        results = dq, dk, dv, sums, spills, spilled_tasks
        options = *visible, *mask(attention.dropout), self.bfloat16
        self.reserve_tiles(attention)
        self.run("attend_backward", parts, *results, dout, out, lse, q, k, v, *options)
        if parts > 1:
            self.run("add_spills", parts, dk, dv, spills, spilled_tasks, *visible)
        self.join(dbias, sums)

    def room(self, rows: int, width: int) -> Array:
        """For one call's partial results. Its pages cost nothing until they are written."""
        if self.spare.size < rows * width:
            self.spare = self.empty(rows * width, np.float32)
        return self.spare[: rows * width].reshape(rows, width)

    def reserve_tiles(self, attention: Attention) -> None:
        """A bound on what `native.attention.tiles` carves."""
        queries, keys = self.target.attention_tile
        self.pool.reserve(6 * (keys + queries) * (attention.head_width + 16 + queries))

    def gate(self, gates: Array, logits: Array, chosen: Array, sum_to_one: bool) -> None:
        self.run("gate", self.parts(logits.size), gates, logits, chosen, sum_to_one)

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
        self.run("gate_backward", self.parts(logits.size), dlogits, dgates, gates, logits, chosen, sum_to_one, pressure)

    def mix_rows(self, out: Array, x: Array, places: Array, gates: Array | None) -> None:
        self.run("mix_rows", self.parts(out.size), out, x, places, gates)

    def mix_rows_backward(self, dx: Array, dgates: Array, dout: Array, x: Array, places: Array, gates: Array) -> None:
        self.run("mix_rows_backward", self.parts(x.size), dx, dgates, dout, x, places, gates)

    def convolve(self, out: Array, x: Array, weight: Array, spans: Spans, history: Array | None) -> None:
        self.run("convolve", self.parts(x.size), out, x, wide(weight), *spans, history)

    def convolve_backward(
        self, dx: Array, dweight: Array | None, dy: Array, x: Array, weight: Array, spans: Spans
    ) -> None:
        self.run("convolve_backward", self.parts(x.size), dx, dweight, dy, x, wide(weight), *spans)

    def delta_gates(self, gates: Array, x: Array, log_rate: Array, step_bias: Array) -> None:
        self.run("delta_gates", 1, gates, x, wide(log_rate), wide(step_bias))

    def delta_gates_backward(
        self,
        dx: Array,
        dlog_rate: Array | None,
        dstep_bias: Array | None,
        dgates: Array,
        x: Array,
        log_rate: Array,
        step_bias: Array,
    ) -> None:
        self.run("delta_gates_backward", 1, dx, dlog_rate, dstep_bias, dgates, x, wide(log_rate), wide(step_bias))

    def delta_rule(self, out: Array, checkpoints: Array | None, rule: DeltaRule, states: Array | None) -> None:
        self.run_rule("delta_rule", rule, (out, checkpoints), states)

    def delta_rule_backward(
        self, dq: Array, dk: Array, dv: Array, dgates: Array, dout: Array, checkpoints: Array, rule: DeltaRule
    ) -> None:
        self.run_rule("delta_rule_backward", rule, (dq, dk, dv, dgates, dout, checkpoints))

    def run_rule(self, name: str, rule: DeltaRule, before: tuple[Array, ...], *after: Array) -> None:
        side = max(2 * CHUNK, rule.key_width, rule.value_width) + 32
        self.pool.reserve(13 * side * side)  # a bound on what `native.delta.room` carves
        fields = rule.q, rule.k, rule.v, rule.gates, *rule.spans, rule.key_width, CHUNK
        self.run(name, self.parts(rule.v.size * rule.key_width // 8), *before, *fields, *after)

    def logit_statistics(self, stats: Array, logits: Array, labels: Array | None, first: int) -> None:
        self.run("logit_statistics", self.parts(logits.size), stats, logits, labels, first)

    def loss(self, losses: Array, lse: Array, stats: Array, labels: Array, smoothing: float, vocab: int) -> None:
        self.run("loss", 1, losses, lse, stats.reshape(len(stats), 4 * len(lse)), labels, smoothing, vocab)

    def loss_backward(
        self, logits: Array, lse: Array, labels: Array, first: int, coefficients: Array, scale: Array
    ) -> None:
        self.run("loss_backward", self.parts(logits.size), logits, lse, labels, first, coefficients, scale[0])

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
        self.run(
            "cross_entropy", self.parts(logits.size), losses, lse, logits, labels, smoothing, coefficients, scale[0]
        )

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
        self.run(
            "divergence", self.parts(student.size), sums, teacher, student, teacher_lse, student_lse, weight * scale[0]
        )

    def top(self, values: Array, columns: Array, logits: Array) -> None:
        if not 0 < values.shape[1] <= logits.shape[1]:
            raise ValueError(f"cannot take the top {values.shape[1]} of {logits.shape[1]} logits")
        self.run("top", self.parts(logits.size), values, columns, logits)

    def sum_squares(self, total: Array, x: Array) -> None:
        sums = np.empty(self.parts(x.size // 4))
        self.run("sum_squares", len(sums), sums, x)
        total += sums.sum()

    def add_as_fixed_point(self, sums: Array, largest: Array, x: Array) -> None:
        if x.size != sums.size or x.size % BLOCK:
            raise ValueError(f"{x.size} floats and {sums.size} sums are not the same whole blocks")
        peaks = np.empty((self.parts(x.size // 2), self.target.lanes), np.float32)
        self.run("add_as_fixed_point", len(peaks), sums, peaks, x)
        np.maximum(largest, peaks.max(), out=largest)

    def from_fixed_point(self, out: Array, squares: Array, sums: Array) -> None:
        if not out.size == sums.size == squares.size * BLOCK:
            raise ValueError(f"{out.size} floats and {sums.size} sums are not {squares.size} blocks")
        self.run("from_fixed_point", self.parts(out.size // 2), out, squares, sums)

    def adamw(self, each: AdamRange, adam: Adam) -> None:
        lr = adam.lr * each.lr_scale
        self.run(
            "adamw",
            self.parts(each.master.size),
            each.master,
            each.rounded,
            each.first_moment,
            each.second_moment,
            each.gradient,
            1 - adam.beta1,
            1 - adam.beta2,
            adam.epsilon,
            adam.gradient_scale,
            lr / (1 - adam.beta1**adam.step),
            (1 - adam.beta2**adam.step) ** -0.5,
            lr * adam.weight_decay * each.decay_scale,
            each.decay_from,
        )
