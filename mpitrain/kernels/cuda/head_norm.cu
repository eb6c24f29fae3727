// RMS norm of each head, which is WIDTH wide. HEAD_THREADS lanes of a warp keep a head in registers.

using Vector = Floats<VECTOR>;
constexpr int THREADS = 256, HEADS_AT_ONCE = THREADS / HEAD_THREADS;
constexpr int CHUNKS = (WIDTH / VECTOR + HEAD_THREADS - 1) / HEAD_THREADS;

DEVICE int column_of(int chunk) { return (chunk * HEAD_THREADS + threadIdx.x % HEAD_THREADS) * VECTOR; }

// Heads are numbered through all rows. Lanes beyond the last still take part in their warp's shuffles, with zeros.
struct Head {
  i64 number;
  int row, offset;
  bool exists;

  METHOD Head(i64 first, int rows, int heads)
      : number(first + threadIdx.x / HEAD_THREADS), row(number / heads), offset(number % heads * WIDTH),
        exists(row < rows) {}
  METHOD bool holds(int chunk) const { return exists && column_of(chunk) < WIDTH; }
  METHOD Real* in(Matrix x, int chunk) const { return x.row(row) + offset + column_of(chunk); }
  METHOD Vector read(Matrix x, int chunk) const { return load_raw<VECTOR>(in(x, chunk), holds(chunk)).wide(); }
};

KERNEL(THREADS) head_norm(Matrix out, float* inverse_rms, Matrix x, const Real* weight, int rows, int heads,
                          float epsilon) {
  const Head head(i64(blockIdx.x) * HEADS_AT_ONCE, rows, heads);
  Vector values[CHUNKS];
  float squares = 0;
  EACH(c, CHUNKS) values[c] = head.read(x, c);
  EACH(c, CHUNKS) EACH(j, VECTOR) squares += values[c][j] * values[c][j];
  const float inverse = rsqrtf(across_lanes<HEAD_THREADS>(squares, Sum{}) / WIDTH + epsilon);
  if (head.exists && column_of(0) == 0) inverse_rms[head.number] = inverse;
  EACH(c, CHUNKS) if (head.holds(c)) {
    const Vector gain = load<VECTOR>(weight + column_of(c));
    EACH(j, VECTOR) values[c][j] *= inverse * gain[j];
    store(head.in(out, c), values[c]);
  }
}

// partials is null, or [gridDim.x, WIDTH] for each block's share of dweight.
KERNEL(THREADS) head_norm_backward(Matrix dx, float* partials, Matrix dy, Matrix x, const float* inverse_rms,
                                   const Real* weight, int rows, int heads) {
  Vector gain[CHUNKS], dweight[CHUNKS] = {};
  EACH(c, CHUNKS) gain[c] = load_raw<VECTOR>(weight + column_of(c), column_of(c) < WIDTH).wide();
  for (i64 first = blockIdx.x * HEADS_AT_ONCE; first < i64(rows) * heads; first += gridDim.x * HEADS_AT_ONCE) {
    const Head head(first, rows, heads);
    const float inverse = head.exists ? inverse_rms[head.number] : 0.f;
    Vector normed[CHUNKS], slope[CHUNKS];
    float along = 0;
    EACH(c, CHUNKS) normed[c] = head.read(x, c), slope[c] = head.read(dy, c);
    EACH(c, CHUNKS) EACH(j, VECTOR) {
      normed[c][j] *= inverse;
      dweight[c][j] += slope[c][j] * normed[c][j];
      slope[c][j] *= gain[c][j];
      along += slope[c][j] * normed[c][j];
    }
    along = across_lanes<HEAD_THREADS>(along, Sum{}) / WIDTH;
    EACH(c, CHUNKS) if (head.holds(c)) {
      EACH(j, VECTOR) slope[c][j] = (slope[c][j] - normed[c][j] * along) * inverse;
      store(head.in(dx, c), slope[c]);
    }
  }
  if (!partials) return;
  __shared__ Packed<float, VECTOR> shared[HEADS_AT_ONCE][WIDTH / VECTOR];
  EACH(c, CHUNKS) if (column_of(c) < WIDTH)
    store(shared[threadIdx.x / HEAD_THREADS][column_of(c) / VECTOR].at, dweight[c]);
  __syncthreads();
  for (int column = threadIdx.x; column < WIDTH; column += THREADS) {
    float total = 0;
    for (int other = 0; other < HEADS_AT_ONCE; ++other) total += shared[other][column / VECTOR].at[column % VECTOR];
    partials[i64(blockIdx.x) * WIDTH + column] = total;
  }
}
