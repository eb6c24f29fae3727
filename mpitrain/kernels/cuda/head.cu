// The loss, the best logits and draws. A block handles a row, in vectors whatever the size of the vocabulary.

constexpr int NO_LABEL = -1, THREADS = 256, DRAW_THREADS = 512;
// So few blocks of the fused loss are resident that their rows stay in the second-level cache for the second pass.
constexpr int FUSED_THREADS = 1024;

template <class Visit> DEVICE void sweep_row(const Real* row, int width, Visit visit) {
  const int aligned = -reinterpret_cast<u64>(row) % 16 / sizeof(Real);
  sweep<16 / sizeof(Real), 4, int>(width, min(aligned, width), threadIdx.x, blockDim.x, visit);
}

struct Statistics {
  float largest, spread, total, chosen;

  METHOD float lse() const { return largest + logf(spread); }

  METHOD void store_losses(float* losses, bool counts, float smoothing, int vocab) const {
    const float plain = lse() - chosen;
    losses[0] = counts ? (1 - smoothing) * plain + smoothing * (lse() - total / vocab) : 0.f;
    losses[1] = counts ? plain : 0.f;
  }
};

// Every thread gets them, and has read all that it needs of the row before any returns.
DEVICE Statistics row_statistics(const Real* row, int width, int label_column) {
  __shared__ float shared[FUSED_THREADS / 32];
  const float chosen = label_column >= 0 && label_column < width ? widen(row[label_column]) : 0.f;
  float largest = LOWEST, spread = 0, total = 0;
  sweep_row(row, width, [&](auto size, int column) {
    constexpr int N = decltype(size)::value;
    const auto x = load<N>(row + column);
    const float before = largest;
    EACH(j, N) largest = fmaxf(largest, x[j]);
    spread *= fast_exp(before - largest);
    EACH(j, N) spread += fast_exp(x[j] - largest), total += x[j];
  });
  const float overall = across_block(largest, Max{}, shared);
  spread = across_block(spread * fast_exp(largest - overall), Sum{}, shared);
  return {overall, spread, across_block(total, Sum{}, shared), chosen};
}

// The row becomes factor * (a * softmax + b * one_hot + c).
DEVICE void store_gradient(Real* row, int width, int label, int first, float lse, const float* coefficients,
                           float factor) {
  const float a = coefficients[0], b = coefficients[1], c = coefficients[2];
  sweep_row(row, width, [&](auto size, int column) {
    constexpr int N = decltype(size)::value;
    Floats<N> x = {};
    if (label != NO_LABEL) {
      x = load<N>(row + column);
      EACH(j, N) x[j] = (a * fast_exp(x[j] - lse) + c + (column + j == label - first ? b : 0.f)) * factor;
    }
    store(row + column, x);
  });
}

DEVICE void store_statistics(float* to, const Statistics& own) {
  to[0] = own.largest, to[1] = own.spread, to[2] = own.total, to[3] = own.chosen;
}

KERNEL(THREADS) logit_statistics(float* stats, Matrix logits, const int* labels, int width, int first) {
  const Statistics own = row_statistics(logits.row(blockIdx.x), width, labels ? labels[blockIdx.x] - first : -1);
  if (threadIdx.x == 0) store_statistics(stats + 4 * i64(blockIdx.x), own);
}

KERNEL(THREADS) loss(float* losses, float* lse, const float* stats, const int* labels, int parts, int rows,
                     float smoothing, int vocab) {
  const i64 row = grid_thread();
  if (row >= rows) return;
  Statistics all = {LOWEST, 0.f, 0.f, 0.f};
  for (i64 part = 0; part < parts; ++part) all.largest = fmaxf(all.largest, stats[4 * (part * rows + row)]);
  for (i64 part = 0; part < parts; ++part) {
    const float* own = stats + 4 * (part * rows + row);
    all.spread += own[1] * expf(own[0] - all.largest), all.total += own[2], all.chosen += own[3];
  }
  lse[row] = all.lse();
  all.store_losses(losses + 2 * row, labels[row] != NO_LABEL, smoothing, vocab);
}

KERNEL(THREADS) loss_backward(Matrix logits, const float* lse, const int* labels, int width, int first,
                              const float* coefficients, int coefficient_rows, const float* scale) {
  const int index = gridDim.x - 1 - blockIdx.x;  // the rows that logit_statistics read last are still cached
  if (coefficient_rows > 1) coefficients += 3 * i64(index);
  store_gradient(logits.row(index), width, labels[index], first, lse[index], coefficients, *scale);
}

KERNEL(FUSED_THREADS) cross_entropy(float* losses, float* lse, float* stats, Matrix logits, const int* labels,
                                    int vocab, float smoothing, const float* coefficients, int coefficient_rows,
                                    const float* scale) {
  const i64 index = blockIdx.x;
  const int label = labels[index];
  const Statistics own = row_statistics(logits.row(index), vocab, label);
  if (threadIdx.x == 0) {
    store_statistics(stats + 4 * index, own);
    lse[index] = own.lse();
    own.store_losses(losses + 2 * index, label != NO_LABEL, smoothing, vocab);
  }
  if (coefficient_rows > 1) coefficients += 3 * index;
  store_gradient(logits.row(index), vocab, label, 0, own.lse(), coefficients, *scale);
}

// One element at a time, since the two rows need not be aligned alike.
KERNEL(THREADS) divergence(float* sums, Matrix teacher, Matrix student, const float* teacher_lse,
                           const float* student_lse, int width, float weight, const float* scale) {
  __shared__ float shared[THREADS / 32];
  const i64 index = blockIdx.x;
  Real* theirs = teacher.row(index);
  const Real* own = student.row(index);
  const float factor = weight * *scale;
  float total = 0;
  for (int column = threadIdx.x; column < width; column += THREADS) {
    const float log_p = widen(theirs[column]) - teacher_lse[index], log_q = widen(own[column]) - student_lse[index];
    const float p = fast_exp(log_p);
    total += p * (log_p - log_q);
    Floats<1> gradient;
    gradient[0] = (fast_exp(log_q) - p) * factor;
    store(theirs + column, gradient);
  }
  total = across_block(total, Sum{}, shared);
  if (threadIdx.x == 0) sums[index] = total;
}

// Larger for a better candidate, and never 0. As in NumPy's sort, NaN comes last and -0 equals 0.
DEVICE u64 merit(float x, int column) {
  const unsigned bits = x == 0 ? 0u : __float_as_uint(x);
  const unsigned ordered = x != x ? 0u : bits >> 31 ? ~bits : bits | 0x80000000u;
  return u64(ordered) << 32 | ~unsigned(column);
}

// Each thread offers the best of its columns; only the winner looks again.
KERNEL(THREADS) top(float* values, int* columns, Matrix logits, int width, int count) {
  __shared__ u64 shared[THREADS / 32];
  const Real* row = logits.row(blockIdx.x);
  u64 taken = ~0ull, offer = taken;
  for (int place = 0; place < count; ++place) {
    if (offer == taken) {
      offer = 0;
      sweep_row(row, width, [&](auto size, int column) {
        constexpr int N = decltype(size)::value;
        const auto x = load<N>(row + column);
        EACH(j, N) {
          const u64 own = merit(x[j], column + j);
          if (own < taken && own > offer) offer = own;
        }
      });
    }
    taken = across_block(offer, Max{}, shared);
    if (offer == taken) {
      const int column = ~unsigned(taken);
      columns[i64(blockIdx.x) * count + place] = column;
      values[i64(blockIdx.x) * count + place] = widen(row[column]);
    }
  }
}

// The tokens whose merit is `least` or more.
struct Likeliest { u64 least; int count; float mass; };

struct OfWarps { u64 merits[DRAW_THREADS / 32]; int counts[DRAW_THREADS / 32]; float masses[DRAW_THREADS / 32]; };

struct Distribution {
  OfWarps& shared;
  const float* scores;
  int width;
  float largest, sharpness;

  // The sums always have one order, so more tokens never weigh less.
  METHOD Likeliest from(u64 least) const {
    Likeliest own = {least, 0, 0.f};
    _Pragma("unroll 4") for (int column = threadIdx.x; column < width; column += DRAW_THREADS) {
      const float x = scores[column];
      if (merit(x, column) >= least) own.count += 1, own.mass += fast_exp2((x - largest) * sharpness);
    }
    return {least, across_block(own.count, Sum{}, shared.counts), across_block(own.mass, Sum{}, shared.masses)};
  }

  // The fewest of `enough` that reach a count and a mass. Bisecting the merits spares a sort.
  METHOD Likeliest fewest(Likeliest enough, int count, float mass) const {
    for (Likeliest too_few = {~0ull, 0, 0.f}; enough.count - too_few.count > 1;) {
      const Likeliest some = from(enough.least + (too_few.least - enough.least) / 2);
      if (some.count >= count && some.mass >= mass) enough = some;
      else too_few = some;
    }
    return enough;
  }

  // The column of the best token, or of the worst whose merit is `least` or more.
  METHOD int extreme(bool best, u64 least = 0) const {
    u64 offer = 0;
    for (int column = threadIdx.x; column < width; column += DRAW_THREADS) {
      const u64 own = merit(scores[column], column);
      if (own >= least) offer = Max{}(offer, best ? own : ~own);
    }
    offer = across_block(offer, Max{}, shared.merits);
    return best ? ~unsigned(offer) : unsigned(offer);
  }
};

// `Drawing.choose` in drawing.py. A block takes draws in turn, each through its own row of `space`.
KERNEL(DRAW_THREADS) draw(int* tokens, float* values, float* space, Matrix logits, int width, int draws,
                          const int* rows, const float* chances, const int* seen, int most_seen, float penalty,
                          const int* banned, int most_banned, float temperature, int top_k, float top_p) {
  __shared__ OfWarps shared;
  float* scores = space + i64(blockIdx.x) * width;
  for (i64 index = blockIdx.x; index < draws; index += gridDim.x) {
    const Real* row = logits.row(rows[index]);
    for (int column = threadIdx.x; column < width; column += DRAW_THREADS) scores[column] = widen(row[column]);
    __syncthreads();
    for (int place = threadIdx.x; place < most_seen; place += DRAW_THREADS) {
      if (const int column = seen[index * most_seen + place]; column >= 0) {
        const float x = widen(row[column]);
        scores[column] = x < 0 ? x * penalty : x / penalty;
      }
    }
    __syncthreads();
    for (int place = threadIdx.x; place < most_banned; place += DRAW_THREADS)
      if (const int column = banned[index * most_banned + place]; column >= 0) scores[column] = MINUS_INFINITY;
    __syncthreads();

    Distribution all = {shared, scores, width};
    int token = all.extreme(true);
    if (temperature > 0) {
      all.largest = scores[token], all.sharpness = LOG2_E / fmaxf(temperature, 1e-30f);
      Likeliest kept = all.from(0);
      if (top_k) kept = all.fewest(kept, top_k, 0.f);
      if (top_p < 1) kept = all.fewest(kept, 1, top_p * kept.mass);
      token = all.extreme(false, all.fewest(kept, 1, chances[index] * kept.mass).least);
    }
    if (threadIdx.x == 0) tokens[index] = token, values[index] = widen(row[token]);
  }
}
