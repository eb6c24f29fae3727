"""The gated delta rule in chunks (Yang et al., 2024), so that nearly all its work is matmuls in cache.

In a chunk that starts from the state S, let D[i, j] be how much of token j's update is left at token i >= j, and `left`
how much of S. With vectors scaling rows:

    errors = V - left K S - strictly_lower(K K' * D) updates      solved row by row, with updates = strengths errors
    out = left Q S + (Q K' * D) updates
    the next S = left[last] S + K' (D[last] updates)

D and `left` are running products, so nothing is divided by a decay. One thread does all of a sequence's key head.
"""

from typing import NamedTuple

import numpy as np

from mpitrain.kernels.cpu.native.arrays import Matrix, Row, block, flipped, load, matrix_at, part_of, store
from mpitrain.kernels.cpu.native.attention import clear
from mpitrain.kernels.cpu.native.convolution import Walk, row_at, scaled, span_at
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.maths import exp, log, sigmoid
from mpitrain.kernels.cpu.native.rows import add_scaled, dot
from mpitrain.kernels.cpu.native.simd import LANES, Vector, function, inline, maximum, where
from mpitrain.kernels.cpu.native.threads import Thread, ceiling, round_up
from mpitrain.kernels.cpu.native.tiles import multiply
from mpitrain.kernels.cpu.native.transpose import transpose

# The matrices in a thread's scratch memory.
STATE, TURNED, QUERIES_KEYS, SCORES, DECAYS, ERRORS, UPDATES, FACTORS, RESULTS = range(9)
DSCORES, DSTATE, READ, WRITTEN = range(9, 13)


@inline
def softplus(x: Vector) -> Vector:
    small = exp(0.0 - maximum(0.0 - x, x))
    rounded = (1.0 + small) - 1.0  # Their ratio makes up for the rounding.
    return maximum(0.0, x) + where(rounded > 0.0, log(1.0 + small) * small / rounded, small)


@Kernel
def delta_gates(thread: Thread, gates: Matrix, x: Matrix, log_rate: Row, step_bias: Row) -> None:
    heads = log_rate.size
    for r in range(x.rows):
        for c in range(0, heads, LANES):
            step = softplus(load(part_of(x[r], heads, heads), c) + load(step_bias, c))
            store(part_of(gates[r], 0, heads), c, sigmoid(load(part_of(x[r], 0, heads), c)))
            store(part_of(gates[r], heads, heads), c, 0.0 - exp(load(log_rate, c)) * step)


@Kernel
def delta_gates_backward(
    thread: Thread,
    dx: Matrix,
    dlog_rate: Row,
    dstep_bias: Row,
    dgates: Matrix,
    x: Matrix,
    log_rate: Row,
    step_bias: Row,
) -> None:
    heads = log_rate.size
    for r in range(x.rows):
        for c in range(0, heads, LANES):
            strength = sigmoid(load(part_of(x[r], 0, heads), c))
            step = load(part_of(x[r], heads, heads), c) + load(step_bias, c)
            slope = 0.0 - exp(load(log_rate, c)) * load(part_of(dgates[r], heads, heads), c)
            dstep = slope * sigmoid(step)
            store(part_of(dx[r], 0, heads), c, load(part_of(dgates[r], 0, heads), c) * strength * (1.0 - strength))
            store(part_of(dx[r], heads, heads), c, dstep)
            store(dlog_rate, c, load(dlog_rate, c) + slope * softplus(step))
            store(dstep_bias, c, load(dstep_bias, c) + dstep)


class Recurrence(NamedTuple):
    """What both passes are given."""

    q: Matrix
    k: Matrix
    v: Matrix
    gates: Matrix
    walk: Walk
    key_width: int
    chunk: int


class Chunk(NamedTuple):
    """Some tokens of one value head."""

    scratch: Row
    side: int
    """Bounds the rows and columns of each matrix in `scratch`."""
    first: int
    tokens: int
    head: int
    key_column: int
    key_width: int
    value_width: int


@inline
def chunk_of(thread: Thread, rule: Recurrence, first: int, count: int, head: int) -> Chunk:
    key_width, value_width = rule.key_width, rule.v.width // (rule.gates.width // 2)
    side = round_up(max(2 * rule.chunk, key_width, value_width), 16)
    key_head = head * (rule.k.width // key_width) // (rule.gates.width // 2)
    return Chunk(
        thread.scratch, side, first, min(count, rule.chunk), head, key_head * key_width, key_width, value_width
    )


@inline
def room(chunk: Chunk, number: int, rows: int, width: int) -> Matrix:
    stride = chunk.side + 16  # Rows at a power of two would crowd into a few sets of the cache.
    return matrix_at(chunk.scratch, number * chunk.side * stride, rows, width, stride)


@inline
def state_in(states: Row, chunk: Chunk) -> Matrix:
    size = chunk.key_width * chunk.value_width
    return matrix_at(states, chunk.head * size, chunk.key_width, chunk.value_width, chunk.value_width)


@inline
def rows(x: Matrix, first: int, count: int) -> Matrix:
    return block(x, first, count, 0, x.width)


@inline
def value_part(x: Row, chunk: Chunk) -> Row:
    return part_of(x, chunk.head * chunk.value_width, chunk.value_width)


@inline
def key_part(x: Row, chunk: Chunk) -> Row:
    return part_of(x, chunk.key_column, chunk.key_width)


@function
def times(out: Matrix, a: Matrix, b: Matrix) -> None:
    multiply(0, out, rows(out, 0, 0), a, b)


@function
def add_times(out: Matrix, a: Matrix, b: Matrix) -> None:
    multiply(0, out, out, a, b)


@function
def turned(chunk: Chunk, x: Matrix) -> Matrix:
    """The transpose, until the next call."""
    out = room(chunk, TURNED, x.width, x.rows)
    transpose(out, x)
    return out


@function
def scale_all(out: Matrix, x: Matrix, factor: float) -> None:
    for i in range(out.rows):
        scaled(out[i], x[i], factor)


@function
def scale_rows(x: Matrix, factors: Row, sign: float) -> None:
    for i in range(x.rows):
        scaled(x[i], x[i], factors[i] * sign)


@function
def decay(scores: Matrix, decays: Matrix) -> None:
    """The queries' scores become scores * D; the keys' scores below them, -strictly_lower(scores * D)."""
    for i in range(decays.rows):
        of_query, of_key = scores[i], scores[decays.rows + i]
        for c in range(0, decays.width, LANES):
            store(of_query, c, load(of_query, c) * load(decays[i], c))
            store(of_key, c, 0.0 - load(of_key, c) * load(decays[i], c))
        of_key[i] = 0


class Solved(NamedTuple):
    queries_keys: Matrix
    """The queries, and the keys below them."""
    scores: Matrix
    decays: Matrix
    errors: Matrix
    updates: Matrix
    strengths: Row
    left: Row


@function
def solve(rule: Recurrence, chunk: Chunk, state: Matrix) -> Solved:
    n, factors = chunk.tokens, room(chunk, FACTORS, 2, chunk.tokens)
    strengths, left = factors[0], factors[1]
    both = room(chunk, QUERIES_KEYS, 2 * n, chunk.key_width)
    for i in range(n):
        row = row_at(rule.walk, chunk.first + i)
        scaled(both[i], key_part(rule.q[row], chunk), 1.0)
        scaled(both[n + i], key_part(rule.k[row], chunk), 1.0)
        strengths[i], left[i] = rule.gates[row][chunk.head], rule.gates[row][rule.gates.width // 2 + chunk.head]
    for c in range(0, n, LANES):
        store(left, c, exp(load(left, c)))
    decays = room(chunk, DECAYS, n, n)
    clear(rows(decays, 0, 1))
    for i in range(n):
        if i:
            scaled(decays[i], decays[i - 1], left[i])
            left[i] *= left[i - 1]
        decays[i][i] = 1

    scores = room(chunk, SCORES, 2 * n, n)
    times(scores, both, turned(chunk, rows(both, n, n)))
    decay(scores, decays)
    errors, updates = room(chunk, ERRORS, n, chunk.value_width), room(chunk, UPDATES, n, chunk.value_width)
    times(errors, rows(both, n, n), state)
    scale_rows(errors, left, -1.0)
    for i in range(n):
        add_scaled(errors[i], value_part(rule.v[row_at(rule.walk, chunk.first + i)], chunk), np.float32(1))
        add_times(rows(errors, i, 1), block(scores, n + i, 1, 0, i), rows(updates, 0, i))
        scaled(updates[i], errors[i], strengths[i])
    return Solved(both, scores, decays, errors, updates, strengths, left)


@function
def advance(out: Matrix, rule: Recurrence, chunk: Chunk, state: Matrix) -> None:
    n, (both, scores, decays, _, updates, _, left) = chunk.tokens, solve(rule, chunk, state)
    results = room(chunk, RESULTS, n, chunk.value_width)
    times(results, rows(both, 0, n), state)
    scale_rows(results, left, 1.0)
    add_times(results, rows(scores, 0, n), updates)
    for i in range(n):
        scaled(value_part(out[row_at(rule.walk, chunk.first + i)], chunk), results[i], 1.0)
    scale_rows(updates, decays[n - 1], 1.0)
    scale_all(state, state, left[n - 1])
    add_times(state, flipped(rows(both, n, n)), updates)


@function
def own_heads(thread: Thread, rule: Recurrence, before: int, count: int) -> range:
    """The thread's value heads in a sequence with so many tokens before it. Each thread gets as many tokens' work."""
    key_heads = rule.k.width // rule.key_width
    group, work = rule.gates.width // 2 // key_heads, rule.k.rows * key_heads
    start = work * thread.id // thread.pool_size - before * key_heads
    stop = work * (thread.id + 1) // thread.pool_size - before * key_heads
    if count == 0:
        return range(0, 0)
    return range(ceiling(max(start, 0), count) * group, min(ceiling(max(stop, 0), count), key_heads) * group)


@Kernel
def delta_rule(thread: Thread, out: Matrix, checkpoints: Matrix, rule: Recurrence, states: Matrix) -> None:
    before = 0
    for sequence in range(rule.walk.table.rows):
        first, count = span_at(rule.walk, sequence)
        for head in own_heads(thread, rule, before, count):
            chunk = chunk_of(thread, rule, first, count, head)
            if sequence < states.rows:
                state = state_in(states[sequence], chunk)
            else:
                state = room(chunk, STATE, chunk.key_width, chunk.value_width)
                clear(state)
            for done in range(0, count, rule.chunk):
                if done and checkpoints.rows:
                    scale_all(state_in(checkpoints[(first + done) // rule.chunk - 1], chunk), state, 1.0)
                advance(out, rule, chunk_of(thread, rule, first + done, count - done, head), state)
        before += count


class Gradients(NamedTuple):
    dq: Matrix
    dk: Matrix
    dv: Matrix
    dgates: Matrix


@function
def retreat(
    found: Gradients, dout: Matrix, rule: Recurrence, chunk: Chunk, state: Matrix, dstate: Matrix, add: bool
) -> None:
    """Takes `dstate` from the chunk's end to its start. With `add`, another value head has begun dq and dk."""
    n, (both, scores, decays, errors, updates, strengths, left) = chunk.tokens, solve(rule, chunk, state)
    keys, results = rows(both, n, n), room(chunk, RESULTS, 2 * n, chunk.value_width)
    douts, derrors = rows(results, 0, n), rows(results, n, n)
    for i in range(n):
        scaled(douts[i], value_part(dout[row_at(rule.walk, chunk.first + i)], chunk), 1.0)
    times(derrors, keys, dstate)
    scale_rows(derrors, decays[n - 1], 1.0)
    add_times(derrors, flipped(rows(scores, 0, n)), douts)
    for i in range(n - 1, -1, -1):
        row, later = row_at(rule.walk, chunk.first + i), n - 1 - i
        add_times(rows(derrors, i, 1), flipped(block(scores, n + i + 1, later, i, 1)), rows(derrors, i + 1, later))
        found.dgates[row][chunk.head] = dot(derrors[i], errors[i])
        scaled(derrors[i], derrors[i], strengths[i])
        scaled(value_part(found.dv[row], chunk), derrors[i], 1.0)

    dscores = room(chunk, DSCORES, 2 * n, n)
    times(dscores, results, turned(chunk, updates))
    decay(dscores, decays)
    scale_rows(douts, left, 1.0)
    scale_rows(derrors, left, -1.0)
    # A key has two gradients: it reads the state, as a query does, and it is written into it.
    read, written = room(chunk, READ, 2 * n, chunk.key_width), room(chunk, WRITTEN, n, chunk.key_width)
    times(read, results, turned(chunk, state))
    add_times(read, dscores, keys)
    scale_rows(updates, decays[n - 1], 1.0)
    times(written, updates, turned(chunk, dstate))
    scale_all(dstate, dstate, left[n - 1])
    dlog_decay = 0.0
    for i in range(chunk.key_width):
        dlog_decay += dot(dstate[i], state[i])
    for i in range(n):
        dlog_decay += dot(keys[i], written[i])
    add_times(written, flipped(dscores), both)
    add_times(dstate, flipped(both), results)

    for i in range(n - 1, -1, -1):
        row = row_at(rule.walk, chunk.first + i)
        dlog_decay += dot(both[i], read[i]) + dot(keys[i], read[n + i]) - dot(keys[i], written[i])
        found.dgates[row][rule.gates.width // 2 + chunk.head] = dlog_decay
        dq, dk = key_part(found.dq[row], chunk), key_part(found.dk[row], chunk)
        for c in range(0, chunk.key_width, LANES):
            dquery, dkey = load(read[i], c), load(read[n + i], c) + load(written[i], c)
            store(dq, c, load(dq, c) + dquery if add else dquery)
            store(dk, c, load(dk, c) + dkey if add else dkey)


@Kernel
def delta_rule_backward(thread: Thread, found: Gradients, dout: Matrix, checkpoints: Matrix, rule: Recurrence) -> None:
    before, group = 0, rule.gates.width // 2 // (rule.k.width // rule.key_width)
    for sequence in range(rule.walk.table.rows):
        first, count = span_at(rule.walk, sequence)
        for head in own_heads(thread, rule, before, count):
            chunk = chunk_of(thread, rule, first, count, head)
            zeros = room(chunk, STATE, chunk.key_width, chunk.value_width)
            dstate = room(chunk, DSTATE, chunk.key_width, chunk.value_width)
            clear(zeros)
            clear(dstate)
            for done in range((count - 1) // rule.chunk * rule.chunk, -1, -rule.chunk):
                chunk = chunk_of(thread, rule, first + done, count - done, head)
                state = state_in(checkpoints[chunk.first // rule.chunk - 1], chunk) if done else zeros
                retreat(found, dout, rule, chunk, state, dstate, head % group > 0)
        before += count
