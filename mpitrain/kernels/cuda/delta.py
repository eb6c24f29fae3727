"""Launches the kernels of the gated delta net."""

from __future__ import annotations

from typing import Any

from mpitrain.kernels.cuda.copies import copy
from mpitrain.kernels.cuda.launcher import Launcher, Matrix, blocks
from mpitrain.kernels.cuda.sums import add_partials
from mpitrain.kernels.interface import CHUNK, Array, DeltaRule, Kernels, Spans

CONVOLUTION_THREADS = 128
PIECE = 32  # tokens for a thread, in the mean sequence
LINE_LANES = 8  # for a row or a column of a state
LINES = 8  # such rows or columns in a block


def spans_struct(spans: Spans) -> tuple:
    table, stride = Matrix(spans.table)
    return table, spans.rows, stride


def states_struct(states: Array | None) -> tuple:
    return (None, 0, 0) if states is None else (*Matrix(states), len(states))


def rule_struct(rule: DeltaRule) -> tuple:
    matrices = map(Matrix, (rule.q, rule.k, rule.v))
    return *matrices, rule.gates, spans_struct(rule.spans), rule.heads, rule.heads // rule.key_heads


def pieces_of(x: Array, spans: Spans) -> int:
    """Into how many each sequence is cut."""
    return blocks(len(x), PIECE * max(len(spans.table), 1))


class DeltaKernels(Kernels):
    launch: Launcher

    def by_piece(self, name: str, x: Array, weight: Array, spans: Spans, *arguments: Any) -> None:
        width, taps = weight.shape
        pieces = pieces_of(x, spans)
        grid = len(spans.table) * pieces, blocks(width, CONVOLUTION_THREADS)
        self.launch(f"convolution.{name}", grid, *arguments, width, pieces, threads=CONVOLUTION_THREADS, TAPS=taps)

    def convolve(self, out: Array, x: Array, weight: Array, spans: Spans, history: Array | None) -> None:
        arguments = Matrix(out), Matrix(x), weight, spans_struct(spans), states_struct(history)
        self.by_piece("convolve", x, weight, spans, *arguments)

    def convolve_backward(
        self, dx: Array, dweight: Array | None, dy: Array, x: Array, weight: Array, spans: Spans
    ) -> None:
        parts = len(spans.table) * pieces_of(x, spans)
        partials = self.launch.workspace(1, parts, weight.size) if parts and dweight is not None else None
        arguments = Matrix(dx), partials, Matrix(dy), Matrix(x), weight, spans_struct(spans)
        self.by_piece("convolve_backward", x, weight, spans, *arguments)
        if partials is not None:
            add_partials(self.launch, partials, dweight)

    def delta_gates(self, gates: Array, x: Array, log_rate: Array, step_bias: Array) -> None:
        arguments = gates, Matrix(x), log_rate, step_bias, len(x), len(log_rate)
        self.launch("delta_gates.delta_gates", blocks(x.size // 2), *arguments)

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
        arguments = Matrix(dx), dlog_rate, dstep_bias, dgates, Matrix(x), log_rate, step_bias, len(x), len(log_rate)
        self.launch("delta_gates.delta_gates_backward", len(log_rate), *arguments)

    def of_rule(
        self, name: str, rule: DeltaRule, grid: Any, *arguments: Any, threads: int = LINES * LINE_LANES
    ) -> None:
        macros: dict[str, Any] = {"KEY_WIDTH": rule.key_width, "VALUE_WIDTH": rule.value_width, "CHUNK": CHUNK}
        self.launch(
            f"delta_rule.{name}", grid, *arguments, threads=threads, LINE_LANES=LINE_LANES, LINES=LINES, **macros
        )

    def delta_rule(self, out: Array, checkpoints: Array | None, rule: DeltaRule, states: Array | None) -> None:
        grid = len(rule.spans.table) * rule.heads, blocks(rule.value_width, LINES)
        arguments = Matrix(out), states_struct(checkpoints), rule_struct(rule), states_struct(states)
        self.of_rule("delta_rule", rule, grid, *arguments)

    def delta_rule_backward(
        self, dq: Array, dk: Array, dv: Array, dgates: Array, dout: Array, checkpoints: Array, rule: DeltaRule
    ) -> None:
        space = self.launch.workspace(2 * dq.size + 3 * dv.size)
        sums = space[: 2 * dq.size].reshape(2, *dq.shape)
        notes = tuple(space[2 * dq.size :].reshape(3, dv.size))
        copy(self.launch, sums, None)
        sequences, struct = len(rule.spans.table), rule_struct(rule)
        by_column = sequences * rule.heads, blocks(rule.value_width, LINES)
        arguments = Matrix(dv), notes, Matrix(dout), states_struct(checkpoints), struct
        self.of_rule("backward_by_column", rule, by_column, *arguments)
        by_row = sequences * rule.key_heads, blocks(rule.key_width, LINES)
        self.of_rule("backward_by_row", rule, by_row, *sums, notes, Matrix(dout), struct)
        self.of_rule("sum_gates", rule, blocks(dgates.size // 2), dgates, notes, len(dv), rule.heads, threads=256)
        copy(self.launch, dq, sums[0])
        copy(self.launch, dk, sums[1])
