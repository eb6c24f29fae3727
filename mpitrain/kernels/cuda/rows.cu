// Residuals, sums of rows, embeddings and rotary positions. A thread handles VECTOR neighbouring columns.

using Vector = Floats<VECTOR>;

KERNEL(256) residual(Real* out, const Real* x, const Real* branch, const Real* bias, int rows, int width,
                     Dropout dropout) {
  const i64 i = grid_thread() * VECTOR, row = i / width;
  if (row >= rows) return;
  const int column = i - row * width;
  const auto added = load_raw<VECTOR>(branch + i), trunk = load_raw<VECTOR>(x + i, x);
  const auto shift = load_raw<VECTOR>(bias + column, bias);
  Vector sum = dropout.factors<VECTOR>(row, column);
  EACH(j, VECTOR) sum[j] = trunk.wide()[j] + sum[j] * (added.wide()[j] + shift.wide()[j]);
  store(out + i, sum);
}

// dbranch = dropout(dy), and the sums of its rows as partials [gridDim.y, width]; either may be null.
KERNEL(256, 4) residual_backward(Real* dbranch, float* partials, const Real* dy, int rows, int width, Dropout dropout) {
  constexpr int WARPS = 8, AHEAD = 4;
  __shared__ Packed<float, VECTOR> shared[WARPS * 32];
  const int first = blockIdx.x * 32 * VECTOR, column = first + lane() * VECTOR;
  Vector sums = {};
  for (int top = (blockIdx.y * WARPS + warp()) * AHEAD; top < rows && column < width;
       top += gridDim.y * WARPS * AHEAD) {
    Raw<Real, VECTOR> loaded[AHEAD];  // all at once: the compiler may not move one past a store to dbranch
    EACH(r, AHEAD) loaded[r] = load_raw<VECTOR>(dy + i64(top + r) * width + column, top + r < rows);
    EACH(r, AHEAD) if (top + r < rows) {
      Vector values = dropout.factors<VECTOR>(top + r, column);
      EACH(j, VECTOR) values[j] *= loaded[r].wide()[j];
      if (dbranch) store(dbranch + i64(top + r) * width + column, values);
      EACH(j, VECTOR) sums[j] += values[j];
    }
  }
  if (partials)
    store_block_sums<WARPS>(partials + i64(blockIdx.y) * width + first, width - first, sums, shared->at);
}

// Adds up partials [gridDim.y, parts, width] into `first` and, if gridDim.y is 2, `second`.
KERNEL(256) add_partials(float* first, float* second, const float* partials, int parts, int width) {
  __shared__ float shared[8][8];
  const int column = blockIdx.x * 8 + threadIdx.x % 8;
  float sum = 0;
  if (column < width) {
    _Pragma("unroll 8") for (int part = threadIdx.x / 8; part < parts; part += 32)
      sum += partials[(i64(blockIdx.y) * parts + part) * width + column];
  }
  sum += __shfl_xor_sync(ALL_LANES, sum, 8);
  sum += __shfl_xor_sync(ALL_LANES, sum, 16);
  if (lane() < 8) shared[warp()][lane()] = sum;
  __syncthreads();
  if (threadIdx.x < 8 && column < width) {
    EACH(other, 7) sum += shared[other + 1][threadIdx.x];
    (blockIdx.y ? second : first)[column] += sum;
  }
}

KERNEL(256) embed(Real* out, const Real* table, int rows, int width, const int* ids, int first, int held, float scale) {
  const i64 i = grid_thread() * VECTOR, row = i / width;
  if (row >= rows) return;
  const int id = ids[row] - first;
  if (id < 0 || id >= held) return;
  Vector sum = load<VECTOR>(out + i);
  const Vector entry = load<VECTOR>(table + i64(id) * width + (i - row * width));
  EACH(j, VECTOR) sum[j] += scale * entry[j];
  store(out + i, sum);
}

KERNEL(256) place_rows(Real* out, Matrix x, int rows, int width, const int* places) {
  const i64 i = grid_thread() * VECTOR, row = i / width;
  if (row >= rows) return;
  const int column = i - row * width;
  store(out + i64(places[row]) * width + column, load<VECTOR>(x.row(row) + column));
}

// No atomics and no sort: a warp owns some columns of the ids that end in its number (the count of warps is a
// power of two). It lists their rows in order, and adds a run of equal ids in registers.
KERNEL(128) embed_backward(float* dtable, const Real* dy, int rows, int width, const int* ids, int first, int held,
                           float scale) {
  constexpr int AHEAD = 8, SCAN = 32 * AHEAD;
  __shared__ int shared_rows[4][2 * SCAN], shared_ids[4][2 * SCAN];
  int *listed_rows = shared_rows[warp()], *listed_ids = shared_ids[warp()];
  const int owner = blockIdx.x * 4 + warp(), last_owner = gridDim.x * 4 - 1;
  const int column = (blockIdx.y * 32 + lane()) * VECTOR;
  int listed = 0, run = -1;
  Vector sum = {};
  auto end_run = [&] {
    if (run < 0) return;
    float* entry = dtable + i64(run) * width + column;
    Vector total = load<VECTOR>(entry);
    EACH(j, VECTOR) total[j] += scale * sum[j];
    store(entry, total);
    sum = {};
  };

  for (int top = 0; top < rows; top += SCAN) {
    int seen[AHEAD];
    EACH(r, AHEAD) seen[r] = top + 32 * r + lane() < rows ? ids[top + 32 * r + lane()] - first : -1;
    EACH(r, AHEAD) {
      const bool owned = seen[r] >= 0 && seen[r] < held && (seen[r] & last_owner) == owner;
      const unsigned found = __ballot_sync(ALL_LANES, owned);
      const int place = listed + __popc(found & ((1u << lane()) - 1));
      if (owned) listed_rows[place] = top + 32 * r + lane(), listed_ids[place] = seen[r];
      listed += __popc(found);
    }
    if (listed <= SCAN && top + SCAN < rows) continue;
    __syncwarp();
    for (int place = 0; place < listed && column < width; place += AHEAD) {
      Vector values[AHEAD];
      EACH(r, AHEAD) values[r] = load<VECTOR>(dy + i64(listed_rows[min(place + r, listed - 1)]) * width + column);
      EACH(r, AHEAD) if (place + r < listed) {
        if (listed_ids[place + r] != run) end_run();
        run = listed_ids[place + r];
        EACH(j, VECTOR) sum[j] += values[r][j];
      }
    }
    __syncwarp();
    listed = 0;
  }
  end_run();
}

KERNEL(256) rotate(Matrix x, const int* positions, const float* table, int rows, int heads, int head_width,
                   int half, float sign) {
  const i64 i = grid_thread() * VECTOR, row = i / (heads * half);
  if (row >= rows) return;
  const int pair = i - row * heads * half, column = pair % half;
  Real* own = x.row(row) + pair / half * head_width + column;
  const float* angles = table + i64(positions[row]) * 2 * half + column;
  const Vector sine = load<VECTOR>(angles), cosine = load<VECTOR>(angles + half);
  const Vector left = load<VECTOR>(own), right = load<VECTOR>(own + half);
  Vector new_left, new_right;
  EACH(j, VECTOR) {
    new_left[j] = left[j] * cosine[j] - right[j] * sine[j] * sign;
    new_right[j] = right[j] * cosine[j] + left[j] * sine[j] * sign;
  }
  store(own, new_left);
  store(own + half, new_right);
}
