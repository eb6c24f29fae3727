// A row has each head's strength, and then each head's step or log decay.

DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

DEVICE float softplus(float x) {
  const float small = expf(-fmaxf(x, -x)), rounded = (1 + small) - 1;  // Their ratio makes up for the rounding.
  return fmaxf(x, 0.f) + (rounded > 0 ? logf(1 + small) * small / rounded : small);
}

KERNEL(256) delta_gates(float* gates, Matrix x, const Real* log_rate, const Real* step_bias, int rows, int heads) {
  const int row = grid_thread() / heads, head = grid_thread() % heads;
  if (row >= rows) return;
  float* own = gates + i64(row) * 2 * heads + head;
  own[0] = sigmoid(widen(x.row(row)[head]));
  own[heads] = -expf(widen(log_rate[head])) * softplus(widen(x.row(row)[heads + head]) + widen(step_bias[head]));
}

// A block has a head. A frozen parameter's gradient is null.
KERNEL(256) delta_gates_backward(Matrix dx, float* dlog_rate, float* dstep_bias, const float* dgates, Matrix x,
                                 const Real* log_rate, const Real* step_bias, int rows, int heads) {
  __shared__ float shared[8];
  const int head = blockIdx.x;
  const float rate = expf(widen(log_rate[head])), bias = widen(step_bias[head]);
  float rate_sum = 0, bias_sum = 0;
  for (int row = threadIdx.x; row < rows; row += 256) {
    const float* own = dgates + i64(row) * 2 * heads + head;
    const float strength = sigmoid(widen(x.row(row)[head])), step = widen(x.row(row)[heads + head]) + bias;
    const float slope = -rate * own[heads], dstep = slope * sigmoid(step);
    assign(dx.row(row)[head], own[0] * strength * (1 - strength));
    assign(dx.row(row)[heads + head], dstep);
    rate_sum += slope * softplus(step), bias_sum += dstep;
  }
  rate_sum = across_block(rate_sum, Sum{}, shared), bias_sum = across_block(bias_sum, Sum{}, shared);
  if (threadIdx.x == 0 && dlog_rate) dlog_rate[head] += rate_sum;
  if (threadIdx.x == 0 && dstep_bias) dstep_bias[head] += bias_sum;
}
