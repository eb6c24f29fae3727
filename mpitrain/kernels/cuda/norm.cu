// Layer and RMS norm. ROW_THREADS threads keep a row in registers, CHUNKS vectors each. They are a warp,
// or else the whole block of THREADS.

using Vector = Floats<VECTOR>;
constexpr int ROWS_AT_ONCE = THREADS / ROW_THREADS;

DEVICE int column_of(int chunk) { return (chunk * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR; }

DEVICE float row_sum(float x) {
  if constexpr (ROW_THREADS == 32) return across_lanes(x, Sum{});
  __shared__ float shared[THREADS / 32];
  return across_block(x, Sum{}, shared);
}

// Zeros beyond the row's end.
struct Row {
  Raw<Real, VECTOR> chunks[CHUNKS];
  METHOD Row(const Real* row, int width, bool wanted = true) {
    EACH(c, CHUNKS) chunks[c] = load_raw<VECTOR>(row + column_of(c), wanted && column_of(c) < width);
  }
  METHOD Vector operator[](int chunk) const { return chunks[chunk].wide(); }
};

KERNEL(THREADS) norm_forward(Real* out, float* stats, const Real* x, const Real* weight, const Real* bias, int rows,
                             int width, float epsilon, int center) {
  const i64 row = blockIdx.x * ROWS_AT_ONCE + threadIdx.x / ROW_THREADS;
  if (row >= rows) return;
  const Row input(x + row * width, width);
  Vector values[CHUNKS];
  float sum = 0, squares = 0;
  EACH(c, CHUNKS) values[c] = input[c];
  EACH(c, CHUNKS) EACH(j, VECTOR) sum += values[c][j];
  const float mean = center ? row_sum(sum) / width : 0.f;
  EACH(c, CHUNKS) if (column_of(c) < width) EACH(j, VECTOR) {
    values[c][j] -= mean;
    squares += values[c][j] * values[c][j];
  }
  const float inverse = rsqrtf(row_sum(squares) / width + epsilon);
  if (threadIdx.x % ROW_THREADS == 0) stats[2 * row] = mean, stats[2 * row + 1] = inverse;
  const Row gain(weight, width), shift(bias, width, bias);
  EACH(c, CHUNKS) if (column_of(c) < width) {
    EACH(j, VECTOR) values[c][j] = values[c][j] * inverse * gain[c][j] + shift[c][j];
    store(out + row * width + column_of(c), values[c]);
  }
}

DEVICE void store_partials(float* to, const Vector (&sums)[CHUNKS], int width) {
  __shared__ Packed<float, VECTOR> shared[ROWS_AT_ONCE > 1 ? THREADS : 1];
  EACH(c, CHUNKS) {
    const int first = c * ROW_THREADS * VECTOR;
    if constexpr (ROWS_AT_ONCE > 1) store_block_sums<ROWS_AT_ONCE>(to + first, width - first, sums[c], shared->at);
    else if (column_of(c) < width) store(to + column_of(c), sums[c]);
  }
}

// partials [2, gridDim.x, width] gets each block's share of dweight, then of dbias.
KERNEL(THREADS, RESIDENT) norm_backward(Real* dx, float* partials, const Real* dy, const Real* x, const float* stats,
                                        const Real* weight, int rows, int width, int center, int add) {
  Vector dweight[CHUNKS] = {}, dbias[CHUNKS] = {};
  for (i64 row = blockIdx.x * ROWS_AT_ONCE + threadIdx.x / ROW_THREADS; row < rows; row += gridDim.x * ROWS_AT_ONCE) {
    const Row input(x + row * width, width), doutput(dy + row * width, width), before(dx + row * width, width, add);
    const Row gain(weight, width);
    Vector normed[CHUNKS], slope[CHUNKS];
    const float mean = stats[2 * row], inverse = stats[2 * row + 1];
    float along = 0, level = 0;
    EACH(c, CHUNKS) {
      EACH(j, VECTOR) {
        normed[c][j] = (input[c][j] - mean) * inverse;
        dweight[c][j] += doutput[c][j] * normed[c][j];
        dbias[c][j] += doutput[c][j];
        slope[c][j] = doutput[c][j] * gain[c][j];
        along += slope[c][j] * normed[c][j];
        level += slope[c][j];
      }
    }
    along = row_sum(along) / width;
    level = center ? row_sum(level) / width : 0.f;
    EACH(c, CHUNKS) if (column_of(c) < width) {
      EACH(j, VECTOR) slope[c][j] = (slope[c][j] - normed[c][j] * along - level) * inverse + before[c][j];
      store(dx + row * width + column_of(c), slope[c]);
    }
  }
  store_partials(partials + i64(blockIdx.x) * width, dweight, width);
  store_partials(partials + i64(gridDim.x + blockIdx.x) * width, dbias, width);
}
