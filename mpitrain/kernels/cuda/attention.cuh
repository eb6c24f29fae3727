// What both attention sources share. WIDTH is a head's; DROPOUT, BIAS and WINDOW say whether those are in use.
// Scores are kept in base 2, whose exponential is one instruction.
//
// The backward pass is two kernels, so that no sum needs atomics: one owns queries and gives dq, the other
// owns keys and gives dk and dv. Each works out the weights again.

struct Segment { int first_query, queries, first_key, keys; };

// What the first backward kernel leaves for the second, as [heads, rows].
struct alignas(16) Query {
  float lse;
  float expected;  // the mean of the weights' gradients under the weights, which is dout . out
  int position;
#if DROPOUT
  u64 key;
  METHOD u64 dropout_key() const { return key; }
#else
  METHOD u64 dropout_key() const { return 0; }
#endif
};

// A head of a tile of a segment's rows, which starts after `skipped` of them.
struct Task { Segment segment; int head, skipped; };
constexpr int IDLE = 0x7fffffff, LIST_THREADS = 256;
// What is cut into tiles. SPANS are the keys of a single query, which gets one even if it has none.
enum Side { QUERIES, KEYS, SPANS };

struct Attention {
  Matrix q, k, v;
  const Segment* table;
  const int *positions, *key_rows, *buckets;
  const Real* bias;
  Dropout dropout;
  int rows, heads, group, segments, causal, window, reach, bucket_count;
  float scale;

  // `tiles` comes from `list_tiles`; without it, each segment is one tile. Heads come first, as they share memory.
  METHOD Task task(unsigned index, unsigned own_heads, const int* tiles) const {
    const unsigned tile = index / own_heads;
    return {table[tiles ? tiles[2 * tile] : tile], int(index % own_heads), tiles ? tiles[2 * tile + 1] : 0};
  }

  METHOD int key_row(int key) const { return key_rows ? key_rows[key] : key; }

  // A query sees a segment's keys from `first_visible` up to, but without, `visible`.
  METHOD int first_visible(int position) const { return WINDOW ? max(0, position + 1 - window) : 0; }
  METHOD int visible(int keys, int position) const { return causal ? min(keys, position + 1) : keys; }
  METHOD bool behind_window(int position, int key) const { return WINDOW && key <= position - window; }

  // The first of a segment's queries that sees a key.
  METHOD int first_to_see(Segment segment, int key) const {
    int low = 0, high = causal && key > 0 ? segment.queries : 0;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (positions[segment.first_query + middle] < key) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // The first of a segment's queries whose window has passed a key.
  METHOD int first_past(Segment segment, int key) const {
    return WINDOW ? first_to_see(segment, key + window) : segment.queries;
  }

  METHOD int bucket(int position, int key) const { return buckets[max(-reach, min(reach, key - position)) + reach]; }

  METHOD float score(float product, int head, int position, int key) const {
    const float scaled = product * (scale * LOG2_E);
    return BIAS ? scaled + widen(bias[bucket(position, key) * heads + head]) * LOG2_E : scaled;
  }

  METHOD float kept(const Query& query, int head, int key) const {
    return DROPOUT ? dropout.factor(query.dropout_key(), ((dropout.first_column + head) << POSITION_BITS) + key) : 1.f;
  }

  METHOD Query query(int row) const {
    Query own = {0.f, 0.f, positions[row]};
#if DROPOUT
    own.key = dropout.row_key(row);
#endif
    return own;
  }
};

// One block writes the segment and the skipped rows of every real tile, and IDLE in the rest of `count` places. So the
// grid need not know any length, and a long sequence among short ones gets as many blocks as it has tiles.
// Under a causal mask, late queries and early keys have the most to do, so they come first.
KERNEL(LIST_THREADS) list_tiles(int* tiles, int count, int tile_rows, int side, Attention a) {
  __shared__ int counts[LIST_THREADS];
  const int each = (a.segments + LIST_THREADS - 1) / LIST_THREADS;
  const int first = threadIdx.x * each, stop = min(first + each, a.segments);
  auto tiles_of = [&](int at) {
    const Segment& segment = a.table[at];
    const int rows = side == QUERIES ? segment.queries : side == KEYS ? segment.keys : segment.queries * max(segment.keys, 1);
    return (rows + tile_rows - 1) / tile_rows;
  };
  int own = 0, place = 0, total = 0;
  for (int segment = first; segment < stop; ++segment) own += tiles_of(segment);
  counts[threadIdx.x] = own;
  __syncthreads();
  for (int other = 0; other < LIST_THREADS; ++other) {
    if (other == int(threadIdx.x)) place = total;
    total += counts[other];
  }
  for (int segment = first; segment < stop; ++segment) {
    for (int tile = 0, all = tiles_of(segment); tile < all; ++tile, ++place) {
      tiles[2 * place] = segment;
      tiles[2 * place + 1] = (side == QUERIES ? all - 1 - tile : tile) * tile_rows;
    }
  }
  for (int idle = total + threadIdx.x; idle < count; idle += LIST_THREADS) {
    tiles[2 * idle] = 0;
    tiles[2 * idle + 1] = IDLE;
  }
}
