// The gated delta rule, token by token, with the state [KEY_WIDTH, VALUE_WIDTH] in registers.
//
// The state's columns never meet, so a few lanes keep one. The gradients of queries and keys are sums along its rows,
// which never meet either once the errors are known: a second kernel walks again, with a row for those lanes.

#include "spans.cuh"

constexpr int THREADS = LINES * LINE_LANES;

// A row or a column of the state, or a vector that multiplies one.
template <int WIDTH> struct Line {
  static constexpr int N = (WIDTH + LINE_LANES - 1) / LINE_LANES;
  float at[N] = {};

  METHOD static int index(int n) { return n * LINE_LANES + threadIdx.x % LINE_LANES; }
  METHOD Line() {}
  // Zeros, for null.
  template <class E> METHOD explicit Line(const E* from, int step = 1) {
    EACH(n, N) if (from && index(n) < WIDTH) at[n] = widen(from[index(n) * step]);
  }
  METHOD void write(float* to, int step) const { EACH(n, N) if (to && index(n) < WIDTH) to[index(n) * step] = at[n]; }
  METHOD void scale(float factor) { EACH(n, N) at[n] *= factor; }
  METHOD void add(float factor, const Line& other) { EACH(n, N) at[n] += factor * other.at[n]; }
  METHOD float dot(const Line& other) const {
    float total = 0;
    EACH(n, N) total += at[n] * other.at[n];
    return across_lanes<LINE_LANES>(total, Sum{});
  }
};
using Column = Line<KEY_WIDTH>;
using Row = Line<VALUE_WIDTH>;

struct Rule {
  Matrix q, k, v;
  const float* gates;
  Spans spans;
  int heads, group;

  METHOD float strength(int row, int head) const { return gates[i64(row) * 2 * heads + head]; }
  METHOD float decay(int row, int head) const { return expf(gates[i64(row) * 2 * heads + heads + head]); }
  METHOD i64 in_values(int row, int column) const { return i64(row) * heads * VALUE_WIDTH + column; }
};

// A line of one head of one sequence. Lanes past the last line repeat it for the shuffles' sake, and store nothing.
template <int WIDTH> struct Task {
  int sequence, head, first, count, line, column;
  bool exists, writes;

  METHOD Task(const Spans& spans, int heads)
      : sequence(blockIdx.x / heads), head(blockIdx.x % heads), first(spans.first(sequence)),
        count(spans.count(sequence)), line(blockIdx.y * LINES + threadIdx.x / LINE_LANES),
        column(head * WIDTH + min(line, WIDTH - 1)), exists(line < WIDTH),
        writes(exists && threadIdx.x % LINE_LANES == 0) {}
  METHOD float* in(float* states) const {
    return states && exists ? states + i64(head) * KEY_WIDTH * VALUE_WIDTH + line : nullptr;
  }
  METHOD float* checkpoint(const States& checkpoints, int i) const {
    return i ? in(checkpoints.row((first + i) / CHUNK - 1)) : nullptr;
  }
};

struct Step { float error, out; };

DEVICE Step advance(Column& state, const Rule& rule, const Task<VALUE_WIDTH>& task, int row) {
  const int key_column = task.head / rule.group * KEY_WIDTH;
  const Column query(rule.q.row(row) + key_column), key(rule.k.row(row) + key_column);
  state.scale(rule.decay(row, task.head));
  const float error = widen(rule.v.row(row)[task.column]) - state.dot(key);
  state.add(rule.strength(row, task.head) * error, key);
  return {error, state.dot(query)};
}

KERNEL(THREADS) delta_rule(Matrix out, States checkpoints, Rule rule, States states) {
  const Task<VALUE_WIDTH> task(rule.spans, rule.heads);
  float* kept = task.in(states.row(task.sequence));
  Column state(kept, VALUE_WIDTH);
  for (int i = 0; i < task.count; ++i) {
    if (i % CHUNK == 0) state.write(task.checkpoint(checkpoints, i), VALUE_WIDTH);
    const int row = rule.spans.row(task.first + i);
    const Step step = advance(state, rule, task, row);
    if (task.writes) assign(out.row(row)[task.column], step.out);
  }
  state.write(kept, VALUE_WIDTH);
}

// Each is [rows, heads * VALUE_WIDTH].
struct Notes { float *errors, *dupdates, *dlog_decays; };

KERNEL(THREADS) backward_by_column(Matrix dv, Notes notes, Matrix dout, States checkpoints, Rule rule) {
  const Task<VALUE_WIDTH> task(rule.spans, rule.heads);
  Column state, dstate;
  for (int i = 0; i < task.count; ++i) {
    const int row = rule.spans.row(task.first + i);
    const i64 at = rule.in_values(row, task.column);
    const Step step = advance(state, rule, task, row);
    if (task.writes) notes.errors[at] = step.error, notes.dlog_decays[at] = step.out;
  }
  const int key_column = task.head / rule.group * KEY_WIDTH;
  float dlog_decay = 0;
  for (int i = task.count - 1; i >= 0; --i) {
    const int row = rule.spans.row(task.first + i);
    const i64 at = rule.in_values(row, task.column);
    const Column key(rule.k.row(row) + key_column);
    const float slope = widen(dout.row(row)[task.column]);
    dstate.add(slope, Column(rule.q.row(row) + key_column));
    const float dupdate = dstate.dot(key), dvalue = rule.strength(row, task.head) * dupdate;
    dstate.add(-dvalue, key);
    dstate.scale(rule.decay(row, task.head));
    // The log decay's gradient is dstate . state. Between checkpoints it follows from the next token's.
    if (i % CHUNK == 0) dlog_decay = dstate.dot(Column(task.checkpoint(checkpoints, i), VALUE_WIDTH));
    else if (task.writes) dlog_decay += slope * notes.dlog_decays[at] - dvalue * widen(rule.v.row(row)[task.column]);
    if (!task.writes) continue;
    assign(dv.row(row)[task.column], dvalue);
    notes.dupdates[at] = dupdate, notes.dlog_decays[at] = dlog_decay;
  }
}

// Adds to dq and dk.
KERNEL(THREADS) backward_by_row(float* dq, float* dk, Notes notes, Matrix dout, Rule rule) {
  const Task<KEY_WIDTH> task(rule.spans, rule.heads / rule.group);
  const i64 width = rule.heads / rule.group * KEY_WIDTH;
  for (int head = task.head * rule.group; head < (task.head + 1) * rule.group; ++head) {
    Row state, dstate;
    for (int i = 0; i < task.count; ++i) {
      const int row = rule.spans.row(task.first + i);
      const i64 at = rule.in_values(row, head * VALUE_WIDTH);
      const float strength = rule.strength(row, head);
      state.scale(rule.decay(row, head));
      const float dkey = -strength * state.dot(Row(notes.dupdates + at));
      state.add(strength * widen(rule.k.row(row)[task.column]), Row(notes.errors + at));
      const float dquery = state.dot(Row(dout.row(row) + head * VALUE_WIDTH));
      if (task.writes) dq[row * width + task.column] += dquery, dk[row * width + task.column] += dkey;
    }
    for (int i = task.count - 1; i >= 0; --i) {
      const int row = rule.spans.row(task.first + i);
      const i64 at = rule.in_values(row, head * VALUE_WIDTH);
      const float strength = rule.strength(row, head);
      dstate.add(widen(rule.q.row(row)[task.column]), Row(dout.row(row) + head * VALUE_WIDTH));
      const float dkey = strength * dstate.dot(Row(notes.errors + at));
      dstate.add(-strength * widen(rule.k.row(row)[task.column]), Row(notes.dupdates + at));
      dstate.scale(rule.decay(row, head));
      if (task.writes) dk[row * width + task.column] += dkey;
    }
  }
}

// A thread has one head of one row.
KERNEL(256) sum_gates(float* dgates, Notes notes, int rows, int heads) {
  const i64 task = grid_thread(), row = task / heads;
  if (row >= rows) return;
  float dstrength = 0, dlog_decay = 0;
  _Pragma("unroll 8") for (i64 at = task * VALUE_WIDTH; at < (task + 1) * VALUE_WIDTH; ++at)
    dstrength += notes.dupdates[at] * notes.errors[at], dlog_decay += notes.dlog_decays[at];
  dgates[task + row * heads] = dstrength, dgates[task + (row + 1) * heads] = dlog_decay;
}
