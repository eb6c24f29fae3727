// A causal convolution with TAPS taps. A thread has one column of one piece of a sequence.

#include "spans.cuh"

constexpr int THREADS = 128, REACH = TAPS - 1;

// It is at least as long as the filter, so only a sequence's first piece reads the history.
struct Piece {
  int sequence, first, count, start, stop;

  METHOD Piece(const Spans& spans, int pieces)
      : sequence(blockIdx.x / pieces), first(spans.first(sequence)), count(spans.count(sequence)) {
    const int length = max((count + pieces - 1) / pieces, TAPS);
    start = blockIdx.x % pieces * length, stop = min(start + length, count);
  }
};

KERNEL(THREADS) convolve(Matrix out, Matrix x, const Real* weight, Spans spans, States history, int width, int pieces) {
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  const Piece piece(spans, pieces);
  float* before = history.row(piece.sequence);
  const auto input = [&](int i) -> float {
    if (i >= 0) return widen(x.row(spans.row(piece.first + i))[column]);
    return before ? before[(REACH + i) * width + column] : 0.f;
  };
  float taps[TAPS];
  EACH(tap, TAPS) taps[tap] = widen(weight[column * TAPS + tap]);
  for (int i = piece.start; i < piece.stop; ++i) {
    float total = 0;
    EACH(tap, TAPS) total += taps[tap] * input(i + tap - REACH);
    assign(out.row(spans.row(piece.first + i))[column], total);
  }
  if (before && piece.start == 0) EACH(tap, REACH) before[tap * width + column] = input(piece.count + tap - REACH);
}

// partials is null, or [gridDim.x, width, TAPS] for each piece's share of dweight.
KERNEL(THREADS) convolve_backward(Matrix dx, float* partials, Matrix dy, Matrix x, const Real* weight, Spans spans,
                                  int width, int pieces) {
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  const Piece piece(spans, pieces);
  float taps[TAPS], sums[TAPS] = {};
  EACH(tap, TAPS) taps[tap] = widen(weight[column * TAPS + tap]);
  for (int i = piece.start; i < piece.stop; ++i) {
    const int row = spans.row(piece.first + i);
    const float own = widen(x.row(row)[column]);
    float total = 0;
    EACH(lag, TAPS) if (i + lag < piece.count) {
      const float later = widen(dy.row(spans.row(piece.first + i + lag))[column]);
      total += taps[REACH - lag] * later, sums[REACH - lag] += own * later;
    }
    assign(dx.row(row)[column], total);
  }
  if (partials) EACH(tap, TAPS) partials[(i64(blockIdx.x) * width + column) * TAPS + tap] = sums[tap];
}
