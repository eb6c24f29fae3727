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

DEVICE void row_forward(const Task& task, Matrix out, float* lse, const Attention& a) {
  Scratch& scratch = warp_scratch();
  const int head = task.head, key_head = head / a.group, row = task.segment.first_query + task.skipped;
  const Query query = a.query(row);
  const int keys = a.visible(task.segment.keys, query.position);
  keep(scratch.own[0], a.q.row(row) + head * WIDTH);
  float largest = LOWEST, total = 0, sums[SLOTS] = {};
  for (int first = a.first_visible(query.position); first < keys; first += 32) {
    __syncwarp();
    const int key = min(first + lane(), keys - 1), key_row = a.key_row(task.segment.first_key + key);
    const float score = a.score(dot(scratch.own[0], a.k.row(key_row) + key_head * WIDTH), head, query.position, key);
    const float before = largest;
    largest = fmaxf(largest, across_lanes(score, Max{}));
    const float shrink = fast_exp2(before - largest), weight = first + lane() < keys ? fast_exp2(score - largest) : 0.f;
    total = total * shrink + weight;
    EACH(slot, SLOTS) sums[slot] *= shrink;
    scratch.weights[0][lane()] = weight * a.kept(query, head, key);
    scratch.rows[lane()] = key_row;
    __syncwarp();
    mix(sums, scratch.weights[0], scratch.rows, min(32, keys - first), a.v, key_head);
  }
  total = across_lanes(total, Sum{});
  store_head(out.row(row) + head * WIDTH, sums, keys > 0 ? 1 / total : 0.f);
  if (lane() == 0) lse[i64(row) * a.heads + head] = keys > 0 ? (largest + log2f(total)) * LN_2 : 0.f;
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
  if (task.skipped < task.segment.queries) row_forward(task, out, lse, a);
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
