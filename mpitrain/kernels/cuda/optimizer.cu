// The gradient's norm, and AdamW. `In` is the type of what is squared.

KERNEL(256) sum_squares(double* partials, const In* x, i64 count, i64 aligned) {
  __shared__ double shared[8];
  double total = 0;
  sweep<4, 4>(count, aligned, grid_thread(), grid_threads(), [&](auto size, i64 i) {
    constexpr int N = decltype(size)::value;
    const auto values = load<N>(x + i);
    EACH(j, N) total += double(values[j]) * double(values[j]);
  });
  total = across_block(total, Sum{}, shared);
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

KERNEL(256) add_total(double* total, const double* partials, int parts) {
  __shared__ double shared[8];
  double sum = 0;
  for (int part = threadIdx.x; part < parts; part += 256) sum += partials[part];
  sum = across_block(sum, Sum{}, shared);
  if (threadIdx.x == 0) *total += sum;
}

// The host works these out in float64: 1 - beta2 would lose four digits here.
struct alignas(8) Adam {
  float gradient_scale, beta1, rest1, beta2, rest2, step_size, correction2, epsilon, decay;
};

// Flat arrays of one length. It owns the blocks from `first_block` on, which take four elements a thread.
struct Range {
  float* master;
  Real* narrow;
  float *first_moment, *second_moment;
  const float* gradient;
  i64 count, aligned, decay_from;
  int first_block, blocks;
  float lr_scale, decay_scale;
};

DEVICE void update(const Range& range, const Adam& adam) {
  const float step_size = adam.step_size * range.lr_scale, decay = adam.decay * range.decay_scale;
  const i64 thread = grid_thread() - i64(range.first_block) * blockDim.x;
  sweep<4>(range.count, range.aligned, thread, i64(range.blocks) * blockDim.x, [&](auto size, i64 i) {
    constexpr int N = decltype(size)::value;
    auto weight = load<N>(range.master + i);
    auto first = load<N>(range.first_moment + i), second = load<N>(range.second_moment + i);
    const auto slope = load<N>(range.gradient + i);
    EACH(j, N) {  // explicit fmaf: a weight must get the same bits in a vector as alone
      const float scaled = slope[j] * adam.gradient_scale;
      first[j] = fmaf(adam.beta1, first[j], adam.rest1 * scaled);
      second[j] = fmaf(adam.beta2, second[j], adam.rest2 * scaled * scaled);
      const float move = first[j] / (sqrtf(second[j] * adam.correction2) + adam.epsilon);
      if (i + j >= range.decay_from) weight[j] = fmaf(-decay, weight[j], weight[j]);
      weight[j] = fmaf(-step_size, move, weight[j]);
    }
    store(range.master + i, weight);
    store(range.first_moment + i, first);
    store(range.second_moment + i, second);
    if (range.narrow) store(range.narrow + i, weight);
  });
}

KERNEL(256) adamw(Range range, Adam adam) { update(range, adam); }

// `table` holds `count` ranges, in the order of their blocks.
KERNEL(256) adamw_ranges(const unsigned char* table, int count, Adam adam) {
  const Range* ranges = reinterpret_cast<const Range*>(table);
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (ranges[middle].first_block <= int(blockIdx.x)) low = middle;
    else high = middle - 1;
  }
  const Range own = ranges[low];
  update(own, adam);
}
