// Attention on tensor cores. A block owns one head of a tile of a segment's rows, which it keeps to the end.
// The other side's tiles pass through shared memory, the next arriving while this one is used.
// A tile at an `edge` needs masks, and skips the squares that are wholly hidden; the others run without a branch.

#include "attention.cuh"
#include "tiles.cuh"

constexpr int SQUARES = TILE / 16;
// Blocks on a multiprocessor: as many as leave each thread enough registers.
constexpr int FORWARD_RESIDENT = (WIDTH <= 64 && !BIAS ? 512 : 256) / THREADS;
constexpr int BACKWARD_RESIDENT = (WIDTH <= 64 && !BIAS ? 384 : 256) / THREADS;

// attention.py repeats this size. The block's own rows arrive through stage OWN.
constexpr int OWN = WIDE ? 2 : 1;
struct Shared {
  Tile stages[OWN + 1][2];
  Query queries[2][TILE];
};

DEVICE Shared& block_shared() { return *static_cast<Shared*>(dynamic_shared()); }

// A block's tile of queries, and its way through the keys that they see.
struct QueryTile {
  Segment segment;
  int head, first, count;
  // Where the keys start and end that are seen by the block, by the warp, and by all of the warp's rows.
  int first_key, warp_first_key, common_first_key;
  int keys, warp_keys, common_keys;

  METHOD QueryTile(const Task& task, int skipped)
      : segment(task.segment), head(task.head), first(segment.first_query + skipped),
        count(min(TILE, segment.queries - skipped)) {}

  // Rows beyond the end stand in for the last, and are never stored.
  METHOD int row(int in_tile) const { return first + min(in_tile, count - 1); }

  METHOD int seen_by(const Attention& a, int in_tile) const {
    return a.causal ? a.visible(segment.keys, a.positions[row(in_tile)]) : segment.keys;
  }

  METHOD int first_seen_by(const Attention& a, int in_tile) const {
    return WINDOW ? a.first_visible(a.positions[row(in_tile)]) : 0;
  }

  METHOD int stage_of(int key) const { return (key - first_key) / TILE % 2; }

  METHOD void fetch_keys(const Attention& a, int key) const {
    Tile(&stage)[2] = block_shared().stages[stage_of(key)];
    fetch(stage[0], a.k, head / a.group, segment.first_key + key, keys - key, a.key_rows);
    fetch(stage[1], a.v, head / a.group, segment.first_key + key, keys - key, a.key_rows);
  }

  METHOD void start(const Attention& a) {
    keys = seen_by(a, TILE - 1);
    warp_keys = 16 * warp() < count ? seen_by(a, 16 * warp() + 15) : 0;
    common_keys = seen_by(a, 16 * warp());
    first_key = first_seen_by(a, 0);
    warp_first_key = first_seen_by(a, 16 * warp());
    common_first_key = first_seen_by(a, 16 * warp() + 15);
    fetch_keys(a, first_key);
  }

  // Calls visit(edge, first key, keys' tile, values' tile).
  template <class Visit> METHOD void walk(const Attention& a, Visit visit) const {
    for (int key = first_key; key < keys; key += TILE) {
      await_tiles();
      if (key + TILE < keys) fetch_keys(a, key + TILE);
      const Tile(&stage)[2] = block_shared().stages[stage_of(key)];
      if (key >= warp_keys || (WINDOW && key + TILE <= warp_first_key)) continue;
      const bool seen_by_all = key + TILE <= common_keys && (!WINDOW || key >= common_first_key);
      if (seen_by_all) visit(Constant<false>{}, key, stage[0], stage[1]);
      else visit(Constant<true>{}, key, stage[0], stage[1]);
    }
    __syncthreads();
  }
};

DEVICE void tile_forward(QueryTile own, Matrix out, float* lse, const Attention& a) {
  Shared& shared = block_shared();
  fetch(shared.stages[OWN][0], a.q, own.head, own.first, own.count);
  own.start(a);
  const Query query[2] = {a.query(own.row(row_in_tile(0))), a.query(own.row(row_in_tile(1)))};
  await_tiles();
  const Operand q(shared.stages[OWN][0]);

  Strip mixed = {};
  float largest[2] = {LOWEST, LOWEST}, total[2] = {};
  own.walk(a, [&](auto at_edge, int first, const Tile& k, const Tile& v) {
    constexpr bool edge = decltype(at_edge)::value;
    auto wanted = [&](int square) { return !edge || first + 16 * square < own.warp_keys; };
    Square scores[SQUARES] = {};
    float shrink[2] = {largest[0], largest[1]};
    EACH(s, SQUARES) if (wanted(s)) {
      multiply_transposed(scores[s], q, k, 16 * s);
      EACH(n, 2) EACH(e, 4) {
        const int key = first + 16 * s + column_of(n, e), position = query[e / 2].position;
        float& score = scores[s][n][e];
        score = a.score(score, own.head, position, key);
        if (edge && (key >= a.visible(own.keys, position) || a.behind_window(position, key))) score = MINUS_INFINITY;
        largest[e / 2] = fmaxf(largest[e / 2], score);
      }
    }
    EACH(half, 2) {
      largest[half] = across_lanes<4>(largest[half], Max{});
      shrink[half] = fast_exp2(shrink[half] - largest[half]);
      total[half] *= shrink[half];
    }
    EACH(n, 2 * STRIP_STEPS) EACH(e, 4) mixed[n][e] *= shrink[e / 2];
    EACH(s, SQUARES) if (wanted(s)) {
      EACH(n, 2) EACH(e, 4) {
        const float weight = fast_exp2(scores[s][n][e] - largest[e / 2]);
        total[e / 2] += weight;
        scores[s][n][e] = weight * a.kept(query[e / 2], own.head, first + 16 * s + column_of(n, e));
      }
      multiply(mixed, scores[s], v, 16 * s);
    }
  });

  float factors[2];
  EACH(half, 2) {
    const float sum = across_lanes<4>(total[half], Sum{});
    factors[half] = own.keys > 0 ? __fdividef(1.f, sum) : 0.f;
    if (lane() % 4 == 0 && row_in_tile(half) < own.count && !first_column())
      lse[i64(own.first + row_in_tile(half)) * a.heads + own.head] =
          own.keys > 0 ? (largest[half] + __log2f(sum)) * LN_2 : 0.f;
  }
  store_strip(out, own.head, own.first, own.count, nullptr, mixed, factors, shared.stages[0][0]);
}

// dbias is null, or zeros [tiles, buckets, heads] that get each block's share. Until then each thread
// keeps its own sums, as [buckets, THREADS] behind `Shared`.
DEVICE void tile_dq(QueryTile own, Matrix dq, float* dbias, Query* queries, Matrix dout, Matrix out, const float* lse,
                    const Attention& a) {
  Shared& shared = block_shared();
  fetch(shared.stages[OWN][0], a.q, own.head, own.first, own.count);
  fetch(shared.stages[OWN][1], dout, own.head, own.first, own.count);
  own.start(a);
  if (first_column()) dbias = nullptr;
  float* bucket_sums = reinterpret_cast<float*>(&shared + 1);
  if (BIAS && dbias)
    for (int bucket = 0; bucket < a.bucket_count; ++bucket) bucket_sums[bucket * THREADS + threadIdx.x] = 0;

  Query query[2];
  EACH(half, 2) {
    const int row = own.row(row_in_tile(half));
    query[half] = a.query(row);
    query[half].lse = lse[i64(row) * a.heads + own.head] * LOG2_E;
    EACH(i, (WIDTH + 31) / 32) {
      const int column = 32 * i + lane() % 4 * 8;
      if (column >= WIDTH) continue;
      const auto value = load<8>(out.row(row) + own.head * WIDTH + column);
      const auto slope = load<8>(dout.row(row) + own.head * WIDTH + column);
      EACH(j, 8) query[half].expected += value[j] * slope[j];
    }
  }
  EACH(half, 2) {
    query[half].expected = across_lanes<4>(query[half].expected, Sum{});
    if (lane() % 4 == 0 && row_in_tile(half) < own.count && !first_column())
      queries[i64(own.head) * a.rows + own.first + row_in_tile(half)] = query[half];
  }
  await_tiles();
  const Operand q(shared.stages[OWN][0]), dmixed(shared.stages[OWN][1]);

  Strip sums = {};
  own.walk(a, [&](auto at_edge, int first, const Tile& k, const Tile& v) {
    constexpr bool edge = decltype(at_edge)::value;
    EACH(s, SQUARES) if (!edge || first + 16 * s < own.warp_keys) {
      Square scores = {}, slopes = {};
      multiply_transposed(scores, q, k, 16 * s);
      multiply_transposed(slopes, dmixed, v, 16 * s);
      EACH(n, 2) EACH(e, 4) {
        const Query& of = query[e / 2];
        const int key = first + 16 * s + column_of(n, e);
        float weight = fast_exp2(a.score(scores[n][e], own.head, of.position, key) - of.lse);
        if (edge && (key >= a.visible(own.keys, of.position) || a.behind_window(of.position, key))) weight = 0;
        slopes[n][e] = weight * (slopes[n][e] * a.kept(of, own.head, key) - of.expected);
        if (BIAS && dbias && row_in_tile(e / 2) < own.count)
          bucket_sums[a.bucket(of.position, key) * THREADS + threadIdx.x] += slopes[n][e];
      }
      multiply(sums, slopes, k, 16 * s);
    }
  });

  store_strip(dq, own.head, own.first, own.count, nullptr, sums, {a.scale, a.scale}, shared.stages[0][0]);
  if (BIAS && dbias) {
    for (int bucket = warp(); bucket < a.bucket_count; bucket += THREADS / 32) {
      float share = 0;
      EACH(i, THREADS / 32) share += bucket_sums[bucket * THREADS + 32 * i + lane()];
      share = across_lanes(share, Sum{});
      if (lane() == 0) dbias[(i64(blockIdx.x / a.heads) * a.bucket_count + bucket) * a.heads + own.head] += share;
    }
  }
}

// Here the squares are transposed: rows are keys, and columns queries.
DEVICE void tile_dkv(const Task& task, int first_key, Matrix dk, Matrix dv, const Query* queries, Matrix dout,
                     const Attention& a) {
  const Segment segment = task.segment;
  const int keys = min(TILE, segment.keys - first_key);
  Shared& shared = block_shared();
  fetch(shared.stages[OWN][0], a.k, task.head, segment.first_key + first_key, keys, a.key_rows);
  fetch(shared.stages[OWN][1], a.v, task.head, segment.first_key + first_key, keys, a.key_rows);

  // A turn is one tile of queries in one of the heads that share these keys.
  const int start = a.first_to_see(segment, first_key), stop = a.first_past(segment, first_key + keys - 1);
  const int turns = (stop - start + TILE - 1) / TILE * a.group;
  auto fetch_queries = [&](int stage, int head, int first) {
    constexpr int PIECES = sizeof(Query) / 16;
    const int row = segment.first_query + first, count = stop - first;
    fetch(shared.stages[stage][0], a.q, head, row, count);
    fetch(shared.stages[stage][1], dout, head, row, count);
    if (threadIdx.x < TILE * PIECES) {
      const bool real = int(threadIdx.x / PIECES) < count;
      const char* from = reinterpret_cast<const char*>(queries + i64(head) * a.rows + row);
      copy_async(reinterpret_cast<char*>(shared.queries[stage]) + 16 * threadIdx.x, from + 16 * threadIdx.x, real);
    }
  };
  int next_head = task.head * a.group, next_first = start;
  if (turns > 0) fetch_queries(0, next_head, next_first);
  await_tiles();
  const Operand k(shared.stages[OWN][0]), v(shared.stages[OWN][1]);

  Strip key_sums = {}, value_sums = {};
  for (int turn = 0; turn < turns; ++turn) {
    const int head = next_head, count = stop - next_first, warp_key = first_key + 16 * warp();
    if (count > TILE) next_first += TILE;
    else next_first = start, ++next_head;
    await_tiles();
    if (turn + 1 < turns) fetch_queries((turn + 1) % 2, next_head, next_first);
    if (16 * warp() >= keys) continue;
    const Tile &q = shared.stages[turn % 2][0], &dmixed = shared.stages[turn % 2][1];
    const Query* query = shared.queries[turn % 2];

    auto visit = [&](auto at_edge) {
      constexpr bool edge = decltype(at_edge)::value;
      EACH(s, SQUARES) {
        if (edge && (16 * s >= count || (a.causal && query[min(16 * s + 15, count - 1)].position < warp_key))) continue;
        Square weights = {}, slopes = {};
        multiply_transposed(weights, k, q, 16 * s);
        multiply_transposed(slopes, v, dmixed, 16 * s);
        EACH(n, 2) EACH(e, 4) {
          const int column = 16 * s + column_of(n, e), key = first_key + row_in_tile(e / 2);
          const Query& of = query[column];
          float weight = fast_exp2(a.score(weights[n][e], head, of.position, key) - of.lse);
          if (edge && (column >= count || (a.causal && key > of.position))) weight = 0;
          if (edge && a.behind_window(of.position, key)) weight = 0;
          const float kept = a.kept(of, head, key);
          weights[n][e] = weight * kept;
          slopes[n][e] = weight * (slopes[n][e] * kept - of.expected);
        }
        multiply(value_sums, weights, dmixed, 16 * s);
        multiply(key_sums, slopes, q, 16 * s);
      }
    };
    const bool after_keys = count >= TILE && (!a.causal || query[0].position >= warp_key + 15);
    if (after_keys && !a.behind_window(query[TILE - 1].position, warp_key)) visit(Constant<false>{});
    else visit(Constant<true>{});
  }

  __syncthreads();
  const int first = segment.first_key + first_key;
  store_strip(dk, task.head, first, keys, a.key_rows, key_sums, {a.scale, a.scale}, shared.stages[0][0]);
  store_strip(dv, task.head, first, keys, a.key_rows, value_sums, {1.f, 1.f}, shared.stages[0][1]);
}

KERNEL(THREADS, FORWARD_RESIDENT) attend(Matrix out, float* lse, Attention a, const int* tiles, int count) {
  const Task task = a.task(blockIdx.x, a.heads, tiles);
  if (task.skipped < task.segment.queries) tile_forward({task, task.skipped}, out, lse, a);
}

KERNEL(THREADS, BACKWARD_RESIDENT) attend_dq(Matrix dq, float* dbias, Query* queries, Matrix dout, Matrix out,
                                             const float* lse, Attention a, const int* tiles, int count) {
  const Task task = a.task(blockIdx.x, a.heads, tiles);
  if (task.skipped < task.segment.queries) tile_dq({task, task.skipped}, dq, dbias, queries, dout, out, lse, a);
}

KERNEL(THREADS, BACKWARD_RESIDENT) attend_dkv(Matrix dk, Matrix dv, const Query* queries, Matrix dout, Attention a,
                                              const int* tiles, int count) {
  const Task task = a.task(blockIdx.x, a.heads / a.group, tiles);
  if (task.skipped < task.segment.keys) tile_dkv(task, task.skipped, dk, dv, queries, dout, a);
}
