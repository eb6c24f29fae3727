// The activation KIND, with dropout. GATED rows of x hold the input, then as many factors.

using Vector = Floats<VECTOR>;

struct Function { float value, slope; };

DEVICE Function times(float x, Function gate) { return {x * gate.value, gate.value + x * gate.slope}; }

DEVICE Function sigmoid(float x) {
  const float value = __fdividef(1.f, 1.f + fast_exp(-x));
  return {value, value * (1 - value)};
}

DEVICE Function relu(float x) { return times(x, {x > 0 ? 1.f : 0.f, 0.f}); }

DEVICE Function gelu(float x) {
  return times(x, {0.5f + 0.5f * erff(x * 0.70710678f), 0.39894228f * fast_exp(-0.5f * x * x)});
}

DEVICE Function gelu_tanh(float x) {
  constexpr float STEEPNESS = 1.59576912f, CUBIC = 0.044715f * STEEPNESS;
  const Function gate = sigmoid(x * (STEEPNESS + CUBIC * x * x));
  return times(x, {gate.value, gate.slope * (STEEPNESS + 3 * CUBIC * x * x)});
}

DEVICE Function silu(float x) { return times(x, sigmoid(x)); }

KERNEL(256) activate(Real* out, const Real* x, int rows, int width, Dropout dropout) {
  const i64 i = grid_thread() * VECTOR, row = i / width, in_x = GATED ? i + row * width : i;
  if (row >= rows) return;
  const auto input = load_raw<VECTOR>(x + in_x), factor = load_raw<VECTOR>(x + in_x + width, GATED);
  Vector value = dropout.factors<VECTOR>(row, i - row * width);
  EACH(j, VECTOR) value[j] *= KIND(input.wide()[j]).value * (GATED ? factor.wide()[j] : 1.f);
  store(out + i, value);
}

// The backward pass of one vector. Loading and storing are apart, so that several loads can be in flight.
struct Backward {
  Raw<Real, VECTOR> input, factor, slope;

  METHOD static i64 in_x(i64 row, int column, int width) { return row * width * (GATED ? 2 : 1) + column; }

  METHOD void read(const Real* dy, const Real* x, i64 row, int column, int width) {
    input = load_raw<VECTOR>(x + in_x(row, column, width));
    factor = load_raw<VECTOR>(x + in_x(row, column, width) + width, GATED);
    slope = load_raw<VECTOR>(dy + row * width + column);
  }

  // Also adds the gradients of the input and of the factor to `sums`.
  METHOD void write(Real* dx, Vector (&sums)[2], i64 row, int column, int width, const Dropout& dropout) const {
    const Vector kept = dropout.factors<VECTOR>(row, column);
    Vector dinput, dfactor;
    EACH(j, VECTOR) {
      const float dvalue = slope.wide()[j] * kept[j];
      const Function own = KIND(input.wide()[j]);
      dfactor[j] = dvalue * own.value;
      dinput[j] = dvalue * own.slope * (GATED ? factor.wide()[j] : 1.f);
      sums[0][j] += dinput[j], sums[1][j] += dfactor[j];
    }
    if (GATED) store(dx + in_x(row, column, width) + width, dfactor);
    store(dx + in_x(row, column, width), dinput);
  }
};

KERNEL(256) activate_backward(Real* dx, const Real* dy, const Real* x, int rows, int width, Dropout dropout) {
  const i64 i = grid_thread() * VECTOR, row = i / width;
  if (row >= rows) return;
  Backward own;
  Vector unused[2] = {};
  own.read(dy, x, row, i - row * width, width);
  own.write(dx, unused, row, i - row * width, width, dropout);
}

// partials [gridDim.y, the width of x] gets each block's sum of the rows of dx. The grid is residual_backward's.
KERNEL(256, 2) bias_activate_backward(Real* dx, float* partials, const Real* dy, const Real* x, int rows, int width,
                                      Dropout dropout) {
  constexpr int WARPS = 8, AHEAD = 4;
  __shared__ Packed<float, VECTOR> shared[WARPS * 32];
  const int first = blockIdx.x * 32 * VECTOR, column = first + lane() * VECTOR;
  Vector sums[2] = {};
  for (int top = (blockIdx.y * WARPS + warp()) * AHEAD; top < rows && column < width;
       top += gridDim.y * WARPS * AHEAD) {
    Backward own[AHEAD];
    EACH(r, AHEAD) if (top + r < rows) own[r].read(dy, x, top + r, column, width);
    EACH(r, AHEAD) if (top + r < rows) own[r].write(dx, sums, top + r, column, width, dropout);
  }
  float* to = partials + Backward::in_x(blockIdx.y, first, width);
  EACH(half, GATED ? 2 : 1) store_block_sums<WARPS>(to + half * width, width - first, sums[half], shared->at);
}
