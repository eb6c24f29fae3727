// What all kernels share: vector loads, sums in a fixed order, and dropout. `Real` is the type of activations.

using i64 = long long;
using u64 = unsigned long long;

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLLED _Pragma("unroll")
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); ++i)
#define MINUS_INFINITY __uint_as_float(0xff800000u)

[[maybe_unused]] constexpr unsigned ALL_LANES = 0xffffffffu;
[[maybe_unused]] constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f, LOWEST = -3.402823466e38f;

// Hands a constant to a generic lambda.
template <int N> struct Constant { static constexpr int value = N; };

// Columns of a wider matrix.
struct Matrix {
  Real* data;
  int stride;
  METHOD Real* row(int index) const { return data + i64(index) * stride; }
};

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE i64 grid_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE i64 grid_threads() { return i64(gridDim.x) * blockDim.x; }
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// Conversions

template <class E> DEVICE E widen(E x) { return x; }
template <class E, class Wide> DEVICE void assign(E& out, Wide x) { out = E(x); }
template <class Wide> DEVICE void assign(bfloat16& out, Wide x) { out.bits = narrow_pair(out, x, 0); }
template <class Wide> DEVICE void assign(float16& out, Wide x) { out.bits = narrow_pair(out, x, 0); }

// N neighbours, which move in instructions of up to 16 bytes and must be aligned to match.

template <class E, int N> struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Packed { E at[N]; };

template <int N> struct Floats {
  float at[N];
  METHOD float& operator[](int i) { return at[i]; }
  METHOD float operator[](int i) const { return at[i]; }
};

// Values as they were loaded. A warp stalls at the first use of a load, so all loads should come before `wide`.
template <class E, int N, bool PAIRED = sizeof(E) == 2 && (N > 1)> struct Raw {
  Packed<E, N> packed;
  METHOD Floats<N> wide() const {
    Floats<N> x;
    EACH(i, N) x[i] = widen(packed.at[i]);
    return x;
  }
};

template <class E, int N> struct Raw<E, N, true> {
  Packed<unsigned, N / 2> packed;
  METHOD Floats<N> wide() const {
    Floats<N> x;
    EACH(i, N) x[i] = widen(E{static_cast<unsigned short>(packed.at[i / 2] >> i % 2 * 16)});
    return x;
  }
};

// Zeros unless `wanted`.
template <int N, class E> DEVICE Raw<E, N> load_raw(const E* from, bool wanted = true) {
  Raw<E, N> raw = {};
  if (wanted) raw.packed = *reinterpret_cast<const decltype(raw.packed)*>(from);
  return raw;
}

template <int N, class E> DEVICE Floats<N> load(const E* from) { return load_raw<N>(from).wide(); }

template <int N, class E> DEVICE void store(E* to, const Floats<N>& x) {
  if constexpr (sizeof(E) == 2 && N > 1) {
    Packed<unsigned, N / 2> pairs;
    EACH(i, N / 2) pairs.at[i] = narrow_pair(E{}, x[2 * i], x[2 * i + 1]);
    *reinterpret_cast<Packed<unsigned, N / 2>*>(to) = pairs;
  } else {
    Packed<E, N> packed = {};
    EACH(i, N) assign(packed.at[i], x[i]);
    *reinterpret_cast<Packed<E, N>*>(to) = packed;
  }
}

// Calls visit(Constant<N>, index) over 0..count: N at a time from `aligned` on, and singly at both ends.
template <int N, int UNROLL = 1, class Index, class Visit>
DEVICE void sweep(Index count, Index aligned, Index thread, Index threads, Visit visit) {
  const Index end = aligned + (count - aligned) / N * N;
  _Pragma("unroll UNROLL") for (Index i = aligned + thread * N; i < end; i += threads * N) visit(Constant<N>{}, i);
  _Pragma("unroll 1") for (Index i = thread; i < count - (end - aligned); i += threads)
    visit(Constant<1>{}, i < aligned ? i : i + (end - aligned));
}

// Reductions. Every thread gets the same bits.

struct Sum { template <class V> METHOD V operator()(V a, V b) const { return a + b; } };
struct Max {
  METHOD float operator()(float a, float b) const { return fmaxf(a, b); }
  METHOD u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

template <int LANES = 32, class V, class Join> DEVICE V across_lanes(V x, Join join) {
  UNROLLED for (int step = LANES / 2; step > 0; step /= 2) x = join(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// `shared` holds a value for each warp.
template <class V, class Join> DEVICE V across_block(V x, Join join, V* shared) {
  x = across_lanes(x, join);
  if (lane() == 0) shared[warp()] = x;
  __syncthreads();
  x = shared[0];
  for (int other = 1; other < blockDim.x / 32; ++other) x = join(x, shared[other]);
  __syncthreads();
  return x;
}

// Each warp of the block holds sums of the same 32 N columns, of which `count` exist. Stores their total.
template <int WARPS, int N> DEVICE void store_block_sums(float* to, int count, const Floats<N>& sums, float* shared) {
  store(shared + threadIdx.x * N, sums);
  __syncthreads();
  _Pragma("unroll 1") for (int column = threadIdx.x; column < min(count, 32 * N); column += WARPS * 32) {
    float total = 0;
    EACH(other, WARPS) total += shared[other * 32 * N + column];
    to[column] = total;
  }
  __syncthreads();
}

// The bits of `kept` in random.py.
struct Dropout {
  const u64* key;  // null for no dropout
  const int* token_indices;
  unsigned site, first_column, threshold;
  float gain;

  METHOD u64 row_key(int row) const {
    u64 x = *key + (u64(i64(token_indices[row])) + (u64(site) << 32)) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return x ^ x >> 31;
  }

  METHOD float factor(u64 row_key, unsigned global_column) const {
    unsigned x = unsigned(row_key) + global_column;
    x = (x ^ x >> 16) * 0x7FEB352Du ^ unsigned(row_key >> 32);
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return (x ^ x >> 16) >= threshold ? gain : 0.f;
  }

  template <int N> METHOD Floats<N> factors(int row, int column) const {
    Floats<N> x;
    EACH(i, N) x[i] = 1;
    if (!key) return x;
    const u64 own = row_key(row);
    EACH(i, N) x[i] = factor(own, first_column + column + i);
    return x;
  }
};
