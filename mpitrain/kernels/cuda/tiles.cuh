// Tiles of TILE rows of one head in shared memory, and their products on tensor cores.
// INDIRECT says whether the keys have `key_rows`.
// A warp owns 16 rows. Lane 4 r + c holds rows r and r + 8 of a result, and columns 2 c and 2 c + 1 of every 8.

// Registers cannot hold a WIDE head. So operands stay in shared memory, and two blocks share a result's columns.
constexpr bool WIDE = WIDTH > 128;
constexpr int THREADS = 2 * TILE, STRIP_STEPS = WIDE ? (WIDTH + 31) / 32 : (WIDTH + 15) / 16;
constexpr int STEPS = WIDE ? 2 * STRIP_STEPS : STRIP_STEPS;
[[maybe_unused]] constexpr int AT_ONCE = WIDE ? 2 : STEPS;  // Unrolled steps keep their addresses in registers.
constexpr int PITCH = 16 * STEPS + 8;  // an odd number of 16-byte pieces, so that 8 rows touch every bank once

using Tile = Real[TILE][PITCH];
using Square = float[2][4];               // [16, 16]
using Strip = float[2 * STRIP_STEPS][4];  // [16, the block's columns]

DEVICE int first_column() { return WIDE ? blockIdx.y * 16 * STRIP_STEPS : 0; }

// Where element [n][e] of a Square or Strip lies: `half` is e / 2.
DEVICE int row_in_tile(int half) { return 16 * warp() + lane() / 4 + 8 * half; }
DEVICE int column_of(int n, int e) { return 8 * n + lane() % 4 * 2 + e % 2; }

// Starts to copy `count` rows from `first` on, through `rows` unless that is null. The rest becomes zeros.
DEVICE void fetch(Tile& tile, Matrix x, int head, int first, int count, const int* rows = nullptr) {
  _Pragma("unroll AT_ONCE") for (int i = 0; i < STEPS; ++i) {
    const unsigned piece = i * THREADS + threadIdx.x;
    const int row = piece / (2 * STEPS), column = piece % (2 * STEPS) * 8;
    const bool real = row < count && (WIDTH == 16 * STEPS || column < WIDTH);
    const Real* from = x.row(INDIRECT && rows && real ? rows[first + row] : first + row) + head * WIDTH + column;
    copy_async(&tile[row][column], from, real);
  }
}

// After this, fetched tiles may be read, and tiles read before it may be replaced.
DEVICE void await_tiles() {
  await_copies();
  __syncthreads();
}

// A warp's rows of a tile, [16, WIDTH], as a product's left side.
struct Operand {
  const Real* row;
  unsigned steps[WIDE ? 1 : STEPS][4];

  METHOD Operand(const Tile& tile) : row(&tile[16 * warp() + lane() % 16][lane() / 16 * 8]) {
    if (!WIDE) EACH(step, STEPS) load_matrices(steps[step], row + 16 * step);
  }
};

// out += own times the transpose of the tile's 16 rows from `first` on
DEVICE void multiply_transposed(Square& out, const Operand& own, const Tile& tile, int first) {
  _Pragma("unroll AT_ONCE") for (int step = 0; step < STEPS; ++step) {
    unsigned a[4], b[4];
    if (WIDE) load_matrices(a, own.row + 16 * step);
    else EACH(i, 4) a[i] = own.steps[step][i];
    load_matrices(b, &tile[first + lane() % 8 + lane() / 16 * 8][16 * step + lane() / 8 % 2 * 8]);
    mma(Real{}, out[0], a, b[0], b[1]);
    mma(Real{}, out[1], a, b[2], b[3]);
  }
}

// out += weights times the tile's 16 rows from `first` on. A result's layout is a left operand's too.
DEVICE void multiply(Strip& out, const Square& weights, const Tile& tile, int first) {
  unsigned a[4];
  EACH(i, 4) a[i] = narrow_pair(Real{}, weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
  EACH(step, STRIP_STEPS) {
    unsigned b[4];
    load_matrices_transposed(b, &tile[first + lane() % 16][first_column() + 16 * step + lane() / 16 * 8]);
    mma(Real{}, out[2 * step], a, b[0], b[1]);
    mma(Real{}, out[2 * step + 1], a, b[2], b[3]);
  }
}

// The reverse of `fetch` for a warp's rows, each half times its factor. Passing through `tile` widens the stores.
DEVICE void store_strip(Matrix x, int head, int first, int count, const int* rows, const Strip& strip,
                        const float (&factors)[2], Tile& tile) {
  EACH(n, 2 * STRIP_STEPS) EACH(half, 2) {
    const Floats<2> pair = {strip[n][2 * half] * factors[half], strip[n][2 * half + 1] * factors[half]};
    store(&tile[row_in_tile(half)][column_of(n, 0)], pair);
  }
  __syncwarp();
  using Piece = Packed<unsigned, 4>;
  EACH(i, STRIP_STEPS) {
    const int piece = 32 * i + lane(), row = 16 * warp() + piece / (2 * STRIP_STEPS);
    const int in_strip = piece % (2 * STRIP_STEPS) * 8, column = first_column() + in_strip;
    if (row < count && column < WIDTH) {
      Real* to = x.row(INDIRECT && rows ? rows[first + row] : first + row) + head * WIDTH + column;
      *reinterpret_cast<Piece*>(to) = *reinterpret_cast<const Piece*>(&tile[row][in_strip]);
    }
  }
}
