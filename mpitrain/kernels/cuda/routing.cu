// A router's gates, and the moves of rows to experts and back.

using Vector = Floats<VECTOR>;

// What a warp finds of `count` logits, given as a function of their number.
struct Softmax {
  float peak, total;
  METHOD float operator()(float logit) const { return fast_exp(logit - peak) / total; }
};

template <class Logit> DEVICE Softmax softmax_over(int count, Logit logit) {
  float peak = LOWEST, total = 0;
  for (int i = lane(); i < count; i += 32) peak = fmaxf(peak, logit(i));
  peak = across_lanes(peak, Max{});
  for (int i = lane(); i < count; i += 32) total += fast_exp(logit(i) - peak);
  return {peak, across_lanes(total, Sum{})};
}

// A warp to a row.
KERNEL(256) gate(float* gates, const Real* logits, const int* chosen, int rows, int experts, int k, int sum_to_one) {
  const i64 row = grid_thread() / 32;
  if (row >= rows) return;
  logits += row * experts, chosen += row * k;
  const Softmax softmax =
      softmax_over(sum_to_one ? k : experts, [&](int i) { return widen(logits[sum_to_one ? chosen[i] : i]); });
  for (int j = lane(); j < k; j += 32) gates[row * k + j] = softmax(widen(logits[chosen[j]]));
}

// A warp to a row. `pressure` may be null.
KERNEL(256) gate_backward(Real* dlogits, const float* dgates, const float* gates, const Real* logits, const int* chosen,
                          const float* pressure, int rows, int experts, int k, int sum_to_one) {
  const i64 row = grid_thread() / 32;
  if (row >= rows) return;
  logits += row * experts, chosen += row * k, gates += row * k, dgates += row * k;
  const Softmax softmax = softmax_over(experts, [&](int e) { return widen(logits[e]); });
  float along = 0, mean = 0;
  for (int j = lane(); j < k; j += 32) along += gates[j] * dgates[j];
  for (int e = lane(); e < experts && pressure; e += 32) mean += softmax(widen(logits[e])) * pressure[e];
  along = across_lanes(along, Sum{});
  const float among_chosen = sum_to_one ? along : 0.f, among_all = across_lanes(mean, Sum{}) + (along - among_chosen);
  for (int e = lane(); e < experts; e += 32) {
    float gradient = softmax(widen(logits[e])) * ((pressure ? pressure[e] : 0.f) - among_all);
    for (int j = 0; j < k; ++j)
      if (chosen[j] == e) gradient += gates[j] * (dgates[j] - among_chosen);
    assign(dlogits[row * experts + e], gradient);
  }
}

// A thread to VECTOR columns. `gates` may be null.
KERNEL(256) mix_rows(Real* out, const Real* x, int rows, int width, const int* places, const float* gates, int k) {
  const i64 i = grid_thread() * VECTOR, row = i / width;
  if (row >= rows) return;
  Vector sum = {};
  for (int j = 0; j < k; ++j) {
    const Vector term = load<VECTOR>(x + i64(places[row * k + j]) * width + (i - row * width));
    const float weight = gates ? gates[row * k + j] : 1.f;
    EACH(c, VECTOR) sum[c] += weight * term[c];
  }
  store(out + i, sum);
}

// A warp to each of the rows * k places.
KERNEL(256) mix_rows_backward(Real* dx, float* dgates, const Real* dout, const Real* x, const int* places,
                              const float* gates, int rows, int width, int k) {
  const i64 i = grid_thread() / 32, row = i / k;
  if (row >= rows) return;
  const i64 start = i64(places[i]) * width;
  const float weight = gates[i];
  float along = 0;
  for (int column = lane() * VECTOR; column < width; column += 32 * VECTOR) {
    Vector gradient = load<VECTOR>(dout + row * width + column);
    const Vector term = load<VECTOR>(x + start + column);
    EACH(c, VECTOR) along += gradient[c] * term[c], gradient[c] *= weight;
    store(dx + start + column, gradient);
  }
  along = across_lanes(along, Sum{});
  if (lane() == 0) dgates[i] = along;
}
