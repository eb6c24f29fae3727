// Attention without tensor cores: for float32, for any width, and for decoding's single queries.
// A warp owns one head of one row. Its lanes take 32 of the other side's rows for the scores, and then the
// head's columns for the weighted sum.

#include "attention.cuh"

constexpr int WARPS = 4, SLOTS = (WIDTH + 31) / 32;

struct alignas(16) Scratch {
  float own[2][SLOTS * 32];
  float weights[2][32];
  int rows[32], buckets[32];
};

DEVICE Scratch& warp_scratch() {
  __shared__ Scratch shared[WARPS];
  return shared[warp()];
}

DEVICE void keep(float* own, const Real* row) {
  for (int column = lane(); column < WIDTH; column += 32) own[column] = widen(row[column]);
}

DEVICE float dot(const float* own, const Real* row) {
  float sum = 0;
  _Pragma("unroll 8") for (int column = 0; column < WIDTH; column += VECTOR) {
    const auto left = load<VECTOR>(own + column), right = load<VECTOR>(row + column);
    EACH(j, VECTOR) sum += left[j] * right[j];
  }
  return sum;
}

DEVICE void mix(float (&sums)[SLOTS], const float* weights, const int* rows, int count, Matrix x, int head) {
  _Pragma("unroll 8") for (int i = 0; i < count; ++i) {
    const Real* row = x.row(rows[i]) + head * WIDTH + lane();
    EACH(slot, SLOTS) if (32 * slot + lane() < WIDTH) sums[slot] += weights[i] * widen(row[32 * slot]);
  }
}

DEVICE void store_head(Real* row, const float (&sums)[SLOTS], float factor) {
  EACH(slot, SLOTS) if (32 * slot + lane() < WIDTH) assign(row[32 * slot + lane()], sums[slot] * factor);
}

// A tile is one row here. The last block may have warps to spare.
DEVICE Task own_task(const Attention& a, int heads, const int* tiles, int count) {
  const unsigned index = blockIdx.x * WARPS + warp();
  return index / heads < count ? a.task(index, heads, tiles) : Task{{}, 0, IDLE};
}

// A softmax over some of a query's keys, before it is divided by its total.
struct Partial {
  float largest = LOWEST, total = 0, sums[SLOTS] = {};

  METHOD void finish(Matrix out, float* lse, int row, int head, bool has_keys, const Attention& a) const {
    store_head(out.row(row) + head * WIDTH, sums, has_keys ? 1 / total : 0.f);
    if (lane() == 0) lse[i64(row) * a.heads + head] = has_keys ? (largest + log2f(total)) * LN_2 : 0.f;
  }
};

DEVICE Partial over_keys(const Task& task, int row, int start, int stop, const Attention& a) {
  Scratch& scratch = warp_scratch();
  const int head = task.head, key_head = head / a.group;
  const Query query = a.query(row);
  keep(scratch.own[0], a.q.row(row) + head * WIDTH);
  Partial own;
  for (int first = start; first < stop; first += 32) {
    __syncwarp();
    const int key = min(first + lane(), stop - 1), key_row = a.key_row(task.segment.first_key + key);
    const float score = a.score(dot(scratch.own[0], a.k.row(key_row) + key_head * WIDTH), head, query.position, key);
    const float before = own.largest;
    own.largest = fmaxf(before, across_lanes(score, Max{}));
    const float shrink = fast_exp2(before - own.largest);
    const float weight = first + lane() < stop ? fast_exp2(score - own.largest) : 0.f;
    own.total = own.total * shrink + weight;
    EACH(slot, SLOTS) own.sums[slot] *= shrink;
    scratch.weights[0][lane()] = weight * a.kept(query, head, key);
    scratch.rows[lane()] = key_row;
    __syncwarp();
    mix(own.sums, scratch.weights[0], scratch.rows, min(32, stop - first), a.v, key_head);
  }
  own.total = across_lanes(own.total, Sum{});
  return own;
}

// dbias is null, or zeros [tiles, buckets, heads] to which each warp adds its share.
DEVICE void row_dq(const Task& task, Matrix dq, float* dbias, Query* queries, Matrix dout, Matrix out, const float* lse,
                   const Attention& a) {
  Scratch& scratch = warp_scratch();
  const int head = task.head, key_head = head / a.group, row = task.segment.first_query + task.skipped;
  Query query = a.query(row);
  const int keys = a.visible(task.segment.keys, query.position);
  keep(scratch.own[0], a.q.row(row) + head * WIDTH);
  keep(scratch.own[1], dout.row(row) + head * WIDTH);
  for (int column = lane(); column < WIDTH; column += 32)
    query.expected += scratch.own[1][column] * widen(out.row(row)[head * WIDTH + column]);
  query.expected = across_lanes(query.expected, Sum{});
  query.lse = lse[i64(row) * a.heads + head] * LOG2_E;
  if (lane() == 0) queries[i64(head) * a.rows + row] = query;
  float sums[SLOTS] = {};
  for (int first = a.first_visible(query.position); first < keys; first += 32) {
    __syncwarp();
    const int count = min(32, keys - first), key = min(first + lane(), keys - 1);
    const int key_row = a.key_row(task.segment.first_key + key);
    const float score = a.score(dot(scratch.own[0], a.k.row(key_row) + key_head * WIDTH), head, query.position, key);
    const float dweight = dot(scratch.own[1], a.v.row(key_row) + key_head * WIDTH) * a.kept(query, head, key);
    scratch.weights[0][lane()] = fast_exp2(score - query.lse) * (dweight - query.expected);
    scratch.rows[lane()] = key_row;
    if (BIAS) scratch.buckets[lane()] = a.bucket(query.position, key);
    __syncwarp();
    mix(sums, scratch.weights[0], scratch.rows, count, a.k, key_head);
    if (BIAS && dbias) {
      const i64 part = (blockIdx.x * WARPS + warp()) / a.heads;
      for (int bucket = lane(); bucket < a.bucket_count; bucket += 32) {
        float share = 0;
        for (int i = 0; i < count; ++i) share += scratch.buckets[i] == bucket ? scratch.weights[0][i] : 0.f;
        dbias[(part * a.bucket_count + bucket) * a.heads + head] += share;
      }
    }
  }
  store_head(dq.row(row) + head * WIDTH, sums, a.scale);
}

DEVICE void row_dkv(const Task& task, Matrix dk, Matrix dv, const Query* queries, Matrix dout, const Attention& a) {
  Scratch& scratch = warp_scratch();
  const Segment segment = task.segment;
  const int key = task.skipped, key_row = a.key_row(segment.first_key + key);
  const int start = a.first_to_see(segment, key), stop = a.first_past(segment, key);
  keep(scratch.own[0], a.k.row(key_row) + task.head * WIDTH);
  keep(scratch.own[1], a.v.row(key_row) + task.head * WIDTH);
  float key_sums[SLOTS] = {}, value_sums[SLOTS] = {};
  for (int head = task.head * a.group; head < (task.head + 1) * a.group; ++head) {
    for (int first = start; first < stop; first += 32) {
      __syncwarp();
      const int count = min(32, stop - first), row = segment.first_query + first + min(lane(), count - 1);
      const Query query = queries[i64(head) * a.rows + row];
      const float score = a.score(dot(scratch.own[0], a.q.row(row) + head * WIDTH), head, query.position, key);
      const float weight = fast_exp2(score - query.lse), kept = a.kept(query, head, key);
      scratch.weights[0][lane()] = weight * (dot(scratch.own[1], dout.row(row) + head * WIDTH) * kept - query.expected);
      scratch.weights[1][lane()] = weight * kept;
      scratch.rows[lane()] = row;
      __syncwarp();
      mix(key_sums, scratch.weights[0], scratch.rows, count, a.q, head);
      mix(value_sums, scratch.weights[1], scratch.rows, count, dout, head);
    }
  }
  store_head(dk.row(key_row) + task.head * WIDTH, key_sums, a.scale);
  store_head(dv.row(key_row) + task.head * WIDTH, value_sums, 1.f);
}

KERNEL(WARPS * 32) attend(Matrix out, float* lse, Attention a, const int* tiles, int count) {
  const Task task = own_task(a, a.heads, tiles, count);
  if (task.skipped >= task.segment.queries) return;
  const int row = task.segment.first_query + task.skipped, position = a.positions[row];
  const int keys = a.visible(task.segment.keys, position);
  over_keys(task, row, a.first_visible(position), keys, a).finish(out, lse, row, task.head, keys > 0, a);
}

// Decoding gives a warp one span of a query's keys, so that a long sequence does not hold up all others.
// `partials` is [spans, heads, PARTIAL]: the sums, the largest score and the total.
constexpr int PARTIAL = 32 * SLOTS + 2;

KERNEL(WARPS * 32) attend_span(float* partials, int span, Attention a, const int* tiles, int count) {
  const Task task = own_task(a, a.heads, tiles, count);
  if (task.skipped == IDLE) return;
  const int row = task.segment.first_query, position = a.positions[row];
  const int stop = min(task.skipped + span, a.visible(task.segment.keys, position));
  const Partial own = over_keys(task, row, max(task.skipped, a.first_visible(position)), stop, a);
  float* to = partials + (i64(blockIdx.x) * WARPS + warp()) * PARTIAL;
  EACH(slot, SLOTS) to[32 * slot + lane()] = own.sums[slot];
  if (lane() == 0) to[PARTIAL - 2] = own.largest, to[PARTIAL - 1] = own.total;
}

// The warp of a query's first span joins them all, in their order.
KERNEL(WARPS * 32) join_spans(Matrix out, float* lse, const float* partials, int span, Attention a, const int* tiles,
                              int count) {
  const Task task = own_task(a, a.heads, tiles, count);
  if (task.skipped) return;
  const int row = task.segment.first_query, position = a.positions[row], keys = a.visible(task.segment.keys, position);
  Partial all;
  _Pragma("unroll 4") for (int index = a.first_visible(position) / span; index * span < keys; ++index) {
    const float* from = partials + (i64(blockIdx.x) * WARPS + warp() + i64(index) * a.heads) * PARTIAL;
    const float largest = fmaxf(all.largest, from[PARTIAL - 2]);
    const float shrink = fast_exp2(all.largest - largest), weight = fast_exp2(from[PARTIAL - 2] - largest);
    all.largest = largest, all.total = all.total * shrink + from[PARTIAL - 1] * weight;
    EACH(slot, SLOTS) all.sums[slot] = all.sums[slot] * shrink + from[32 * slot + lane()] * weight;
  }
  all.finish(out, lse, row, task.head, keys > 0, a);
}

KERNEL(WARPS * 32) attend_dq(Matrix dq, float* dbias, Query* queries, Matrix dout, Matrix out, const float* lse,
                             Attention a, const int* tiles, int count) {
  const Task task = own_task(a, a.heads, tiles, count);
  if (task.skipped < task.segment.queries) row_dq(task, dq, dbias, queries, dout, out, lse, a);
}

KERNEL(WARPS * 32) attend_dkv(Matrix dk, Matrix dv, const Query* queries, Matrix dout, Attention a, const int* tiles,
                              int count) {
  const Task task = own_task(a, a.heads / a.group, tiles, count);
  if (task.skipped < task.segment.keys) row_dkv(task, dk, dv, queries, dout, a);
}
